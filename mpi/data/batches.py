"""Training batches, cut from the photos as they are needed. Each follows from the seed and step."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, count, groupby, islice, tee
from typing import NamedTuple

import numpy as np
import torch
from torchvision.ops import box_convert

from mpi.data.dataset import Dataset, Photo
from mpi.data.images import Reader, prefetch
from mpi.data.tiles import Tiling, Window
from mpi.devices import share
from mpi.errors import refuse
from mpi.loss.matching import Target
from mpi.settings import Protocol

Tile = tuple[Photo, Window]
MOST_BOXES = 2000  # in a tile: each makes two denoising queries, and they all attend to each other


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
    tiles, empty, bare, protocol = [], list[Tile](), list[Tile](), tiling.protocol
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
            counts = (seen & (sides.max(-1) >= [[window.least] for window in windows])).sum(1)
            crowded = f"{photo.path} has over {MOST_BOXES} boxes in one tile: raise --enlarge"
            refuse(counts.max() > MOST_BOXES, crowded)
            tiles += [(photo, windows[i]) for i in np.flatnonzero(counts)]
            pool = empty if len(photo.boxes) else bare
            pool += [(photo, windows[i]) for i in np.flatnonzero(~seen.any(1))]
    refuse(not tiles, f"{data.name} has no box to train on")
    # Photos with no object are there to teach away false alarms, so their tiles get more room.
    pools = [(empty, (len(tiles) + 7) // 8), (bare, len(tiles))] * (not tiling.paper)
    rng = np.random.default_rng(seed)
    return tiles + [pool[i] for pool, most in pools for i in rng.permutation(len(pool))[:most]]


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
    boxes[:, 0] = 1 - boxes[:, 0] if flipped else boxes[:, 0]
    return Target(torch.from_numpy(photo.labels[taught]), boxes)


def moved(photo: Photo, window: Window, direction: np.ndarray) -> Tile:
    """By up to half the overlap along each axis, but not out of the photo."""
    room = np.subtract(photo.size, window[2:4]).clip(0)
    x, y = (window[:2] + 4 * window.margin * direction).round().clip(0, room).astype(int).tolist()
    return photo, window._replace(x=x, y=y)


class Batches:
    def __init__(self, data: Dataset, tiling: Tiling, batch_size: int, seed: int = 0) -> None:
        self.tiles = choose_tiles(data, tiling, seed)
        self.data, self.tiling, self.batch_size, self.seed = data, tiling, batch_size, seed
        self.per_epoch = len(range(0, len(self.tiles), batch_size))
        self.reader = Reader(painting=tiling.protocol)

    def plan(self, steps: range) -> Iterator[list[tuple[Photo, Window, bool]]]:
        """Each step's tiles: shuffled every epoch, moved, and half of them mirrored."""
        for step in steps:
            epoch, index = divmod(step, self.per_epoch)
            if index == 0 or step == steps.start:
                rng = np.random.default_rng([self.seed, epoch])
                order = self.bundled(rng.permutation(len(self.tiles)))
                flips = (rng.random(len(self.tiles)) < 0.5).tolist()
                moves = rng.uniform(-1, 1, (len(self.tiles), 2)) * self.tiling.protocol.moving_tiles
            chosen = order[index * self.batch_size :][: self.batch_size]
            yield [(*moved(*self.tiles[i], moves[i]), flips[i]) for i in chosen]

    def bundled(self, order: np.ndarray) -> np.ndarray:
        """A large photo's tiles come a few in a row, and share one decoding."""
        bundles, counters = defaultdict(list), defaultdict[int, count](count)
        for i in order:
            photo = self.tiles[i][0]
            bundles[id(photo), next(counters[id(photo)]) // photo.weight()].append(i)
        return np.concatenate(list(bundles.values()))

    def cut(self, tiles: list[tuple[Photo, Window, bool]]) -> list:
        """Of one photo. A damaged one keeps its place, so mending it changes no other tile."""
        image, crop = self.reader.read(tiles[0][0]), self.tiling.crop
        return [image and crop(image, x)[:, :: -1 if flipped else 1] for _, x, flipped in tiles]

    def load(self, steps: range, workers: int = 1) -> Iterator[Batch]:
        plan, ahead = tee(self.plan(steps))
        runs = groupby(chain.from_iterable(map(share, ahead)), key=lambda tile: id(tile[0]))
        jobs = ([x, *islice(run, x[0].weight() - 1)] for _, run in runs for x in run)
        cuts = chain.from_iterable(prefetch(self.cut, jobs, workers, lambda x: x[0][0].weight()))
        for step, tiles in zip(steps, plan, strict=True):
            pixels = {i: x for i in share(range(len(tiles))) if (x := next(cuts)) is not None}
            seed = int(np.random.default_rng([self.seed, step, 1]).integers(2**32))
            targets = [target_of(*tile, self.tiling.protocol) for tile in tiles]
            yield Batch(targets, pixels, self.tiling.shown[::-1], seed)
