"""The training and validation splits: an export's own, or a fifth of its images held out."""

from dataclasses import replace
from typing import Any

from mpi.data.coco import FLAGS, read_coco
from mpi.data.dataset import Dataset, choose
from mpi.data.export import GIVE_FILES, find_files, locate
from mpi.data.identity import divide, give_marks, trained_on
from mpi.data.scenes import write_scenes
from mpi.devices import agree, say
from mpi.errors import InputError, refuse
from mpi.settings import Settings, TrainSettings

DEMO = {"train": 600, "val": 60}  # generated streets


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
    data = hold_out(data, split, s, tuned) if held_out else data
    if training:
        return replace(data, trained=data.trained | data.marks())
    caveat = trained_on(data)
    if tuned and not tuned.trained:  # as after mpi.adapt with only names, or in an old file
        caveat = " (the tuned file does not list the photos that it was trained on)"
    return replace(data, name=data.name + (caveat or " (held out)" * data.held_out))


def hold_out(data: Dataset, split: str, s: Settings, tuned: Any) -> Dataset:
    """A run holds out a fifth. Scoring takes what the model was not trained on, or else all."""
    out = tuned.held_out(data) if tuned else divide(data, [])
    if isinstance(s, TrainSettings):
        if not (s.resume and tuned):
            out = divide(data, data.trained | data.take(~out).marks(), s.seed)
        few = "too few different images that are new to the model to hold some out"
        refuse(out.all() or not out.any(), f"{data.name} has {few}: give --val-annotations")
    if out.all() or not out.any():
        return data
    data.notes.append(f"no validation split: {out.sum()} of {len(out)} images are held out")
    return replace(data.take(out == (split == "val")), held_out=True)


def training_splits(s: TrainSettings, tuned: Any = None) -> tuple[Dataset, Dataset]:
    """With no data given, the demo's streets."""
    source = s.labels or agree(lambda: write_scenes(s.out / "scenes", DEMO))
    train = read_split(source, "train", s, tuned)
    val = read_split(source, "val", s, tuned, train)

    for name in sorted(train.dropped.keys() & train.wording):
        marked = "ignore regions" in (why := train.dropped[name])
        advice = "say what they are with --crowds objects or ignore" if marked else "mend the file"
        refuse(
            not s.resume and not (marked and s.crowds),
            f"{train.name}: most boxes of {name!r} would not be trained on ({why}): {advice}, or "
            "leave the class out with --classes",
        )
    boxes = {photo.path: {*photo.boxes.flat} for photo in train.photos}
    others = [x for x in val.photos if x.path in boxes and boxes[x.path] != {*x.boxes.flat}]
    if 2 * len(others) > len(val.photos):
        raise InputError(
            f"{val.name} gives other boxes to training images such as {others[0].path}: if its "
            "images only have the same names, use --val-annotations FILE --val-images DIR"
        )
    say(*dict.fromkeys(train.notes + val.notes), f"validating on {val.name}")
    return train, val
