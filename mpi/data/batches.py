"""Training batches, cut from the photos as they are needed. Each follows from the seed and step."""

import hashlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torchvision.ops import box_convert

from mpi.data.coco import Dataset, Photo
from mpi.data.images import prefetch, read_image
from mpi.data.tiles import Tiling, Window
from mpi.errors import InputError
from mpi.loss import Target
from mpi.system.devices import RANK, WORLD


class Tile(NamedTuple):
    photo: Photo
    window: Window
    flipped: bool = False


class Batch(NamedTuple):
    targets: list[Target]  # of every tile, because the loss is per box of the whole batch
    pixels: list[np.ndarray]  # of this process's tiles, which start at `first`
    size: tuple[int, int]  # of each tile: height, width
    first: int
    seed: int


def clip_boxes(photo: Photo, windows: list[Window]) -> tuple[np.ndarray, np.ndarray]:
    """Each box clipped to each window, (windows, N, 4), and whether to teach that piece."""
    x, y, side = np.array(windows)[:, :3, None].transpose(1, 0, 2)
    boxes = photo.boxes.clip(0, photo.size * 2)
    cut = boxes.clip(np.stack([x, y] * 2, -1), np.stack([x + side, y + side] * 2, -1))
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
        windows = tiling.windows(*extent)
        cut, taught = clip_boxes(photo, windows)
        sides = cut[..., 2:] - cut[..., :2]
        if protocol.annotated_only:  # and keeps each tile that an object touches, however little
            taught = (sides > 0).all(-1) & (photo.labels >= 0)
        wanted = (taught & (sides.max(-1) >= np.array(windows)[:, 4:])).any(1)
        tiles += [Tile(photo, windows[i]) for i in np.flatnonzero(wanted)]
        empty += [Tile(photo, windows[i]) for i in np.flatnonzero(~taught.any(1))]
    if not tiles:
        raise InputError(f"{data.name} has no box to train on")
    order = np.random.default_rng(seed).permutation(len(empty))
    return tiles + [empty[i] for i in order[: math.ceil(protocol.empty_tiles * len(tiles))]]


def target_of(tile: Tile) -> Target:
    [cut], [taught] = clip_boxes(tile.photo, [tile.window])
    corners = (cut[taught] - tile.window[:2] * 2) / tile.window.side
    boxes = box_convert(torch.from_numpy(corners), "xyxy", "cxcywh").float()
    if tile.flipped:
        boxes[:, 0] = 1 - boxes[:, 0]
    return Target(torch.from_numpy(tile.photo.labels[taught]), boxes)


class Batches:
    def __init__(self, data: Dataset, tiling: Tiling, batch_size: int, seed: int = 0) -> None:
        self.tiles = choose_tiles(data, tiling, seed)
        self.data, self.tiling, self.batch_size, self.seed = data, tiling, batch_size, seed
        self.per_epoch = math.ceil(len(self.tiles) / batch_size)

    def plan(self, steps: range) -> Iterator[list[Tile]]:
        """Each step's tiles: shuffled every epoch, and half of them mirrored."""
        for step in steps:
            epoch, index = divmod(step, self.per_epoch)
            if index == 0 or step == steps.start:
                rng = np.random.default_rng([self.seed, epoch])
                order, flips = rng.permutation(len(self.tiles)), rng.random(len(self.tiles)) < 0.5
            chosen = order[index * self.batch_size :][: self.batch_size]
            yield [self.tiles[i]._replace(flipped=flips[i]) for i in chosen]

    def pixels_of(self, tile: Tile) -> np.ndarray:
        image = self.tiling.hide_ignored(read_image(tile.photo.path), tile.photo)
        pixels = self.tiling.crop(image, tile.window)
        return pixels[:, ::-1] if tile.flipped else pixels

    def load(self, steps: range, workers: int = 1) -> Iterator[Batch]:
        def load_one(job: tuple[int, list[Tile]]) -> Batch:
            step, tiles = job
            first, last = (len(tiles) * rank // WORLD for rank in (RANK, RANK + 1))
            pixels = [self.pixels_of(tile) for tile in tiles[first:last]]
            seed = int(np.random.default_rng([self.seed, step, 1]).integers(2**32))
            size = self.tiling.size, self.tiling.size
            return Batch([target_of(t) for t in tiles], pixels, size, first, seed)

        return prefetch(load_one, zip(steps, self.plan(steps), strict=True), workers)


def digest(data: Dataset) -> str:
    """Changes with the labels, or with an image file's name or length."""
    sha = hashlib.sha256()
    for p in data.photos:
        sha.update(repr((p.path.name, p.path.stat().st_size)).encode())
        sha.update(np.column_stack([p.boxes, p.labels, p.ignored]).tobytes())
    return f"{len(data.photos)} images with digest {sha.hexdigest()[:12]}"
