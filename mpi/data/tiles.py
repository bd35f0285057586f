"""Cutting a photo into the tiles that the model sees.

Tiles overlap, so a small object lies whole in at least one. For larger objects the photo is tiled
again with windows twice as wide, shrunk to the same input, until one window holds it all.
A coarser pass answers only for objects that the pass before it may not have seen whole.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mpi.data.coco import Photo
from mpi.data.protocol import FORMAT_1, OURS, PROTOCOLS, SODA_D, Protocol
from mpi.errors import InputError
from mpi.system.limits import check_fields

Size = tuple[int, int]  # width, height
MIN_SIDE, MAX_SIDE = 65, 4096  # of the model's input
MAX_REPEATS = 50  # how often a pass may show the same pixel


class Window(NamedTuple):
    x: int
    y: int
    width: int
    height: int
    shown: Size = (0, 0)  # what it is resized to
    margin: float = 0  # a box this close to an edge may be a piece of something larger
    least: float = 0  # a box with no side this long is left to the finer pass

    def answers_for(self, boxes: Tensor, size: Size) -> Tensor:
        """(N,): which of these boxes this window sees whole, and at a fitting scale."""
        start, sides = torch.tensor([self.x, self.y]), boxes[:, 2:] - boxes[:, :2]
        end = start + torch.tensor([self.width, self.height])
        cut_before = (boxes[:, :2] < start + self.margin) & (start > 0)
        cut_after = (boxes[:, 2:] > end - self.margin) & (end < torch.tensor(size))
        whole = (~cut_before & ~cut_after & (sides > 0)).all(1)
        return whole & (sides.amax(1) >= self.least)


def origins(length: int, side: int, stride: int) -> list[int]:
    """The last tile moves back to end at the border."""
    return [*range(0, length - side, stride), max(0, length - side)]


def evenly(length: int, side: int, overlap: int) -> int:
    """The shortest side that covers `length` in as few tiles as `side` does."""
    tiles = len(origins(length, side, side - overlap))
    return math.ceil((length + (tiles - 1) * overlap) / tiles)


@dataclass(frozen=True)
class Tiling:
    tile: Size  # in the photo's pixels
    overlap: int
    enlarge: float = 1.0
    coarse: bool = True  # whether there are passes for large objects
    free: bool = False  # `tile` is then only a limit, and each photo gets inputs of its own shape
    protocol: Protocol = OURS

    def __post_init__(self) -> None:
        check_fields(self)
        if not 0 <= self.overlap < min(self.tile):
            raise InputError(f"--overlap {self.overlap} must be less than --tile {min(self.tile)}")
        if wrong := [side for side in self.shown if not MIN_SIDE <= side <= MAX_SIDE]:
            limits = f"from {MIN_SIDE} to {MAX_SIDE}"
            raise InputError(f"--tile times --enlarge is {wrong[0]} px: it must be {limits}")

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"tile": list(self.tile), "protocol": self.protocol.name}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Tiling":
        if "paper" in stored:  # format 1
            tile, protocol = (stored["tile"],) * 2, SODA_D if stored["paper"] else FORMAT_1
            return cls(tile, stored["overlap"], stored["enlarge"], protocol=protocol)
        (width, height), protocol = stored["tile"], PROTOCOLS[stored["protocol"]]
        stored = stored | {"tile": (width, height), "protocol": protocol}
        return cls(**stored)

    @property
    def shown(self) -> Size:
        """The model's input."""
        return round(self.tile[0] * self.enlarge), round(self.tile[1] * self.enlarge)

    def windows(self, width: int, height: int) -> list[Window]:
        """Pass after pass, finest first."""
        w, h = self.tile[::-1] if self.free and height > width else self.tile
        windows, first, least = [], w, 0.0
        while True:
            overlap, holds_all = self.overlap * w // first, w >= width and h >= height
            last = holds_all or not (self.coarse and self.protocol.whole_objects)
            window = Window(0, 0, w, h, self.shown, max(1, overlap / 8), least)
            if self.free:  # the whole photo is resized as in mmdetection
                fill = min(self.tile[0] / max(width, height), self.tile[1] / min(width, height))
                sides = evenly(width, w, overlap), evenly(height, h, overlap)
                scale = fill if holds_all else first / w
                across, down = (max(MIN_SIDE, int(side * scale)) for side in sides)
                window = window._replace(width=sides[0], height=sides[1], shown=(across, down))
            windows += self.spread(window, width, height, overlap)
            if last:
                return windows
            # Within its margins, this pass sees every object up to 3/4 of the overlap whole.
            growth = min(self.protocol.growth, max(width / w, height / h))
            w, h, least = round(w * growth), round(h * growth), overlap * 2 / 3

    def spread(self, window: Window, width: int, height: int, overlap: int) -> list[Window]:
        xs = origins(width, window.width, max(1, window.width - overlap))
        ys = origins(height, window.height, max(1, window.height - overlap))
        needed = math.ceil(width / window.width) * math.ceil(height / window.height)
        if len(xs) * len(ys) > MAX_REPEATS * needed:
            count = f"{len(xs) * len(ys):,} tiles of a {width}x{height} image"
            raise InputError(f"--overlap {self.overlap} makes {count}: lower it")
        return [window._replace(x=x, y=y) for x in xs for y in ys]

    def crop(self, image: Image.Image, window: Window) -> np.ndarray:
        """(height, width, 3) as shown, padded on the right and below where the image ends."""
        x, y, width, height, (across, down) = window[:5]
        w, h = min(width, image.width - x), min(height, image.height - y)
        size = max(1, round(w * across / width)), max(1, round(h * down / height))
        part = image if (w, h) == image.size else image.crop((x, y, x + w, y + h))
        tile = Image.new("RGB", window.shown, self.protocol.blank)
        tile.paste(part.resize(size, Image.Resampling.BILINEAR))
        return np.asarray(tile)

    def hide_ignored(self, image: Image.Image, photo: Photo) -> Image.Image:
        """Paint over what must not be taught as background, sparing the objects within it."""
        hidden = photo.ignored if self.protocol.crowds else photo.labels < 0
        if not hidden.any():
            return image
        boxes = np.hstack([np.floor(photo.boxes[:, :2]), np.ceil(photo.boxes[:, 2:])])
        boxes = boxes.clip(0, image.size * 2).astype(int)
        spared = [(image.crop(box), box) for box in boxes[~hidden].tolist()]
        for box in boxes[hidden].tolist():
            image.paste(self.protocol.blank, box)
        for pixels, box in spared:
            image.paste(pixels, box)
        return image
