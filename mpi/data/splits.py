"""Which photos train a model and which score it: an export's own splits, or a fifth held out.

A tuned file keeps two marks of each photo that it was trained on: one of its name, which outlasts
resizing and augmenting, and one of its bytes, which outlasts renaming."""

import re
from collections.abc import Iterable
from dataclasses import replace
from hashlib import sha256
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mpi.data.coco import FLAGS, read_coco
from mpi.data.dataset import Dataset, Photo, choose, folded
from mpi.data.export import GIVE_FILES, find_files, locate
from mpi.data.scenes import write_scenes
from mpi.devices import agree, say
from mpi.errors import refuse
from mpi.settings import Settings, TrainSettings

DEMO = {"train": 600, "val": 60}  # generated streets
DROPPED = """{}: most boxes of {!r} would not be trained on ({}). Mend them, say what marked ones \
are with --crowds objects or --crowds ignore, or leave the class out with --classes"""
OTHER_BOXES = """{} gives other boxes to the training images: if its images only have the same \
names, use --val-annotations FILE --val-images DIR"""
MOST_HELD_OUT, SAMPLE = 1000, 2**16
ENDING = re.compile(r"(_[a-z]{3,4})?\.rf\..*|\.\w+$")  # Roboflow's copies are NAME_jpg.rf.HASH.jpg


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


def give_marks(photos: list[Photo]) -> None:
    """Exports differ in their folders, so those count only where the files' names say nothing."""
    names = [re.sub(r"[^\w/]+", "-", ENDING.sub("", folded(photo.name))) for photo in photos]
    bare = [name.rpartition("/")[2] for name in names]
    names = bare if len(set(bare)) >= min(5, len(set(names))) else names
    for photo, name in zip(photos, names, strict=True):
        size = photo.path.stat().st_size  # to read it all would take minutes for a large data set
        middle = np.fromfile(photo.path, np.uint8, SAMPLE, offset=max(0, size - SAMPLE) // 2)
        facts = ascii(name).encode(), b"%d %b" % (size, middle.tobytes())
        photo.marks = tuple(f"{i}{sha256(x).hexdigest()[:12]}" for i, x in enumerate(facts))


def divide(data: Dataset, trained: Iterable[str], seed: int | None = None) -> np.ndarray:
    """Which photos are held out: those that are new to the model, or a fifth that `seed` draws."""
    marks, pairs = np.unique([photo.marks for photo in data.photos], return_inverse=True)
    links = coo_array((np.ones(len(pairs)), pairs.T), shape=[len(marks)] * 2)
    source = connected_components(links)[1][pairs[:, 0]]  # the same for copies, and their copies
    known = np.fromiter(map(set(trained).__contains__, marks), bool)[pairs]  # (photos, 2)
    new = ~np.isin(source, source[known.any(1)])
    if not new.any():  # every name is taken, as when two cameras count alike: the bytes decide
        new = ~np.isin(source, source[known[:, 1]])
    if seed is None:
        return new
    lots = np.random.default_rng(seed).permutation(len(pairs))[source]  # numbered by name
    drawn = np.append(np.sort(lots[new]), np.inf)[: min(len(lots) // 5, MOST_HELD_OUT) + 1]
    return new & ((lots < drawn[-1]) | (lots == drawn[0]))


def trained_on(data: Dataset) -> str:
    """For the title of a score. Two cameras may give different photos one name."""
    same = sum(photo.marks[1] in data.trained for photo in data.photos)
    named = sum(not data.trained.isdisjoint(photo.marks) for photo in data.photos) - same
    counts = {"were trained on": same, "may be copies of trained ones, by their names": named}
    return "".join(f" ({n} of {len(data.photos)} images {x})" for x, n in counts.items() if n)
