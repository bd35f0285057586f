"""Labelled photos. A class has a name, as the labels spell it, and words that the model reads."""

import hashlib
import random
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from mpi.errors import InputError

Wording = dict[str, str]  # by each class's name, the words that the model reads


@dataclass
class Photo:
    id: Any  # as the file has it
    path: Path
    name: str = ""  # of its file, as the annotations have it
    size: tuple[int, int] = (0, 0)  # width, height
    table: np.ndarray = field(default_factory=lambda: np.zeros((0, 7)))  # a row for each box

    def __post_init__(self) -> None:
        self.boxes, self.areas = self.table[:, :4], self.table[:, 5]  # (N, 4), (N,)
        self.labels = self.table[:, 4].astype(int)  # (N,): -1 for a region of no class
        self.ignored = self.table[:, 6] > 0  # (N,): True for crowds and regions to ignore


@dataclass
class Dataset:
    name: str
    wording: Wording
    photos: list[Photo] = field(default_factory=list)
    category_ids: list[Any] = field(default_factory=list)  # of each class, as the file has them
    other_ids: list[Any] = field(default_factory=list)  # of categories that are not classes
    notes: list[str] = field(default_factory=list)  # what the user should know of the reading
    seed: int = 0  # with the cut-off, this says which images were held out: see splits.py
    cutoff: float | None = 0.0

    @property
    def classes(self) -> list[str]:
        return list(self.wording)

    def subset(self, count: int, seed: int = 0) -> "Dataset":
        places = random.Random(seed).sample(range(len(self.photos)), min(count, len(self.photos)))
        return replace(self, photos=[self.photos[i] for i in sorted(places)])

    def objects(self) -> tuple[np.ndarray, np.ndarray]:
        """Each one's label, (N,), and its width and height, (N, 2)."""
        table = np.concatenate([photo.table[~photo.ignored] for photo in self.photos])
        if not len(table):
            raise InputError(f"{self.name} has no box to train on")
        return table[:, 4], table[:, 2:4] - table[:, :2]

    def digest(self) -> str:
        """Changes with the labels or a file's name."""
        facts = b"".join(ascii(x.path.name).encode() + x.table.tobytes() for x in self.photos)
        return f"{len(self.photos)} images with digest {hashlib.sha256(facts).hexdigest()[:12]}"


def in_words(name: str) -> str:
    """OtherVehicle becomes Other Vehicle, and TVMonitor TV Monitor. iPhone and SUVs stay."""
    return re.sub(r"(?<=[a-z]{2})(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name)


def listed(classes: Any) -> list[str]:
    if isinstance(classes, str) or not classes:
        raise InputError('give the classes as a list of names, such as ["car", "road sign"]')
    return list(classes)


def typed_classes(text: str) -> Wording:
    """From "Car,Van=truck", each name with its words, or with "" for its own."""
    if not (pairs := [name.partition("=") for name in text.split(",") if name.strip()]):
        raise InputError(f"{text!r} is no list of names")
    return {name.strip(): words.strip() for name, _, words in pairs}


def find(asked: str, classes: Wording) -> str | None:
    """The class of this name, or else the only one whose name or words read the same."""

    def plain(text: str) -> str:
        return re.sub(r"[\s_-]", "", text).casefold()

    if asked in classes:
        return asked
    alike = [name for name in classes if plain(asked) in (plain(name), plain(classes[name]))]
    return alike[0] if len(alike) == 1 else None


def choose(data: Dataset, asked: Wording | None, tuned: Wording, training: bool) -> Dataset:
    """Only these classes, in this order. The other classes' objects become background.

    By default they are the `tuned` ones, with their words, or else all. Training keeps the tuned
    order, so that each token keeps its p_i.
    """
    known = {name: own for own in data.classes if (name := find(own, tuned))}
    if tuned and not (asked or known or training):
        raise InputError(f"{data.name} has none of the tuned classes: {', '.join(tuned)}")
    names = [known.get(name, name) for name in (tuned if known and training else known)]
    wording = {}
    for typed, words in (asked or dict.fromkeys(names or data.classes, "")).items():
        if not (name := find(typed, data.wording) or find(typed, tuned)):
            raise InputError(f"{data.name} has no class {typed!r}, only {', '.join(data.classes)}")
        wording[name] = words or tuned.get(find(name, tuned) or "") or data.wording[name]

    labels = {name: label for label, name in enumerate(wording)}
    new = np.array([labels.get(name, -2) for name in data.classes] + [-1])  # -1 stays -1
    for photo in data.photos:
        photo.table[:, 4] = new[photo.labels]
    data.photos = [replace(x, table=x.table[x.table[:, 4] > -2]) for x in data.photos]
    ids = dict(zip(data.classes, data.category_ids, strict=True))
    data.wording, data.category_ids = wording, [ids.pop(name, name) for name in wording]
    data.other_ids += ids.values()
    data.notes += [f"{data.name}: classes left out: {', '.join(ids)}"] if ids else []
    return data
