"""COCO annotation files, as labelling tools really write them."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mpi.data.images import image_size
from mpi.errors import InputError, reading

REGION = re.compile(r"ignored?([ _-]?regions?)?|don'?t[ _-]?care", re.IGNORECASE)
BACKGROUND = re.compile(r"_*background_*", re.IGNORECASE)


@dataclass
class Photo:
    id: Any  # as the file has it
    path: Path
    size: tuple[int, int]  # width, height
    boxes: np.ndarray  # (N, 4)
    labels: np.ndarray  # (N,): -1 for a region of no class
    areas: np.ndarray  # (N,)
    ignored: np.ndarray  # (N,): True for crowds and regions to ignore


@dataclass
class Dataset:
    name: str
    classes: list[str]
    category_ids: list[Any]  # of each class, as the file has them
    other_ids: list[str]  # of categories that are not classes
    photos: list[Photo]
    notes: list[str]  # what the user should know about how it was read


def key(id: Any) -> str:
    """One tool writes an id as 1, another as "1" or 1.0, and some mix them."""
    return str(int(id) if isinstance(id, float) and id.is_integer() else id)


def pixels(side: Any) -> int:
    """0 where the file gives no number: the image itself then tells."""
    return int(float(side)) if re.fullmatch(r"\d+\.?\d*", str(side)) else 0


def is_set(flag: Any) -> bool:
    return key(flag).lower() in ("1", "1.0", "true")


def read_coco(path: Path, roots: Sequence[Path]) -> Dataset:
    """Images are looked for under each of `roots`. With none, they are not opened."""
    with reading(path, "COCO annotations"):
        coco = json.loads(path.read_bytes())
        if not isinstance(coco, dict) or not coco.get("images") or not coco.get("categories"):
            raise ValueError("it needs a list of images and a list of categories")
        images, categories = by_id(coco["images"], "image"), by_id(coco["categories"], "category")
        rows = defaultdict(list)
        for row in coco["annotations"]:
            for field, table in [("image_id", images), ("category_id", categories)]:
                if key(row[field]) not in table:
                    raise ValueError(f"an annotation has {field} {row[field]}, which is not listed")
            rows[key(row["image_id"])].append(row)

        classes = real_classes(categories, {key(row["category_id"]) for row in coco["annotations"]})
        label_of = {id: label for label, id in enumerate(classes)}
        files = locate([image["file_name"] for image in images.values()], roots) if roots else []
        photos, mended = [], Counter[str]()
        for i, (id, image) in enumerate(images.items()):
            size = pixels(image.get("width")), pixels(image.get("height"))
            if files:
                size = checked_size(files[i], size)
            arrays = read_boxes(rows[id], label_of, size, mended)
            photos.append(Photo(image["id"], files[i] if files else Path(), size, *arrays))
    return Dataset(
        name=str(path),
        classes=list(classes.values()),
        category_ids=[categories[id]["id"] for id in classes],
        other_ids=[id for id in categories if id not in classes],
        photos=photos,
        notes=[f"{path}: {what}: {count}" for what, count in mended.items()],
    )


def by_id(entries: list[dict[str, Any]], kind: str) -> dict[str, dict[str, Any]]:
    if twice := [id for id, n in Counter(key(entry["id"]) for entry in entries).items() if n > 1]:
        raise ValueError(f"{kind} id {twice[0]} is listed twice")
    return {key(entry["id"]): entry for entry in entries}


def real_classes(categories: dict[str, dict[str, Any]], used: set[str]) -> dict[str, str]:
    """Names by id, without ignore regions, and without an unused background or parent category."""
    classes: dict[str, str] = {}
    for id, category in categories.items():
        name = str(category["name"]).strip()
        if category["name"] is None or not name:
            raise ValueError(f"category {id} has no name")
        parent = any(
            c is not category and c.get("supercategory") == name for c in categories.values()
        )
        if REGION.fullmatch(name) or (id not in used and (parent or BACKGROUND.fullmatch(name))):
            continue
        if name in classes.values():
            raise ValueError(f"two categories are named {name!r}")
        classes[id] = name
    if not classes:
        raise ValueError("none of its categories is a class of objects")
    return classes


def locate(file_names: list[str], roots: Sequence[Path]) -> list[Path]:
    """Under the root that has most of them. A tool may have put its own folders in the names."""
    names = [name.replace("\\", "/") for name in file_names]
    bare = [name.rpartition("/")[2] for name in names]
    spellings = [names, bare] if len(set(bare)) == len(set(names)) else [names]
    root, names = max(
        ((root, spelling) for spelling in spellings for root in roots),
        key=lambda choice: sum((choice[0] / name).is_file() for name in choice[1][:100]),
    )
    if missing := [name for name in names if not (root / name).is_file()]:
        some = ", ".join(missing[:5])
        raise InputError(f"{len(missing)} of {len(names)} images are missing from {root}: {some}")
    return [root / name for name in names]


def checked_size(path: Path, stated: tuple[int, int]) -> tuple[int, int]:
    size = image_size(path)
    if all(stated) and stated != size:
        raise InputError("{} is {}x{}, but its annotations say {}x{}".format(path, *size, *stated))
    return size


def read_boxes(
    rows: list[dict[str, Any]],
    label_of: dict[str, int],
    size: tuple[int, int],
    mended: Counter[str],
) -> tuple[np.ndarray, ...]:
    """One photo's boxes, labels, areas and ignore flags."""
    width, height = (side or math.inf for side in size)
    kept = []
    for row in rows:
        x, y, w, h = (math.nan if v is None else float(v) for v in row["bbox"] or [0] * 4)
        if not math.isfinite(x + y + w + h):
            mended["boxes left out as not finite"] += 1
        elif w <= 0 or h <= 0:
            mended["boxes left out as empty"] += 1
        elif x >= width or y >= height or x + w <= 0 or y + h <= 0:
            mended["boxes left out as outside the image"] += 1
        else:
            area = float(row.get("area") or w * h)  # a mask's may be smaller than its box
            if not 0 < area <= (w + 1) * (h + 1):
                mended["impossible `area` values replaced by width x height"] += 1
                area = w * h
            label = label_of.get(key(row["category_id"]), -1)
            ignored = label < 0 or is_set(row.get("iscrowd")) or is_set(row.get("ignore"))
            kept.append([x, y, x + w, y + h, label, area, ignored])
    table = np.array(kept).reshape(-1, 7)
    return table[:, :4], table[:, 4].astype(int), table[:, 5], table[:, 6] > 0
