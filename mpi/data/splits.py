"""The training and validation splits: an export's own, or a fifth of its images held out."""

from dataclasses import replace
from typing import Any

import numpy as np

from mpi.data.coco import FLAGS, read_coco
from mpi.data.dataset import Dataset, choose
from mpi.data.export import GIVE_FILES, find_files, locate
from mpi.data.identity import divide, give_marks, trained_on
from mpi.data.scenes import write_scenes
from mpi.devices import agree, say
from mpi.errors import refuse
from mpi.settings import Settings, TrainSettings

DEMO = {"train": 600, "val": 60}  # generated streets
DROPPED = """{}: most boxes of {!r} would not be trained on ({}). Mend them, say what marked ones \
are with --crowds objects or --crowds ignore, or leave the class out with --classes"""
OTHER_BOXES = """{} gives other boxes to the training images: if its images only have the same \
names, use --val-annotations FILE --val-images DIR"""


def read_split(
    source: Any, split: str, s: Settings | None = None, tuned: Any = None, train: Any = None
) -> Dataset:
    """From an export's folder or a COCO file, as the settings say. The classes and the trained
    photos are those of `train`, the training split, or else of `tuned`, the model's tuning."""
    s = s or TrainSettings()
    files = {"val": [source], split: [source]} if s.annotations else find_files(source)
    folder = s.images[0] if s.images else source
    if (training := isinstance(s, TrainSettings)) and s.annotations:
        files = {"train": [source], "val": [s.val_annotations] if s.val_annotations else []}
        folder = s.val_images if split == "val" and s.val_images else folder
    elif len(lone := sum(files.values(), [])) == 1 and not files.get("train"):
        files = {"train": lone} if training else {"val": lone, split: lone}  # one split's folder

    held_out = split != "test" and not files.get("val")
    paths = files.pop("train" if held_out else split, [])
    found = " and ".join(map(str, paths)) or "no COCO file"
    refuse(len(paths) != 1, f"for the {split} split, {source} has {found}: {GIVE_FILES}")
    data = read_coco(paths[0], not s.detections, () if s.crowds == "objects" else FLAGS)
    if not s.detections:
        locate(data, folder, search=not s.annotations)
        give_marks(data.photos)
    data.notes += [f"not used: {path}" for path in files.get("", []) + files.get("test", [])]
    like, training = train or tuned, training and split == "train"
    data = choose(data, s.classes, like.wording if like else {}, training)
    data.trained = set(like.trained if like else [])
    count, data = len(data.photos), hold_out(data, split, s, tuned) if held_out else data
    if training:
        return replace(data, trained=data.trained | data.marks())
    caveat = trained_on(data) or " (held out)" * (len(data.photos) < count)
    if tuned and not tuned.trained:  # as after mpi.adapt with only names, or in an old file
        caveat = " (the tuned file does not list the photos that it was trained on)"
    return replace(data, name=data.name + caveat)


def hold_out(data: Dataset, split: str, s: Settings, tuned: Any) -> Dataset:
    """A run holds out a fifth. Scoring takes what the model was not trained on, or else all."""
    out = tuned.held_out(data) if tuned else divide(data, [])
    if isinstance(s, TrainSettings):
        if not (s.resume and tuned):
            out = divide(data, data.trained | data.take(np.flatnonzero(~out)).marks(), s.seed)
        few = "too few different images that are new to the model to hold some out"
        refuse(out.all() or not out.any(), f"{data.name} has {few}: give --val-annotations")
    if out.all() or not out.any():
        return data
    data.notes.append(f"no validation split: {out.sum()} of {len(out)} images are held out")
    return data.take(np.flatnonzero(out == (split == "val")))


def training_splits(s: TrainSettings, tuned: Any = None) -> tuple[Dataset, Dataset]:
    """With no data given, the demo's streets."""
    source = s.labels or agree(lambda: write_scenes(s.out / "scenes", DEMO))
    train = read_split(source, "train", s, tuned)
    val = read_split(source, "val", s, tuned, train)

    for name in sorted(train.wording.keys() & train.fates) if not s.resume else []:
        fates = train.fates[name]
        why = "; ".join(f"{fate}: {count}" for fate, count in fates.items() if fate)
        excused = sum(count for fate, count in fates.items() if s.crowds and "regions" in fate)
        refuse(2 * (fates[""] + excused) < fates.total(), DROPPED.format(train.name, name, why))
    boxes = {photo.path: {*photo.boxes.flat} for photo in train.photos}
    others = [x for x in val.photos if x.path in boxes and boxes[x.path] != {*x.boxes.flat}]
    refuse(2 * len(others) > len(val.photos), OTHER_BOXES.format(val.name))
    say(*dict.fromkeys(train.notes + val.notes), f"validating on {val.name}")
    return train, val
