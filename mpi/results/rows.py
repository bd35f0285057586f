"""COCO's results file: one row for each detection."""

import json
from array import array
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.ops import box_convert

from mpi.data.coco import key
from mpi.data.dataset import Dataset, Photo
from mpi.devices import once
from mpi.errors import reading, refuse
from mpi.files import replacing
from mpi.gdino.detections import Detections


@once
def write_results(path: Path, found: list[Detections], image_ids: list, category_ids: list) -> None:
    """Image by image, because SODA-D gives millions of boxes."""
    with replacing(path) as file:
        file.write(b"[")
        for image_id, (boxes, scores, labels) in zip(image_ids, found, strict=True):
            boxes = box_convert(boxes.double(), "xyxy", "xywh").round(decimals=4)
            rows = [
                {"image_id": image_id, "category_id": category_ids[n], "bbox": box, "score": x}
                for n, box, x in zip(labels.tolist(), boxes.tolist(), scores.tolist(), strict=True)
            ]
            file.write(b",\n" * bool(rows and file.tell() > 1) + json.dumps(rows)[1:-1].encode())
        file.write(b"]\n")


def read_results(path: Any, data: Dataset, photos: list[Photo]) -> list[Detections]:
    """Any detector's COCO results, for these photos. Each row is packed as soon as it is parsed."""
    label_of = {key(id): -1 for id in [*data.ids.values(), *data.other_ids]}
    label_of |= {key(data.ids.get(name, name)): i for i, name in enumerate(data.classes)}
    packed: dict[str, Any] = defaultdict(lambda: array("d"))

    def pack(row: dict[str, Any]) -> None:
        if "image_id" in row:  # and not an object within a row, such as a mask
            label, (x, y, w, h) = label_of.get(key(row["category_id"])), map(float, row["bbox"])
            refuse(label is None, f"category_id {row['category_id']} is not in {data.name}")
            packed[key(row["image_id"])].extend([x, y, x + w, y + h, float(row["score"]), label])

    with reading(path, "COCO results"):
        rows = json.loads(path.read_bytes(), object_hook=pack)
        whole = isinstance(rows, list) and 6 * len(rows) == sum(map(len, packed.values()))
        refuse(not whole, "it is not a list of rows with image_id, category_id, bbox and score")
        unknown = packed.keys() - {key(photo.id) for photo in data.photos}
        refuse(unknown, f"image_id {min(unknown, default='')} is not in {data.name}")
    rows = (torch.from_numpy(np.array(packed.pop(key(x.id), []))).view(-1, 6) for x in photos)
    return [Detections(x[:, :4], x[:, 4], x[:, 5].long()) for x in rows]
