"""Finding the splits of an export, or making them."""

import random
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from mpi.data.coco import Dataset, read_coco
from mpi.errors import InputError

WORDS = {"train": "train(ing)?", "val": "val(id|idation)?", "test": "test(ing)?"}
NOT_BOXES = re.compile("captions|keypoints|stuff|panoptic|image_info|_wo_ignore")


def find_files(folder: Path) -> dict[str, list[Path]]:
    """COCO files by the split in their name or their folder's; a nameless file is for training."""
    files: dict[str, list[Path]] = {"train": [], "val": [], "test": [], "": []}
    for path in sorted([*folder.glob("[!.]*.json"), *folder.glob("[!.]*/[!.]*.json")]):
        name = str(path.relative_to(folder)).lower()
        if not NOT_BOXES.search(name):
            named = (
                s for s, word in WORDS.items() if re.search(f"(?<![a-z]){word}(?![a-z])", name)
            )
            files[next(named, "")].append(path)
    nameless = files.pop("")
    files["train"] = files["train"] or nameless
    for split, paths in files.items():  # tools leave other JSON files about
        if len(paths) > 1:
            files[split] = [p for p in paths if b'"images"' in p.read_bytes().replace(b"\0", b"")]
    return files


def read_split(folder: Path, split: str, seed: int = 0, with_images: bool = True) -> Dataset:
    files = find_files(folder)
    held_out = split != "test" and not files["val"]
    paths = files["train" if held_out else split]
    if not paths:
        raise InputError(
            f"no COCO file for the {split} split in {folder}: use --annotations FILE --images DIR"
        )
    if len(paths) > 1:
        raise InputError(
            f"both {paths[0]} and {paths[1]} could be the {split} split: use --annotations"
        )
    [path] = paths
    subset = path.stem.removeprefix("instances_")  # COCO's train2017, CVAT's default
    homes = [
        home / inside
        for home in (path.parent, folder)
        for inside in ("", "images", "Images", "data")
    ]
    roots = [root for root in [home / subset for home in homes] + homes if root.is_dir()]
    data = read_coco(path, roots if with_images else [])
    return hold_out(data, seed)[split == "val"] if held_out else data


def hold_out(data: Dataset, seed: int) -> tuple[Dataset, Dataset]:
    """Training and validation parts. A fifth of the images, or 1,000, are held out."""
    if len(data.photos) < 2:
        raise InputError(f"{data.name} has one image: too few to hold some out for validation")
    val = subset(data, min(max(1, len(data.photos) // 5), 1000), seed)
    held = {photo.id for photo in val.photos}
    note = (
        f"no validation split: holding out {len(held)} of {len(data.photos)} images, by seed {seed}"
    )
    train = replace(data, photos=[photo for photo in data.photos if photo.id not in held])
    return train, replace(val, name=f"{data.name} (held out)", notes=[*data.notes, note])


def subset(data: Dataset, count: int, seed: int) -> Dataset:
    chosen = random.Random(seed).sample(range(len(data.photos)), min(count, len(data.photos)))
    return replace(data, photos=[data.photos[i] for i in sorted(chosen)])


def without_unused(data: Dataset, known: list[str]) -> Dataset:
    """Drop the classes that are not in `known` and have no box here."""
    used = {label for photo in data.photos for label in photo.labels.tolist()}
    kept = [i for i, name in enumerate(data.classes) if name in known or i in used]
    new = np.full(len(data.classes) + 1, -1)  # so that -1 stays -1
    new[kept] = range(len(kept))
    return replace(
        data,
        classes=[data.classes[i] for i in kept],
        category_ids=[data.category_ids[i] for i in kept],
        photos=[replace(photo, labels=new[photo.labels]) for photo in data.photos],
    )


def training_splits(
    source: Path, images: Path | None, val_file: Path | None, seed: int
) -> tuple[Dataset, Dataset]:
    """From an export's folder, or from a COCO file with its folder of images."""
    if not images:
        train, val = (read_split(source, split, seed) for split in ("train", "val"))
    elif val_file:
        train, val = (read_coco(file, [images]) for file in (source, val_file))
    else:
        train, val = hold_out(read_coco(source, [images]), seed)
    val = without_unused(val, train.classes)
    if unknown := [name for name in val.classes if name not in train.classes]:
        raise InputError(
            f"class {unknown[0]!r} has boxes in {val.name}, but is not in {train.name}"
        )
    return train, val
