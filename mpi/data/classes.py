"""A class has a name, as its labels spell it, and words, which the model reads."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mpi.data.coco import Dataset
from mpi.errors import InputError

Words = Mapping[str, str]  # by class name


def in_words(name: str) -> str:
    """OtherVehicle becomes Other Vehicle, and TVMonitor TV Monitor. iPhone and SUVs stay."""
    return re.sub(r"(?<=[a-z]{2})(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name)


def words_of(data: Dataset) -> dict[str, str]:
    return {name: data.words.get(name) or in_words(name) for name in data.classes}


def find(asked: str, classes: Words) -> str | None:
    """The class of this name, or else the only one whose name or words read the same."""

    def plain(text: str) -> str:
        return re.sub(r"[\s_-]", "", text).casefold()

    alike = [name for name in classes if plain(asked) in (plain(name), plain(classes[name]))]
    return asked if asked in classes else alike[0] if len(alike) == 1 else None


def choose(data: Dataset, asked: Words, tuned: Words) -> Dataset:
    """Only these classes, in this order. One that is given no words has its `tuned` ones, if any.

    The other classes' objects become background.
    """
    own, words = words_of(data), {}
    for typed, given in asked.items():
        name = find(typed, own) or find(typed, tuned)
        if not name:
            raise InputError(f"{data.name} has no class {typed!r}: it has {', '.join(own)}")
        words[name] = given or tuned.get(find(name, tuned) or "") or own[name]

    classes, ids = list(words), dict(zip(data.classes, data.category_ids, strict=True))
    new = np.array([classes.index(name) if name in words else -2 for name in data.classes] + [-1])
    photos = [replace(photo, labels=new[photo.labels]) for photo in data.photos]  # -1 stays -1
    left = [name for name in data.classes if name not in words]
    return replace(
        data,
        classes=classes,
        words=words,
        category_ids=[ids.get(name, name) for name in classes],
        other_ids=data.other_ids + [ids[name] for name in left],
        photos=[photo.take(photo.labels > -2) for photo in photos],
        notes=data.notes + [f"{data.name}: classes left out: {', '.join(left)}"] * bool(left),
    )


def for_training(data: Dataset, asked: Words | None, tuned: Words) -> Dataset:
    """By default, all classes. If the data has any of a tuned file's, then those of the file, in
    its order, so that each token keeps its p_i."""
    own = {find(name, tuned): name for name in data.classes}
    names = [own.get(name, name) for name in tuned] if any(own) else data.classes
    return choose(data, asked or dict.fromkeys(names, ""), tuned)


def for_scoring(data: Dataset, asked: Words | None, tuned: Words) -> Dataset:
    """By default, the classes that the model was tuned on, or all if it was not."""
    known = [name for name in data.classes if find(name, tuned) or not tuned]
    if not asked and not known:
        raise InputError(f"{data.name} has none of the tuned classes: {', '.join(tuned)}")
    return choose(data, asked or dict.fromkeys(known, ""), tuned)
