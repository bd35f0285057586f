"""COCO annotation files, as labelling tools really write them."""

import json
import math
import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpi.data.export import image_folders, locate
from mpi.data.images import image_size
from mpi.errors import InputError, reading

REGION = re.compile(r"ignored?([ _-]?regions?)?|don'?t[ _-]?care", re.IGNORECASE)
BACKGROUND = re.compile(r"_*background_*", re.IGNORECASE)
FLAGS = ("iscrowd", "ignore", "uncertain")  # each makes its box an ignore region


@dataclass
class Photo:
    id: Any  # as the file has it
    path: Path
    size: tuple[int, int]  # width, height
    boxes: np.ndarray  # (N, 4)
    labels: np.ndarray  # (N,): -1 for a region of no class
    areas: np.ndarray  # (N,)
    ignored: np.ndarray  # (N,): True for crowds and regions to ignore
    name: str = ""  # of its file, as the annotations have it

    def take(self, which: np.ndarray) -> "Photo":
        """With only these boxes."""
        arrays = ("boxes", "labels", "areas", "ignored")
        return replace(self, **{name: getattr(self, name)[which] for name in arrays})


class HoldOut(NamedTuple):
    """How to split data that has no validation split: see splits.py."""

    seed: int = 0
    cutoff: float | None = None  # a tuned file's own, or 0 if it has none. None draws a new one


@dataclass
class Dataset:
    name: str
    classes: list[str]
    category_ids: list[Any]  # of each class, as the file has them
    other_ids: list[Any]  # of categories that are not classes
    photos: list[Photo]
    notes: list[str]  # what the user should know about how it was read
    words: dict[str, str] = field(default_factory=dict)  # of the classes that have been given some
    held_out: HoldOut = HoldOut(cutoff=0.0)


def key(id: Any) -> str:
    """One tool writes an id as 1, another as "1" or 1.0, and some mix them."""
    return str(int(id) if isinstance(id, float) and id.is_integer() else id)


def pixels(side: Any) -> int:
    """0 where the file gives no number: the image itself then tells."""
    return int(float(side)) if re.fullmatch(r"\d+\.?\d*", str(side)) else 0


def is_set(flag: Any) -> bool:
    return key(flag).lower() in ("1", "1.0", "true")


def read_coco(path: Path, folder: Path | None = None, search: bool = False) -> Dataset:
    """The images are in `folder`, or with `search` somewhere below. With none, none is opened."""
    with reading(path, "COCO annotations"):
        coco = json.loads(path.read_bytes())
        check_keys(coco, with_files=bool(folder))
        images, categories = by_id(coco["images"], "image"), by_id(coco["categories"], "category")
        rows, mended = defaultdict(list), Counter[str]()
        for row in coco["annotations"]:
            if any(row.get(link) is None for link in ("image_id", "category_id")):
                mended["boxes left out as having no class or no image"] += 1
                continue
            for link, table in [("image_id", images), ("category_id", categories)]:
                if key(row[link]) not in table:
                    raise ValueError(f"an annotation has {link} {row[link]}, which is not listed")
            rows[key(row["image_id"])].append(row)

        used = {key(row.get("category_id")) for row in coco["annotations"]}
        classes = real_classes(categories, used)
        label_of = {id: label for label, id in enumerate(classes)}
        names = [str(image.get("file_name", id)).replace("\\", "/") for id, image in images.items()]
        files = [Path()] * len(names)
        if folder:
            files = locate(names, image_folders(folder, path) if search else [[folder]])
        photos = []
        for (id, image), name, file in zip(images.items(), names, files, strict=True):
            size = pixels(image.get("width")), pixels(image.get("height"))
            size = checked_size(file, size) if folder else size
            boxes, labels, areas, ignored = read_boxes(rows[id], label_of, categories, size, mended)
            photos.append(Photo(image["id"], file, size, boxes, labels, areas, ignored, name))
        check_box_format(photos)
    notes = [f"{path}: {what}: {count}" for what, count in mended.items()]
    if folder:
        home = os.path.commonpath([file.parent.absolute() for file in files])
        notes.insert(0, f"{path}: {len(photos)} images in {home}")
    return Dataset(
        name=str(path),
        classes=list(classes.values()),
        category_ids=[categories[id]["id"] for id in classes],
        other_ids=[id for id in categories if id not in classes],
        photos=photos,
        notes=notes,
    )


