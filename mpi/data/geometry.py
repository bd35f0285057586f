"""Choosing what the model is shown. For small objects, this matters more than the tuning method.

`trained` is the largest input that the weights were trained on, as (long side, short side). If
that is a square, they have seen no other shape.
"""

import math
from collections import Counter

import numpy as np

from mpi.data.coco import Dataset
from mpi.data.tiles import MIN_SIDE, Size, Tiling, evenly
from mpi.errors import InputError

WANTED = 32  # px: four cells of the finest level


def usual_overlap(tile: int) -> int:
    return min(150, tile // 4)


def without_data(trained: Size) -> Tiling:
    """Inputs like those of pretraining: a photo is seen whole if it fits, and is tiled if not."""
    return Tiling(trained, usual_overlap(trained[1]), free=trained[0] > trained[1])


def fit(data: Dataset, trained: Size) -> Tiling:
    """One input shape for tuning on this data, because each p_i belongs to a place in the input."""
    sizes = np.maximum([photo.size for photo in data.photos], 64)
    width, height = np.percentile(sizes, 90, axis=0, method="higher").tolist()  # most photos fit
    limit = trained if width >= height else trained[::-1]
    sides = object_sides(data)

    # Fill the input with the photo, but never shrink it. Then enlarge it 1, 1.5 or 2 times more,
    # whichever brings the object at the first quartile of sizes nearest to WANTED.
    scale = max(1, min(limit[0] / width, limit[1] / height))
    small = scale * np.percentile(np.sqrt(sides.prod(1)), 25)
    scale *= min(2, max(1, round(2 * WANTED / small) / 2))
    w, h = (round(side / scale) for side in limit)

    # If an overlap of up to half a tile shows every object whole, no coarse pass is needed.
    overlap = max(8, math.ceil(sides.max() * 4 / 3))
    coarse = overlap > min(w, h) / 2 or (w >= width and h >= height)
    overlap = usual_overlap(min(w, h)) if coarse else overlap

    if trained[0] == trained[1]:
        return Tiling((w, h), overlap, trained[0] / w, coarse)
    w, h = evenly(width, w, overlap), evenly(height, h, overlap)  # so that nothing is padded
    least = max(2 * overlap, math.ceil(MIN_SIDE / scale))  # but for a very thin photo
    return Tiling((max(w, least), max(h, least)), overlap, scale, coarse)


def object_sides(data: Dataset) -> np.ndarray:
    """(objects, 2): each one's width and height."""
    boxes = np.concatenate([photo.boxes[~photo.ignored] for photo in data.photos])
    if not len(boxes):
        raise InputError(f"{data.name} has no box to train on")
    return boxes[:, 2:] - boxes[:, :2]


def describe(tiling: Tiling, data: Dataset) -> str:
    """For the most common size of photo."""
    [(size, _)] = Counter(photo.size for photo in data.photos).most_common(1)
    windows = tiling.windows(*size)
    filled = [min(1, size[0] / w.width) * min(1, size[1] / w.height) for w in windows]
    median = tiling.enlarge * np.median(np.sqrt(object_sides(data).prod(1)))
    return (
        "a {}x{} image is shown as ".format(*size)
        + "{} tile(s) of {}x{} px ".format(len(windows), *tiling.shown)
        + f"in {len({w.width for w in windows})} pass(es), the finest at scale {tiling.enlarge:.3g}"
        + f", with {1 - np.mean(filled):.0%} padding; the median object is then {median:.0f} px"
    )
