"""Cutting an image into the squares that the model sees.

Tiles overlap, so a small object lies whole in at least one. For larger objects the image is tiled
again with windows three times as wide, shrunk to a tile, until one window holds it all.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mpi.data.coco import Photo
from mpi.data.protocol import Protocol, protocol_for
from mpi.errors import InputError

MAX_SIZE = 4096


class Window(NamedTuple):
    x: int
    y: int
    side: int
    margin: float  # a box this close to an edge may be a piece of something larger
    least: float  # a box with no side this long is left to the finer pass

    def answers_for(self, boxes: Tensor, size: tuple[int, int]) -> Tensor:
        """(N,): which of these boxes this window sees whole, and at a fitting scale."""
        start = torch.tensor([self.x, self.y])
        end, sides = start + self.side, boxes[:, 2:] - boxes[:, :2]
        cut_before = (boxes[:, :2] < start + self.margin) & (start > 0)
        cut_after = (boxes[:, 2:] > end - self.margin) & (end < torch.tensor(size))
        return (~cut_before & ~cut_after & (sides > 0)).all(1) & (sides.amax(1) >= self.least)


def origins(length: int, side: int, stride: int) -> list[int]:
    """The last tile moves back to end at the border."""
    return [*range(0, length - side, stride), max(0, length - side)]


@dataclass(frozen=True)
class Tiling:
    tile: int
    overlap: int
    enlarge: float = 1.0
    paper: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.overlap < self.tile:
            raise InputError(f"--overlap {self.overlap} must be less than --tile {self.tile}")
        if not 64 < self.size <= MAX_SIZE:
            raise InputError(
                f"--tile times --enlarge is {self.size} px: it must be from 65 to {MAX_SIZE}"
            )

    @classmethod
    def around(cls, tile: int) -> "Tiling":
        return cls(tile, min(150, tile // 4))

    @property
    def size(self) -> int:
        """The side of the model's input."""
        return round(self.tile * self.enlarge)

    @property
    def protocol(self) -> Protocol:
        return protocol_for(self.paper)

    def windows(self, width: int, height: int) -> list[Window]:
        windows, side, least = [], self.tile, 0.0
        while True:
            overlap = self.overlap * side // self.tile
            xs, ys = (origins(length, side, side - overlap) for length in (width, height))
            windows += [Window(x, y, side, max(1, overlap / 8), least) for x in xs for y in ys]
            if not self.protocol.whole_objects or side >= max(width, height):
                return windows
            # Within its margins, this pass sees every object up to 3/4 of the overlap whole.
            side, least = min(3 * side, max(width, height)), overlap * 2 / 3

    def crop(self, image: Image.Image, window: Window) -> np.ndarray:
        """(size, size, 3), padded on the right and below where the image ends."""
        x, y, side = window.x, window.y, window.side
        w, h = min(side, image.width - x), min(side, image.height - y)
        shown = max(1, round(w * self.size / side)), max(1, round(h * self.size / side))
        tile = Image.new("RGB", (self.size, self.size), self.protocol.blank)
        tile.paste(image.crop((x, y, x + w, y + h)).resize(shown, Image.Resampling.BILINEAR))
        return np.asarray(tile)

    def hide_ignored(self, image: Image.Image, photo: Photo) -> Image.Image:
        """Paint over what must not be taught as background, sparing the objects within it."""
        hidden = photo.ignored if self.protocol.crowds else photo.labels < 0
        if not hidden.any():
            return image
        boxes = np.hstack([np.floor(photo.boxes[:, :2]), np.ceil(photo.boxes[:, 2:])])
        boxes = boxes.clip(0, image.size * 2).astype(int)
        spared = [(image.crop(box), box) for box in map(tuple, boxes[~hidden])]
        for box in map(tuple, boxes[hidden]):
            image.paste(self.protocol.blank, box)
        for pixels, box in spared:
            image.paste(pixels, box)
        return image
