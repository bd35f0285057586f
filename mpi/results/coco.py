"""COCO's results file: one row for each detection."""

import json
from array import array
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.ops import box_convert

from mpi.data.coco import Dataset, key
from mpi.errors import InputError, reading
from mpi.results.boxes import Detections
from mpi.system.files import replacing


def write_results(
    path: Path, found: Sequence[Detections], image_ids: Sequence[Any], category_ids: list[Any]
) -> None:
    """Image by image, because SODA-D gives millions of boxes."""
    with replacing(path) as file:
        file.write(b"[")
        separator = b""
        for image_id, (boxes, scores, labels) in zip(image_ids, found, strict=True):
            boxes = box_convert(boxes.double(), "xyxy", "xywh").round(decimals=4)
            ids = [category_ids[label] for label in labels.tolist()]
            rows = [
                {"image_id": image_id, "category_id": id, "bbox": box, "score": score}
                for id, box, score in zip(ids, boxes.tolist(), scores.tolist(), strict=True)
            ]
            if rows:
                file.write(separator + json.dumps(rows)[1:-1].encode())
                separator = b",\n"
        file.write(b"]\n")


def read_results(path: Path, data: Dataset) -> dict[str, Detections]:
    """Any detector's COCO results, by image id. Each row is packed as soon as it is parsed."""
    label_of = {key(id): -1 for id in data.other_ids}
    label_of |= {key(id): i for i, id in enumerate(data.category_ids)}
    packed: dict[str, array[float]] = defaultdict(lambda: array("d"))

    def pack(row: dict[str, Any]) -> None:
        if "image_id" in row:  # and not an object within a row, such as a mask
            if key(row["category_id"]) not in label_of:
                raise InputError(f"{path}: category_id {row['category_id']} is not in {data.name}")
            x, y, w, h = map(float, row["bbox"])
            label = label_of[key(row["category_id"])]
            packed[key(row["image_id"])].extend([x, y, x + w, y + h, float(row["score"]), label])

    with reading(path, "COCO results"):
        rows = json.loads(path.read_bytes(), object_hook=pack)
        if not isinstance(rows, list) or 6 * len(rows) != sum(map(len, packed.values())):
            raise ValueError("it is not a list of rows with image_id, category_id, bbox and score")
    tables = {
        key(p.id): torch.from_numpy(np.array(packed.pop(key(p.id), []))).view(-1, 6)
        for p in data.photos
    }
    if packed:
        raise InputError(f"{path}: image_id {min(packed)} is not in {data.name}")
    return {id: Detections(t[:, :4], t[:, 4], t[:, 5].long()) for id, t in tables.items()}
