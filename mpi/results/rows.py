"""COCO's results file: one row for each detection."""

import json
from array import array
from collections import defaultdict
from typing import Any

import torch

from mpi.data.coco import key
from mpi.data.dataset import Dataset, Photo
from mpi.devices import once
from mpi.errors import reading, refuse
from mpi.files import replacing
from mpi.gdino.heads import Detections
from mpi.results.metrics import xywh

ROW = '{"image_id": %s, "category_id": %s, "bbox": [%.4f, %.4f, %.4f, %.4f], "score": %.9g}'


@once
def write_results(path: Any, found: list[Detections], image_ids: list, category_ids: list) -> None:
    """Image by image, because SODA-D gives millions of boxes. json.dumps takes twice as long."""
    categories = list(map(json.dumps, category_ids))
    with replacing(path) as file:
        file.write(b"[")
        for image_id, (boxes, scores, labels) in zip(image_ids, found, strict=True):
            id, corners = json.dumps(image_id), xywh(boxes.double().numpy()).tolist()
            rows = zip(labels.tolist(), corners, scores.tolist(), strict=True)
            text = ",\n".join(ROW % (id, categories[n], *box, score) for n, box, score in rows)
            file.write(b",\n" * bool(text and file.tell() > 1) + text.encode())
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
    rows = (torch.tensor(packed.pop(key(x.id), []), dtype=torch.double).view(-1, 6) for x in photos)
    return [Detections(x[:, :4], x[:, 4], x[:, 5].long()) for x in rows]
