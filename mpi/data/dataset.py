"""Labelled photos. A class has a name, as the labels spell it, and words that the model reads."""

import hashlib
import re
import unicodedata
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random
from typing import Any, Self
from urllib.parse import unquote

import numpy as np

from mpi.errors import InputError, refuse

Wording = dict[str, str]  # by each class's name, the words that the model reads
COMMAS = r"[,;，、\n]|\s\.(?!\w)"
DOTS = r"(?i)(?<!\b[a-z])(?<!\b(?:st|mt|mr|dr|no))\.(?!\d)"  # but not in St. Bernard, or 1.5


@dataclass
class Photo:
    id: Any  # as the file has it
    path: Path
    name: str = ""  # of its file, as the annotations have it
    size: tuple[int, int] = (0, 0)  # width, height
    table: np.ndarray = field(default_factory=lambda: np.zeros((0, 7)))  # a row for each box
    marks: tuple[str, ...] = ("", "")  # by which a model knows it again: see splits.py

    def __post_init__(self) -> None:
        self.boxes, self.areas = self.table[:, :4], self.table[:, 5]  # (N, 4), (N,)
        self.labels = self.table[:, 4].astype(int)  # (N,): -1 for a region of no class
        self.ignored = self.table[:, 6] > 0  # (N,): True for crowds and regions to ignore

    def weight(self) -> int:
        """What it costs to decode and to hold, in units of four megapixels."""
        return 1 + self.size[0] * self.size[1] // 4_000_000


@dataclass
class Dataset:
    name: str
    wording: Wording
    photos: list[Photo] = field(default_factory=list)
    ids: dict[str, Any] = field(default_factory=dict)  # of the file's classes, as it has them
    other_ids: list[Any] = field(default_factory=list)  # of categories that are not classes
    notes: list[str] = field(default_factory=list)  # what the user should know of the reading
    fates: dict[str, Any] = field(default_factory=dict)  # of each class's boxes, counted
    trained: set[str] = field(default_factory=set)  # the marks of all that the model is trained on

    @property
    def classes(self) -> list[str]:
        return list(self.wording)

    def take(self, places: Any) -> Self:
        return replace(self, photos=[self.photos[i] for i in sorted(places)])

    def subset(self, count: int, seed: int = 0) -> Self:
        return self.take(Random(seed).sample(range(len(self.photos)), min(count, len(self.photos))))

    def marks(self) -> set[str]:
        return {mark for photo in self.photos for mark in photo.marks}

    def objects(self) -> tuple[np.ndarray, np.ndarray]:
        """Each one's label, (N,), and its width and height, (N, 2)."""
        table = np.concatenate([photo.table[~photo.ignored] for photo in self.photos])
        refuse(not len(table), f"{self.name} has no box to train on")
        return table[:, 4], table[:, 2:4] - table[:, :2]

    def digest(self) -> str:
        """Changes with the labels or a file's name."""
        facts = b"".join(ascii(x.path.name).encode() + x.table.tobytes() for x in self.photos)
        return f"{len(self.photos)} images with digest {hashlib.sha256(facts).hexdigest()[:12]}"


def folded(name: str) -> str:
    """The same for names that differ only in URL escapes, letter case or Unicode form."""
    return unicodedata.normalize("NFKC", unquote(name)).casefold()


def in_words(name: str) -> str:
    """OtherVehicle becomes Other Vehicle, and TVMonitor TV Monitor. iPhone and SUVs stay."""
    return re.sub(r"(?<=[a-z]{2})(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name.rstrip(". "))


def readable(name: str) -> str:
    """BERT knows only English, and can at best spell out another script."""
    scripts = {unicodedata.name(c, "?")[:5] for c in folded(name) if c.isalpha() or c > "\u2100"}
    advice = f'give English words for every such class, as in --classes "{name}=WORDS,..."'
    refuse(scripts - {"LATIN"}, f"the model cannot read {name!r}: {advice}")
    return name


def listed(classes: Any) -> list[str]:
    refuse(not classes, 'give the classes as a list of names, such as ["car", "road sign"]')
    return list(typed_classes(classes) if isinstance(classes, str) else classes)


def typed_classes(text: str) -> Wording:
    """From "Car,Van=truck" or "car. van.", each name with its words, or with "" for its own."""
    names = re.split(COMMAS if "," in text else f"{DOTS}|{COMMAS}", text)
    pairs = [name.partition("=") for name in names if name.strip()]
    refuse(not pairs, f"{text!r} is no list of names")
    return {name.strip(): words.strip() for name, _, words in pairs}


def find(asked: str, classes: Wording) -> str | None:
    """The class of this name, or else the only one whose name or words read the same."""
    if asked in classes:
        return asked
    plain = {x: re.sub(r"[\s._-]", "", folded(x)) for x in [asked, *classes, *classes.values()]}
    alike = [name for name in classes if plain[asked] in (plain[name], plain[classes[name]])]
    return alike[0] if len(alike) == 1 else None


def choose(data: Dataset, asked: Wording | None, tuned: Wording, training: bool) -> Dataset:
    """Only these classes, in this order. The other classes' objects become background.

    By default they are the `tuned` ones, with their words, or else all. Training keeps the tuned
    order, so that each token keeps its p_i.
    """
    known = {name: own for own in data.classes if (name := find(own, tuned))}
    unknown = tuned and not (asked or known or training)
    refuse(unknown, f"{data.name} has none of the tuned classes: {', '.join(tuned)}")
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
    if others := ", ".join(name for name in data.classes if name not in wording):
        data.notes.append(f"{data.name}: classes left out: {others}")
    return replace(data, wording=wording)
