"""Detection on images of any size: run the tiles, then merge their boxes."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from mpi.data.images import ImageLike, normalise, prefetch, read_image
from mpi.data.tiles import Size, Tiling, Window
from mpi.errors import NotFinite
from mpi.methods.tiling import tiling_for
from mpi.methods.tunable import Tunable
from mpi.results.boxes import Detections, merge, one_each, pick, place, without_pieces
from mpi.system.devices import autocast


def detect(
    model: Tunable,
    image: ImageLike | list[ImageLike],
    classes: Sequence[str] | None = None,
    threshold: float = 0.3,
) -> Any:
    """The Detections that score at least `threshold` in a path, PIL image or array, best first.

    A list of images gives a list. It is faster than one call for each, as it shares BERT's work.
    """
    if not isinstance(image, list):
        return detect(model, [image], classes, threshold)[0]
    images = prefetch(read_image, image, workers=1)
    return list(find_objects(model, images, classes, tiling_for(model), threshold))


def find_objects(
    model: Tunable,
    images: Iterable[Image],
    classes: Sequence[str] | None,
    tiling: Tiling,
    threshold: float,
    **effort: Any,
) -> Iterator[Detections]:
    """Each object once. A tuned model picks among all its classes, and reports those asked."""
    if not model.tuning or classes is None:
        yield from map(one_each, find_pairs(model, images, classes, tiling, threshold, **effort))
        return
    asked = torch.tensor(model.tuning.labels(classes))
    for found in find_objects(model, images, None, tiling, threshold, **effort):
        which, labels = torch.where(found.labels[:, None] == asked)
        yield found.take(which)._replace(labels=labels)


@torch.no_grad()
def find_pairs(
    model: Tunable,
    images: Iterable[Image],
    classes: Sequence[str] | None,
    tiling: Tiling,
    threshold: float | None = None,
    micro_batch: int | None = None,
    precision: str | None = None,
) -> Iterator[Detections]:
    """Each image's (box, class) pairs. With no threshold, down to the low scores that AP needs."""
    with autocast(model.device, precision):
        prompt = model.prompt(classes)
        p = model.insertions(tiling.shown[::-1], prompt)

    tiles: list[Detections] = []
    for batch in in_batches(cut_up(images, tiling), model, micro_batch):
        with autocast(model.device, precision):
            out = model(normalise([cut.pixels for cut in batch], model.device), prompt, p)
        scores, boxes = class_scores(out.logits[-1], prompt.class_tokens).cpu(), out.boxes[-1].cpu()
        if scores.isnan().any():
            raise NotFinite("the model's scores are not finite: its weights are damaged")
        for b, cut in enumerate(batch):
            # A photo that is seen whole is scored as in mmdetection: 300 pairs, and no merging.
            whole = tiling.free and cut.last and not tiles
            for_ap = (torch.inf, 300) if whole else (tiling.protocol.keep_from, 100)
            found = pick(boxes[b], scores[b], *for_ap if threshold is None else (threshold, 0))
            tiles.append(place(found, cut.window, cut.image_size, tiling.protocol))
            if cut.last:
                if threshold is not None and tiling.protocol.own_sizes:
                    tiles = without_pieces(tiles, tiling.windows(*cut.image_size))
                yield tiles[0] if whole else merge(tiles)
                tiles = []


class Cut(NamedTuple):
    pixels: np.ndarray
    window: Window
    image_size: Size
    last: bool  # of its image's tiles


def cut_up(images: Iterable[Image], tiling: Tiling) -> Iterator[Cut]:
    for image in images:
        image.load()  # or two threads would decode it at once
        windows = tiling.windows(*image.size)
        crops = prefetch(partial(tiling.crop, image), windows, workers=2)
        for window, pixels in zip(windows, crops, strict=True):
            yield Cut(pixels, window, image.size, window is windows[-1])


def in_batches(cuts: Iterable[Cut], model: Tunable, most: int | None) -> Iterator[list[Cut]]:
    """Runs of tiles that have one shape."""
    for shown, run in groupby(cuts, key=lambda cut: cut.window.shown):
        while batch := list(islice(run, most or model.micro_batch(shown))):
            yield batch


def class_scores(logits: Tensor, class_tokens: Tensor) -> Tensor:
    """(B, Q, T) to (B, Q, C): the mean probability of each class's tokens."""
    with torch.autocast(logits.device.type, enabled=False):
        return logits.sigmoid() @ class_tokens.T / class_tokens.sum(1)
