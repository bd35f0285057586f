"""Which photos a model was trained on. A tuned file keeps two marks of each: one of its name,
which outlasts resizing and augmenting, and one of its bytes, which outlasts renaming."""

import hashlib
import re
from collections.abc import Iterable

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mpi.data.dataset import Dataset, Photo, folded

MOST_HELD_OUT, SAMPLE = 1000, 2**16
ENDING = re.compile(r"(_[a-z]{3,4})?\.rf\..*|\.\w+$")  # Roboflow's copies are NAME_jpg.rf.HASH.jpg


def give_marks(photos: list[Photo]) -> None:
    """Exports differ in their folders, so those count only where the files' names say nothing."""
    names = [re.sub(r"[^\w/]+", "-", ENDING.sub("", folded(photo.name))) for photo in photos]
    bare = [name.rpartition("/")[2] for name in names]
    names = bare if len(set(bare)) >= min(5, len(set(names))) else names
    for photo, name in zip(photos, names, strict=True):
        size = photo.path.stat().st_size  # to read it all would take minutes for a large data set
        middle = np.fromfile(photo.path, np.uint8, SAMPLE, offset=max(0, size - SAMPLE) // 2)
        facts = ascii(name).encode(), b"%d %b" % (size, middle.tobytes())
        photo.marks = tuple(hashlib.sha256(fact).hexdigest()[:12] for fact in facts)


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
    lots = np.random.default_rng(seed).permutation(len(marks))[source]
    drawn = np.append(np.sort(lots[new]), np.inf)[: min(len(lots) // 5, MOST_HELD_OUT) + 1]
    return new & ((lots < drawn[-1]) | (lots == drawn[0]))


def trained_on(data: Dataset) -> str:
    """For the title of a score. Two cameras may give different photos one name."""
    same = sum(photo.marks[1] in data.trained for photo in data.photos)
    named = sum(not data.trained.isdisjoint(photo.marks) for photo in data.photos) - same
    counts = {"were trained on": same, "may be copies of trained ones, by their names": named}
    return "".join(f" ({n} of {len(data.photos)} images {x})" for x, n in counts.items() if n)
