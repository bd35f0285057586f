"""COCO annotation files, as labelling tools really write them."""

import json
import math
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from mpi.data.dataset import Dataset, Photo, in_words
from mpi.errors import reading, refuse

REGION = re.compile(r"ignored?([ _-]?regions?)?|don'?t[ _-]?care", re.IGNORECASE)
BACKGROUND = re.compile(r"_*background_*", re.IGNORECASE)
FLAGS = ("iscrowd", "ignore", "uncertain")  # each makes its box an ignore region
TRUE = ("1", "1.0", "true")


def key(id: Any) -> str:
    """One tool writes an id as 1, another as "1" or 1.0, and some mix them."""
    return str(int(id) if isinstance(id, float) and id.is_integer() else id)


def number(value: Any) -> float:
    """0 where the file gives none."""
    return float(value) if re.fullmatch(r"-?\d[\d.e-]*", str(value)) else 0


def read_coco(path: Path, with_files: bool = False, flags: tuple[str, ...] = FLAGS) -> Dataset:
    """The labels alone: a photo's path is only its name in the file."""
    with reading(path, "COCO annotations", (ValueError, KeyError, TypeError, RecursionError)):
        [coco] = entries([json.loads(path.read_bytes())], "images", "annotations", "categories")
        images = by_id(entries(coco["images"], "id", *["file_name"] * with_files), "image")
        categories = by_id(entries(coco["categories"], "id", "name"), "category")
        rows, fates = defaultdict(list), defaultdict[int, Counter[str]](Counter)  # by label
        shape = "segmentation" if any("segmentation" in x for x in coco["annotations"]) else "bbox"
        for row in entries(coco["annotations"], "image_id", "category_id", shape):
            if row.get("image_id") is None or row.get("category_id") is None:
                fates[-1]["boxes left out as having no class or no image"] += 1
                continue
            for link, listed in [("image_id", images), ("category_id", categories)]:
                refuse(key(row[link]) not in listed, f"a box's {link}, {row[link]}, is not listed")
            rows[key(row["image_id"])].append(row)

        classes = real_classes(categories, {key(x.get("category_id")) for x in coco["annotations"]})
        labels, photos = {id: label for label, id in enumerate(classes.values())}, []
        for id, image in images.items():
            size = int(number(image.get("width"))), int(number(image.get("height")))
            boxes = [read_box(row, labels, size, flags, fates) for row in rows[id]]
            name = str(image.get("file_name", id)).replace("\\", "/")
            table = np.reshape([box for box in boxes if box], (-1, 7))
            photos.append(Photo(image["id"], Path(name), name, size, table))
        check_box_format(photos)
    ids = {name: categories.pop(id)["id"] for name, id in classes.items()}
    notes = [f"{path}: {fate}: {n}" for fate, n in sum(fates.values(), Counter()).items() if fate]
    wording = {name: in_words(name) for name in classes}
    by_name = {name: fates[label] for label, name in enumerate(classes)}
    return Dataset(str(path), wording, photos, ids, list(categories), notes, by_name)


def entries(listed: list[Any], *needed: str) -> list[dict]:
    has = dict.fromkeys(name for entry in listed for name in dict(entry))
    keys = f"must include {', '.join(needed)}, and are {', '.join(list(has)[:20]) or 'none'}"
    refuse(listed and not has.keys() >= set(needed), f"an entry's keys {keys}")
    return listed


def by_id(listed: list[dict], kind: str) -> dict[str, dict]:
    refuse(not listed, f"it lists no {kind}")
    [(commonest, count)] = Counter(key(entry["id"]) for entry in listed).most_common(1)
    refuse(count > 1, f"{kind} id {commonest} is listed twice")
    return {key(entry["id"]): entry for entry in listed}


def real_classes(categories: dict[str, dict], used: set[str]) -> dict[str, str]:
    """Ids by name, without ignore regions, and without an unused background or parent category."""
    classes: dict[str, str] = {}
    parents = {up for x in categories.values() if (up := x.get("supercategory")) != x["name"]}
    for id, category in categories.items():
        name = str(category["name"]).strip()
        refuse(category["name"] is None or not name, f"category {id} has no name")
        spare = id not in used and (name in parents or BACKGROUND.fullmatch(name))
        if not spare and not REGION.fullmatch(name):
            refuse(classes.setdefault(name, id) != id, f"two categories are named {name!r}")
    refuse(not classes, "none of its categories is a class of objects")
    return classes


def bounds(row: dict) -> list[float]:
    """x, y, w and h: as given, though drawn from any corner, or else around the polygons."""
    x, y, w, h = (math.nan if v is None else float(v) for v in row.get("bbox") or [0] * 4)
    if not abs(w * h) > 0 and isinstance(polygons := row.get("segmentation"), list):
        points = np.hstack([[], *polygons]).astype(float).reshape(-1, 2)
        return np.append(points.min(0), np.ptp(points, 0)).tolist() if len(points) else [0] * 4
    return [min(x, x + w), min(y, y + h), abs(w), abs(h)]


def read_box(row: dict, labels: dict, size: Any, flags: Any, fates: dict[int, Counter]) -> list:
    """A row of a photo's table, or nothing. `fates` counts what becomes of each label's boxes."""
    more = row["attributes"] if isinstance(row.get("attributes"), dict) else {}  # CVAT's
    (x, y, w, h), label = bounds(row), labels.get(key(row["category_id"]), -1)
    if min(w, h) > 0 and (angle := math.radians(number(more.get("rotation")))):
        cos, sin = abs(math.cos(angle)), abs(math.sin(angle))  # the upright box around a turned one
        width, height = w * cos + h * sin, w * sin + h * cos
        x, y, w, h = x + (w - width) / 2, y + (h - height) / 2, width, height
    outside = x >= (size[0] or math.inf) or y >= (size[1] or math.inf) or min(x + w, y + h) <= 0
    faults = {"not finite": not math.isfinite(x + y + w + h), "empty": w <= 0 or h <= 0}
    if fault := next(filter(faults.get, faults), "outside the image" * outside):
        fates[label][f"boxes left out as {fault}"] += 1
        return []
    area = float(row.get("area") or w * h)  # a mask's may be smaller than its box
    if not 0 < area <= (w + 1) * (h + 1):
        fates[-1]["impossible `area` values replaced by width x height"] += 1
        area = w * h
    why = ["their category"] * (label < 0)
    why += [f"`{x}`" for x in flags if str(row.get(x) or more.get(x)).lower() in TRUE]
    fates[label][f"ignore regions from {why[0]}" if why else ""] += 1  # "" for an object
    return [x, y, x + w, y + h, label, area, bool(why)]


def check_box_format(photos: list[Photo]) -> None:
    """A box in another format is four numbers too, and would be read wrongly in silence."""
    start, end = np.hsplit(np.concatenate([photo.boxes for photo in photos]), 2)
    size = np.repeat([photo.size for photo in photos], [len(p.boxes) for p in photos], axis=0)
    last, wanted = end - start, "COCO's are [x, y, width, height] in pixels"  # bbox[2:]
    fit_as_corners = ((start < last) & (last <= size + 1)).all(1).sum() > 0.9 * len(size)
    corners = fit_as_corners and (end > 1.1 * size).any(1).sum() > len(size) / 4
    refuse(corners, f"its boxes overrun their images, and would fit as two corners: {wanted}")
    fractions = (last < 1).any() and max(start.max(), last.max()) <= 1
    refuse(fractions, f"its boxes are fractions of the image: {wanted}")
