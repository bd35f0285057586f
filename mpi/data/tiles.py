"""Cutting a photo into the tiles that the model sees.

Tiles overlap, so a small object lies whole in at least one. For larger objects the photo is tiled
again with windows twice as wide, shrunk to the same input, until one window holds it all.
A coarser pass answers only for objects that the pass before it may not have seen whole.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from PIL import Image
from pydantic import NonNegativeInt

from mpi.errors import refuse
from mpi.settings import OURS, SODA_D, Protocol

Size = tuple[int, int]  # width, height
MIN_SIDE, MAX_SIDE = 65, 4096  # of the model's input
MIN_TILE = 16
MAX_REPEATS = 50  # how often a pass may show the same pixel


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
    tiles = len(origins(length, side, overlap))
    return math.ceil((length + (tiles - 1) * overlap) / tiles)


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
        refuse(side < MIN_TILE, f"a tile would be under {MIN_TILE} px: lower --enlarge")

    def zoomed(self, factor: float) -> "Tiling":
        """The same input, showing each object this many times as large."""
        w, h, overlap = (round(x / factor) for x in (*self.tile, self.overlap))
        return replace(self, tile=(w, h), overlap=min(overlap, min(w, h) - 1), photo=0)

    @property
    def enlarge(self) -> float:
        return self.shown[0] / self.tile[0]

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
        part = image
        if (w, h) != image.size:  # Pillow's own crop refuses a large part
            (part := Image.new("RGB", (w, h))).paste(image, (-x, -y))
        tile = Image.new("RGB", window.shown, self.protocol.blank)
        tile.paste(part.resize(size, Image.Resampling.BILINEAR))
        return np.asarray(tile)
