"""The training and validation splits: an export's own, or a fifth of its images held out."""

import filecmp
import hashlib
import random
from dataclasses import replace
from pathlib import Path

import numpy as np

from mpi.data.coco import Dataset, HoldOut, Photo, read_coco
from mpi.data.export import find_files
from mpi.errors import InputError

BY_PLACE = -1.0  # the cut-off of a file before format 3, whose run held out places in a list


def read_split(
    folder: Path, split: str, held: HoldOut | None = None, with_images: bool = True
) -> Dataset:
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
    data = read_coco(paths[0], folder if with_images else None, search=True)
    if unused := files[""] + (files["test"] if split != "test" else []):
        data.notes.append(f"not used: {', '.join(map(str, unused))}")
    return hold_out(data, held or HoldOut())[split == "val"] if held_out else data


def lots(data: Dataset, seed: int) -> np.ndarray:
    """For each photo, a number from 0 to 1 that follows from its file's name alone."""
    names = [photo.name for photo in data.photos]
    bare = [name.rpartition("/")[2] for name in names]  # exports differ in their folders
    names = bare if len(set(bare)) >= min(5, len(set(names))) else names
    digests = [hashlib.sha256(ascii((seed, name)).encode()).digest() for name in names]
    return np.array([int.from_bytes(digest[:6]) / 2**48 for digest in digests])


def hold_out(data: Dataset, held: HoldOut) -> tuple[Dataset, Dataset]:
    """Training and validation parts. The photos whose lots are below a cut-off are held out.

    A new cut-off holds out a fifth of the files, or 1,000. A tuned file keeps its own, so that no
    file that it was trained on is held out when the export is reordered or grows.
    """
    lot = lots(data, held.seed)
    ranked = np.unique(lot)
    if len(ranked) < 2:
        raise InputError(f"{data.name} has one image: too few to hold some out for validation")
    cutoff = float(ranked[fifth(len(ranked))])
    kept = held.cutoff is not None and ranked[0] < held.cutoff <= ranked[-1]
    out = lot < (held.cutoff if kept else cutoff)
    if held.cutoff == BY_PLACE:
        out = np.isin(np.arange(len(lot)), sample(len(lot), fifth(len(lot)), held.seed))

    sure = kept or held.cutoff is None
    title = "held out" if sure else "a fifth, which the model may have been tuned on"
    note = f"no validation split: scoring {out.sum()} of {len(out)} images ({title})"
    held = held._replace(cutoff=cutoff if held.cutoff is None else held.cutoff)
    data = replace(data, held_out=held, notes=[*data.notes, note])
    train, val = ([data.photos[i] for i in np.flatnonzero(side)] for side in (~out, out))
    return replace(data, photos=train), replace(data, photos=val, name=f"{data.name} ({title})")


def fifth(count: int) -> int:
    return min(max(1, count // 5), 1000)


def sample(total: int, count: int, seed: int) -> list[int]:
    return sorted(random.Random(seed).sample(range(total), min(count, total)))


def subset(data: Dataset, count: int, seed: int) -> Dataset:
    return replace(data, photos=[data.photos[i] for i in sample(len(data.photos), count, seed)])


def same_boxes(a: Photo, b: Photo) -> bool:
    return sorted(a.boxes.tolist()) == sorted(b.boxes.tolist())


def training_splits(
    source: Path, images: Path | None, val_file: Path | None, val_images: Path | None, held: HoldOut
) -> tuple[Dataset, Dataset]:
    """From an export's folder, or from COCO files with their folders of images."""
    if not images:
        train, val = (read_split(source, split, held) for split in ("train", "val"))
    elif val_file:
        train, val = read_coco(source, images), read_coco(val_file, val_images or images)
    else:
        train, val = hold_out(read_coco(source, images), held)

    trained = {(photo.path.name, photo.path.stat().st_size): photo for photo in train.photos}
    pairs = [(x, trained.get((x.path.name, x.path.stat().st_size))) for x in val.photos]
    shared = [(x, twin) for x, twin in pairs if twin and filecmp.cmp(x.path, twin.path, False)]
    others = [x for x, twin in shared if x.path == twin.path and not same_boxes(x, twin)]
    if 2 * len(others) > len(val.photos):
        raise InputError(
            f"{val.name} gives other boxes to training images such as {others[0].path}: if its "
            "images only have the same names, use --val-annotations FILE --val-images DIR"
        )
    if shared:
        count = f"{len(shared)} of {len(val.photos)} validation images are also trained on"
        val.notes.append(f"{count}, such as {shared[0][0].path}: the scores will be too high")
        val.name += f" ({count})"
    return train, val
