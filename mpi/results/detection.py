"""Detection on images of any size: run the tiles, then merge their boxes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from mpi.data.images import ImageLike, normalise, prefetch, read_image
from mpi.data.tiles import Tiling, Window
from mpi.errors import InputError
from mpi.methods.tunable import Tunable
from mpi.results.boxes import Detections, merge, pick, place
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
    return list(detect_all(model, images, classes, tiling_for(model), threshold))


def tiling_for(
    model: Tunable,
    tile: int | None = None,
    overlap: int | None = None,
    enlarge: float | None = None,
    paper: bool = False,
) -> Tiling:
    """The flags given, and the model's own geometry for the rest."""
    own = model.tuning.tiling if model.tuning else Tiling.around(tile or model.config.tile)
    tiling = Tiling(
        tile or own.tile, own.overlap if overlap is None else overlap, enlarge or own.enlarge, paper
    )
    if model.tuning and (tiling.tile, tiling.enlarge) != (own.tile, own.enlarge):
        raise InputError(f"the tuned file holds only for --tile {own.tile} --enlarge {own.enlarge}")
    return tiling


class Cut(NamedTuple):
    pixels: np.ndarray
    window: Window
    image_size: tuple[int, int]
    last: bool  # of its image's tiles


def cut_up(images: Iterable[Image], tiling: Tiling) -> Iterator[Cut]:
    for image in images:
        windows = tiling.windows(*image.size)
        crops = prefetch(partial(tiling.crop, image), windows, workers=4)
        for window, pixels in zip(windows, crops, strict=True):
            yield Cut(pixels, window, image.size, window is windows[-1])


@torch.no_grad()
def detect_all(
    model: Tunable,
    images: Iterable[Image],
    classes: Sequence[str] | None,
    tiling: Tiling,
    threshold: float,
    at_least: int = 0,
    micro_batch: int | None = None,
    precision: str | None = None,
) -> Iterator[Detections]:
    """One result per image. Each tile also gives its `at_least` best, however low they score."""
    size = tiling.size, tiling.size
    with autocast(model.device, precision):
        prompt = model.prompt(classes)
        p = model.insertions(size, prompt)

    cuts, passes = cut_up(images, tiling), defaultdict(list)
    while batch := list(islice(cuts, micro_batch or model.micro_batch(size))):
        with autocast(model.device, precision):
            out = model(normalise([cut.pixels for cut in batch], model.device), prompt, p)
        scores, boxes = class_scores(out.logits[-1], prompt.class_tokens).cpu(), out.boxes[-1].cpu()
        if scores.isnan().any():
            raise InputError("the model's scores are not finite: its weights are damaged")
        for b, cut in enumerate(batch):
            found = pick(boxes[b], scores[b], threshold, at_least)
            passes[cut.window.side].append(place(found, cut.window, cut.image_size, tiling))
            if cut.last:
                yield merge(passes.values())
                passes.clear()


def class_scores(logits: Tensor, class_tokens: Tensor) -> Tensor:
    """(B, Q, T) to (B, Q, C): the mean probability of each class's tokens."""
    with torch.autocast(logits.device.type, enabled=False):
        return logits.sigmoid() @ class_tokens.T / class_tokens.sum(1)
