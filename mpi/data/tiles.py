"""What the model is shown of a photo. For small objects, this matters more than the tuning method.

Tiles overlap, so a small object lies whole in at least one. For larger objects the photo is tiled
again with windows twice as wide, shrunk to the same input, until one window holds it all.
A coarser pass answers only for objects that the pass before it may not have seen whole.

`trained` is the largest input that the weights were trained on, as (long side, short side). If
that is a square, they have seen no other shape.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image
from pydantic import NonNegativeInt

from mpi.data.dataset import Dataset
from mpi.errors import refuse
from mpi.settings import OURS, SODA_D, Protocol, Settings, TrainSettings

Size = tuple[int, int]  # width, height
MIN_SIDE, MAX_SIDE = 65, 4096  # of the model's input
MIN_TILE, MAX_TILE = 16, 100_000
MAX_REPEATS = 50  # how often a pass may show the same pixel
WANTED = 32  # px: four cells of the finest level


class Window(NamedTuple):
    x: int
    y: int
    width: int
    height: int
    shown: Size  # what it is resized to
    margin: float  # a box this close to an edge may be a piece of something larger
    least: float  # a box with no side this long is left to the finer pass


def origins(length: int, side: int, overlap: int) -> list[int]:
    """The last tile moves back to end at the border."""
    return [*range(0, length - side, max(1, side - overlap)), max(0, length - side)]


def evenly(length: int, side: int, overlap: int) -> int:
    """The shortest side that covers `length` in as few tiles as `side` does."""
    return overlap + math.ceil((length - overlap) / len(origins(length, side, overlap)))


@dataclass(frozen=True)
class Tiling:
    tile: Size  # of the finest pass, in the photo's pixels
    shown: Size  # the model's input
    overlap: NonNegativeInt
    free: bool = False  # `tile` is then only a limit, and each photo gets inputs of its own shape
    paper: bool = False
    photo: int = 0  # the long side of the photos tuned on; a smaller one is enlarged in proportion

    def __post_init__(self) -> None:
        side, fits = min(self.tile), MIN_SIDE <= min(self.shown) <= max(self.shown) <= MAX_SIDE
        refuse(self.overlap >= side, f"--overlap {self.overlap} must be less than --tile {side}")
        refuse(not fits, f"--tile times --enlarge must be from {MIN_SIDE} to {MAX_SIDE} px")
        refuse(not MIN_TILE <= side <= MAX_TILE, f"tiles would be {side} px: change --enlarge")

    def zoomed(self, factor: float) -> Self:
        """The same input, showing each object this many times as large."""
        w, h, overlap = (round(x / factor) for x in (*self.tile, self.overlap))
        return replace(self, tile=(w, h), overlap=min(overlap, min(w, h) - 1), photo=0)

    @property
    def protocol(self) -> Protocol:
        return SODA_D if self.paper else OURS

    def windows(self, width: int, height: int) -> list[Window]:
        """Pass after pass, finest first."""
        if (zoom := min(self.photo / max(width, height, 1), min(self.tile) / MIN_TILE)) > 1:
            return self.zoomed(zoom).windows(width, height)
        w, h = self.tile[::-1] if self.free and height > width else self.tile
        windows, first, least = [], w, 0.0
        while True:
            overlap, holds_all = self.overlap * w // first, w >= width and h >= height
            across, down, shown = w, h, self.shown
            if self.free:  # the whole photo is resized as in mmdetection
                fill = min(self.tile[0] / max(width, height), self.tile[1] / min(width, height))
                scale = fill if holds_all else first / w
                across, down = evenly(width, w, overlap), evenly(height, h, overlap)
                shown = max(MIN_SIDE, int(across * scale)), max(MIN_SIDE, int(down * scale))
            xs, ys = origins(width, across, overlap), origins(height, down, overlap)
            count = f"{len(xs) * len(ys):,} tiles of a {width}x{height} image"
            most = MAX_REPEATS * math.ceil(width / w) * math.ceil(height / h)
            refuse(len(xs) * len(ys) > most, f"--overlap {self.overlap} makes {count}: lower it")
            margin = max(1, overlap / 8)
            windows += [Window(x, y, across, down, shown, margin, least) for x in xs for y in ys]
            if holds_all or not self.protocol.pyramid:
                return windows
            # Within its margins, this pass sees every object up to 3/4 of the overlap whole.
            growth = min(2, max(width / w, height / h))
            w, h, least = round(w * growth), round(h * growth), overlap * 2 / 3

    def crop(self, image: Image.Image, window: Window) -> np.ndarray:
        """(height, width, 3) as shown, padded on the right and below where the image ends."""
        x, y, width, height, (across, down) = window[:5]
        w, h = min(width, image.width - x), min(height, image.height - y)
        size = max(1, round(w * across / width)), max(1, round(h * down / height))
        part = Image.new("RGB", (w, h))
        part.paste(image, (-x, -y))  # Pillow's own crop refuses a large part
        if (zoom := min(self.photo / max(image.size), 8)) > 1:  # as one would enlarge it by hand
            part = part.resize((round(w * zoom), round(h * zoom)), Image.Resampling.BICUBIC)
        tile = Image.new("RGB", window.shown, self.protocol.blank)
        tile.paste(part.resize(size, Image.Resampling.BILINEAR))
        return np.asarray(tile)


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
        if enlarge := enlarge or (new and new.shown[0] / new.tile[0]):
            tiling = tiling.zoomed(enlarge * tiling.tile[0] / tiling.shown[0])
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
    sides = sorted(max(x.size) for x in data.photos) if data else []
    photo = sides[len(sides) // 10] if sides else tiling.photo  # nine in ten are this large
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
