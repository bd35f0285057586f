"""Choosing what the model is shown. For small objects, this matters more than the tuning method.

`trained` is the largest input that the weights were trained on, as (long side, short side). If
that is a square, they have seen no other shape.
"""

import math
import statistics
from dataclasses import replace
from typing import Any

import numpy as np

from mpi.data.dataset import Dataset
from mpi.data.tiles import MIN_SIDE, Size, Tiling, evenly
from mpi.errors import refuse
from mpi.settings import Settings, TrainSettings

WANTED = 32  # px: four cells of the finest level


def usual_overlap(tile: int) -> int:
    return min(150, tile // 4)


def tiling_for(model: Any, s: Settings, data: Dataset | None = None) -> Tiling:
    """The model's own, the flags', or one that suits the data. Give `data` to tune on it."""
    c = model.config
    trained, side = (c.long_side or c.tile, c.tile), s.tile or c.tile
    if model.tuning and isinstance(s, TrainSettings) and not data:  # a run has made its choice
        return model.tuning.tiling
    if model.tuning:  # only the input's shape is fixed
        tiling = model.tuning.tiling
        new = data and not data.trained.issubset(model.tuning.trained) and fit(data, trained)
        enlarge = s.enlarge or (s.tile and tiling.shown[0] / s.tile)
        if enlarge := enlarge or (new and new.enlarge):
            tiling = tiling.zoomed(enlarge / tiling.enlarge)
        shape = "this model's input is {}x{} px".format(*tiling.shown)
        refuse(s.tile and tiling.tile != (side, side), f"{shape}: give --enlarge without --tile")
    elif s.tile or s.enlarge or (data and not data.photos):
        shown = round(side * (s.enlarge or 1))
        tiling = Tiling((side, side), (shown, shown), usual_overlap(side))
    elif data:
        tiling = fit(data, trained)
    else:  # as in pretraining: a photo is seen whole if it fits, and is tiled if not
        tiling = Tiling(trained, trained, usual_overlap(c.tile), free=trained[0] > trained[1])
    overlap = tiling.overlap if s.overlap is None else s.overlap
    photo = tiling.photo
    if data and data.photos:  # nine in ten are at least this large
        photo = int(np.percentile([max(x.size) for x in data.photos], 10, method="lower"))
    return replace(tiling, overlap=overlap, paper=s.paper, photo=0 if s.paper else photo)


def fit(data: Dataset, trained: Size) -> Tiling:
    """One input shape for tuning on this data, because each p_i belongs to a place in the input."""
    sizes = np.maximum([photo.size for photo in data.photos], 64)
    width, height = np.percentile(sizes, 90, axis=0, method="higher").tolist()  # most photos fit
    limit = trained if width >= height else trained[::-1]

    # Fill the input with the photo, but never shrink it. Then enlarge it 1, 1.5 or 2 times more,
    # whichever brings the object at the first quartile of sizes nearest to WANTED.
    scale = max(1, min(limit[0] / width, limit[1] / height))
    small = scale * np.percentile(np.sqrt(data.objects()[1].prod(1)), 25)
    scale *= min(2, max(1, round(2 * WANTED / small) / 2))
    w, h = (round(side / scale) for side in limit)
    overlap = usual_overlap(min(w, h))
    if trained[0] == trained[1]:
        return Tiling((w, h), trained, overlap)
    least = max(2 * overlap, math.ceil(MIN_SIDE / scale))  # for a very thin photo
    w, h = max(least, evenly(width, w, overlap)), max(least, evenly(height, h, overlap))
    return Tiling((w, h), (round(w * scale), round(h * scale)), overlap)  # nothing is padded


def describe(tiling: Tiling, data: Dataset) -> str:
    """For the most common size of photo."""
    size = statistics.mode(photo.size for photo in data.photos)
    first, *_ = windows = tiling.windows(*size)
    scale = first.shown[0] / first.width
    median = scale * np.median(np.sqrt(data.objects()[1].prod(1)))
    tiles = "a {}x{} image is {} tile(s) of {}x{} px".format(*size, len(windows), *first.shown)
    return f"{tiles}, the finest at scale {scale:.3g}, where the median object is {median:.0f} px"
