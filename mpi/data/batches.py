"""Training batches, cut from the photos as they are needed. Each follows from the seed and step."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torchvision.ops import box_convert

from mpi.data.dataset import Dataset, Photo
from mpi.data.images import Reader, affordable, prefetch
from mpi.data.tiles import Tiling, Window
from mpi.devices import share
from mpi.errors import InputError
from mpi.loss import Target
from mpi.settings import Protocol

Tile = tuple[Photo, Window]


class Batch(NamedTuple):
    targets: list[Target]  # of every tile, because the loss is per box of the whole batch
    pixels: dict[int, np.ndarray]  # by place in the batch, for the tiles that were read here
    size: tuple[int, int]  # of each tile: height, width
    seed: int


def clip_boxes(photo: Photo, windows: list[Window]) -> tuple[np.ndarray, np.ndarray]:
    """Each box clipped to each window, (windows, N, 4), and whether enough of it is in view."""
    places = np.array([window[:4] for window in windows])[:, None]  # (windows, 1, 4)
    start, end = places[..., :2], places[..., :2] + places[..., 2:]
    boxes = photo.boxes.clip(0, photo.size * 2)
    cut = boxes.clip(np.tile(start, 2), np.tile(end, 2))
    sides, whole = cut[..., 2:] - cut[..., :2], boxes[:, 2:] - boxes[:, :2]
    return cut, (sides.prod(-1) > 0.4 * whole.prod(-1)) & (sides >= 1).all(-1) & ~photo.ignored


def choose_tiles(data: Dataset, tiling: Tiling, seed: int) -> list[Tile]:
    """Every tile with an object, and a few without, so that background is taught."""
    tiles, empty, protocol = [], [], tiling.protocol
    for photo in data.photos:
        extent = photo.size
        if protocol.annotated_only:  # the grid ends just past the last annotation
            last = (photo.boxes[:, 2:].max(0, initial=0) + 5).clip(tiling.tile).astype(int)
            extent = tuple(np.minimum(last, photo.size).tolist())
        all_windows = tiling.windows(*extent)
        for start in range(0, len(all_windows), 64):  # a few at a time, to bound the memory
            windows = all_windows[start : start + 64]
            cut, seen = clip_boxes(photo, windows)
            sides = cut[..., 2:] - cut[..., :2]
            if protocol.annotated_only:  # and keeps each tile that an object touches at all
                seen = (sides > 0).all(-1) & (photo.labels >= 0)
            wanted = (seen & (sides.max(-1) >= [[window.least] for window in windows])).any(1)
            tiles += [(photo, windows[i]) for i in np.flatnonzero(wanted)]
            empty += [(photo, windows[i]) for i in np.flatnonzero(~seen.any(1))]
    if not tiles:
        raise InputError(f"{data.name} has no box to train on")
    order = np.random.default_rng(seed).permutation(len(empty))
    return tiles + [empty[i] for i in order[: math.ceil(len(tiles) / 8)] if not tiling.paper]


def target_of(photo: Photo, window: Window, flipped: bool, protocol: Protocol) -> Target:
    [cut], [taught] = clip_boxes(photo, [window])
    if protocol.pyramid:
        # A large piece is no background, however much of its object lies outside. A speck is left
        # to a finer pass.
        sides = cut[:, 2:] - cut[:, :2]
        taught |= (sides.prod(1) > window.width * window.height / 25) & ~photo.ignored
        taught &= sides.max(1) >= window.least
    corners = (cut[taught] - window[:2] * 2) / (window[2:4] * 2)
    boxes = box_convert(torch.from_numpy(corners), "xyxy", "cxcywh").float()
    if flipped:
        boxes[:, 0] = 1 - boxes[:, 0]
    return Target(torch.from_numpy(photo.labels[taught]), boxes)


def moved(tile: Tile, direction: np.ndarray) -> Tile:
    """By up to half the overlap along each axis, but not out of the photo."""
    photo, window = tile
    room = np.subtract(photo.size, window[2:4]).clip(0)
    x, y = (window[:2] + 4 * window.margin * direction).round().clip(0, room).astype(int).tolist()
    return photo, window._replace(x=x, y=y)


class Batches:
    def __init__(self, data: Dataset, tiling: Tiling, batch_size: int, seed: int = 0) -> None:
        self.tiles = choose_tiles(data, tiling, seed)
        self.data, self.tiling, self.batch_size, self.seed = data, tiling, batch_size, seed
        self.per_epoch = math.ceil(len(self.tiles) / batch_size)
        self.reader = Reader(painting=tiling.protocol)

    def plan(self, steps: range) -> Iterator[list[tuple[Photo, Window, bool]]]:
        """Each step's tiles: shuffled every epoch, moved, and half of them mirrored."""
        for step in steps:
            epoch, index = divmod(step, self.per_epoch)
            if index == 0 or step == steps.start:
                rng = np.random.default_rng([self.seed, epoch])
                order, flips = rng.permutation(len(self.tiles)), rng.random(len(self.tiles)) < 0.5
                moves = rng.uniform(-1, 1, (len(self.tiles), 2)) * self.tiling.protocol.moving_tiles
            chosen = order[index * self.batch_size :][: self.batch_size]
            yield [(*moved(self.tiles[i], moves[i]), flips[i]) for i in chosen]

    def load(self, steps: range, workers: int = 1) -> Iterator[Batch]:
        """A damaged image keeps its place in the plan, so mending it changes no other tile."""

        def load_one(job: tuple[int, list[tuple[Photo, Window, bool]]]) -> Batch:
            (step, tiles), pixels = job, {}
            for i, (photo, window, flipped) in share(list(enumerate(tiles))):
                if image := self.reader.read(photo):
                    pixels[i] = self.tiling.crop(image, window)[:, :: -1 if flipped else 1]
            seed = int(np.random.default_rng([self.seed, step, 1]).integers(2**32))
            targets = [target_of(*tile, self.tiling.protocol) for tile in tiles]
            return Batch(targets, pixels, self.tiling.shown[::-1], seed)

        workers = affordable(workers, self.data.photos)
        return prefetch(load_one, zip(steps, self.plan(steps), strict=True), workers)