def check_keys(coco: Any, with_files: bool) -> None:
    def check(what: str, entries: list[Any], *needed: str) -> None:
        has = dict.fromkeys(name for entry in entries if isinstance(entry, dict) for name in entry)
        if entries and not has.keys() >= set(needed):
            some = ", ".join(list(has)[:20]) or "none"
            raise ValueError(f"the keys of {what} must include {', '.join(needed)}, and are {some}")

    check("the file", [coco], "images", "annotations", "categories")
    if not coco["images"] or not coco["categories"]:
        raise ValueError("it needs a list of images and a list of categories")
    check("an image", coco["images"], "id", *["file_name"] * with_files)
    check("a category", coco["categories"], "id", "name")
    check("an annotation", coco["annotations"], "image_id", "category_id", "bbox")


def check_box_format(photos: list[Photo]) -> None:
    """A box in another format is four numbers too, and would be read wrongly in silence."""
    start, end = np.hsplit(np.concatenate([photo.boxes for photo in photos]), 2)
    size = np.repeat([photo.size for photo in photos], [len(p.boxes) for p in photos], axis=0)
    last, wanted = end - start, "COCO's are [x, y, width, height] in pixels"  # bbox[2:]
    fit_as_corners = ((start < last) & (last <= size + 1)).all(1).sum() > 0.9 * len(size)
    if fit_as_corners and (end > 1.1 * size).any(1).sum() > len(size) / 4:
        raise ValueError(f"its boxes overrun their images, and would fit as two corners: {wanted}")
    if (last < 1).any() and max(start.max(), last.max()) <= 1:
        raise ValueError(f"its boxes are fractions of the image: {wanted}")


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


def checked_size(path: Path, stated: tuple[int, int]) -> tuple[int, int]:
    try:
        size = image_size(path)
    except InputError:  # it is named and left out where it is decoded
        return stated
    if all(stated) and stated != size:
        raise InputError("{} is {}x{}, but its annotations say {}x{}".format(path, *size, *stated))
    return size


def upright(x: float, y: float, w: float, h: float, degrees: float) -> tuple[float, ...]:
    """The box around one that is turned about its centre."""
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    width, height = w * cos + h * sin, w * sin + h * cos
    return x + (w - width) / 2, y + (h - height) / 2, width, height


def read_boxes(
    rows: list[dict[str, Any]],
    label_of: dict[str, int],
    categories: dict[str, dict[str, Any]],
    size: tuple[int, int],
    mended: Counter[str],
) -> tuple[np.ndarray, ...]:
    """One photo's boxes, labels, areas and ignore flags."""
    width, height = (side or math.inf for side in size)
    kept = []
    for row in rows:
        more = row["attributes"] if isinstance(row.get("attributes"), dict) else {}  # CVAT's
        x, y, w, h = (math.nan if v is None else float(v) for v in row.get("bbox") or [0] * 4)
        if min(w, h) > 0 and re.fullmatch(r"-?\d[\d.e-]*", str(more.get("rotation"))):
            x, y, w, h = upright(x, y, w, h, float(more["rotation"]))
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
            id = key(row["category_id"])
            why = [f"the category {categories[id]['name']!r}"] * (id not in label_of)
            why += [f"`{flag}`" for flag in FLAGS if is_set(row.get(flag) or more.get(flag))]
            if why:
                mended[f"ignore regions from {why[0]}"] += 1
            kept.append([x, y, x + w, y + h, label_of.get(id, -1), area, bool(why)])
    table = np.array(kept).reshape(-1, 7)
    return table[:, :4], table[:, 4].astype(int), table[:, 5], table[:, 6] > 0
