"""The training and validation splits: an export's own, or a fifth of its images held out."""

import filecmp
import hashlib
import random
from dataclasses import replace
from typing import Any

import numpy as np

from mpi.data.coco import read_coco
from mpi.data.dataset import Dataset, choose
from mpi.data.export import GIVE_FILES, find_files, locate
from mpi.data.scenes import write_scenes
from mpi.devices import agree, say
from mpi.errors import InputError
from mpi.settings import Settings, TrainSettings

DEMO = {"train": 600, "val": 60}  # generated streets
BY_PLACE = -1.0  # the cut-off of a file of format 1, whose run held out places in a list


def read_split(source: Any, split: str, s: Settings | None = None, tuned: Any = None) -> Dataset:
    """From an export's folder or a COCO file, as the settings say.

    `tuned` is the model's tuning, or its training split: it has the words and what was held out.
    """
    s = s or TrainSettings()
    files = {"val": [source], split: [source]} if s.annotations else find_files(source)
    folder = s.images[0] if s.images else source
    if (training := isinstance(s, TrainSettings)) and s.annotations:
        files = {"train": [source], "val": [s.val_annotations] if s.val_annotations else []}
        folder = s.val_images if split == "val" and s.val_images else folder

    held_out = split != "test" and not files["val"]
    if len(paths := files.pop("train" if held_out else split)) != 1:
        found = " and ".join(map(str, paths)) or "no COCO file"
        raise InputError(f"for the {split} split, {source} has {found}: {GIVE_FILES}")
    data = read_coco(paths[0], with_files=not s.detections)
    if not s.detections:
        locate(data, folder, search=not s.annotations)
    data.notes += [f"not used: {path}" for path in files.get("", []) + files.get("test", [])]
    if held_out:
        data.seed, data.cutoff = (tuned.seed, tuned.cutoff) if tuned else (s.seed, None)
        data = hold_out(data)[split == "val"]
    return choose(data, s.classes, tuned.wording if tuned else {}, training and split == "train")


def hold_out(data: Dataset) -> tuple[Dataset, Dataset]:
    """Training and validation parts. Each file's name gives it a lot from 0 to 1, and those below
    a cut-off are held out: a fifth, or 1,000. A tuned file keeps its cut-off, so that no file that
    it was trained on is held out when the export is reordered or grows."""
    names = [photo.name for photo in data.photos]
    bare = [name.rpartition("/")[2] for name in names]  # exports differ in their folders
    names = bare if len(set(bare)) >= min(5, len(set(names))) else names
    digests = [hashlib.sha256(ascii((data.seed, name)).encode()).digest() for name in names]
    lots = np.array([int.from_bytes(digest[:6]) / 2**48 for digest in digests])
    if len(ranked := np.unique(lots)) < 2:
        raise InputError(f"{data.name} has one image: too few to hold some out for validation")
    new = float(ranked[(fifth := min(max(1, len(ranked) // 5), 1000))])
    data.cutoff = new if data.cutoff is None else data.cutoff
    sure = ranked[0] < data.cutoff <= ranked[-1]
    out = lots < (data.cutoff if sure else new)
    if data.cutoff == BY_PLACE:
        out = np.isin(range(len(lots)), random.Random(data.seed).sample(range(len(lots)), fifth))

    title = "held out" if sure else "a fifth, which the model may have been tuned on"
    data.notes.append(f"no validation split: scoring {out.sum()} of {len(out)} images ({title})")
    train, val = ([data.photos[i] for i in np.flatnonzero(side)] for side in (~out, out))
    return replace(data, photos=train), replace(data, photos=val, name=f"{data.name} ({title})")


def training_splits(s: TrainSettings, tuned: Any = None) -> tuple[Dataset, Dataset]:
    """With no data given, the demo's streets."""
    source = s.labels or agree(lambda: write_scenes(s.out / "scenes", DEMO))
    train = read_split(source, "train", s, tuned)
    val = read_split(source, "val", s, train)

    trained = {photo.path.name: photo for photo in train.photos}
    twins = [(x, trained[x.path.name]) for x in val.photos if x.path.name in trained]
    twins = [(x, twin) for x, twin in twins if filecmp.cmp(x.path, twin.path, shallow=False)]
    others = [x for x, y in twins if x.path == y.path and {*x.boxes.flat} != {*y.boxes.flat}]
    if 2 * len(others) > len(val.photos):
        raise InputError(
            f"{val.name} gives other boxes to training images such as {others[0].path}: if its "
            "images only have the same names, use --val-annotations FILE --val-images DIR"
        )
    if twins:
        val.name += f" ({len(twins)} of {len(val.photos)} validation images are also trained on)"
    say(*dict.fromkeys(train.notes + val.notes), f"validating on {val.name}")
    return train, val
