"""Running a detector over a labelled split, and COCO's results file."""

import json
from argparse import Namespace
from array import array
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torchvision.ops import box_convert
from tqdm import tqdm

from mpi import devices
from mpi.boxes import Detections
from mpi.data.coco import Dataset, Photo, key
from mpi.data.images import prefetch, read_image
from mpi.data.tiles import Tiling
from mpi.detection import detect_all
from mpi.errors import InputError, reading
from mpi.files import replacing
from mpi.gdino.model import GroundingDINO


def detect_split(
    model: GroundingDINO, data: Dataset, tiling: Tiling, args: Namespace, title: str
) -> list[Detections]:
    """Detections for each photo, down to the low scores that average precision needs."""

    def read(photo: Photo) -> Image:
        image = read_image(photo.path)
        return tiling.hide_ignored(image, photo) if tiling.paper else image

    share = data.photos[devices.RANK :: devices.WORLD]
    # Beyond a tile's 100 best, keep whatever is plausible, so that a crowd is not cut short.
    threshold = torch.inf if tiling.paper else 0.2
    images = prefetch(read, share, args.workers)
    results = detect_all(model, images, data.classes, tiling, threshold, 100, args.micro_batch)
    with devices.autocast(model.device, args.precision):
        found = list(tqdm(results, title, len(share), unit="image", disable=devices.RANK > 0))
    shares = devices.gather(found)
    found = [shares[i % devices.WORLD][i // devices.WORLD] for i in range(len(data.photos))]
    if tiling.paper:  # SODA-D's tiler skips an image that has no annotation
        found = [
            d if len(p.boxes) else d.take(d.scores < 0)
            for d, p in zip(found, data.photos, strict=True)
        ]
    return found


def write_results(
    path: Path, found: list[Detections], image_ids: list[Any], category_ids: list[Any]
) -> None:
    """Image by image, because SODA-D gives millions of boxes."""
    with replacing(path) as file:
        file.write(b"[")
        separator = b""
        for image_id, (boxes, scores, labels) in zip(image_ids, found, strict=True):
            boxes = box_convert(boxes.double(), "xyxy", "xywh").round(decimals=4)
            rows = [
                {
                    "image_id": image_id,
                    "category_id": category_ids[label],
                    "bbox": box,
                    "score": score,
                }
                for box, score, label in zip(
                    boxes.tolist(), scores.tolist(), labels.tolist(), strict=True
                )
            ]
            if rows:
                file.write(separator + json.dumps(rows)[1:-1].encode())
                separator = b",\n"
        file.write(b"]\n")


def read_results(path: Path, data: Dataset) -> dict[str, Detections]:
    """Any detector's COCO results, by image id. Each row is packed as soon as it is parsed."""
    label_of = dict.fromkeys(data.other_ids, -1) | {
        key(id): i for i, id in enumerate(data.category_ids)
    }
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
