"""Detection on images of any size: run the tiles, then merge their boxes."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice

import torch
from PIL.Image import Image
from torch import Tensor

from mpi import devices
from mpi.boxes import Detections, merge, pick, place
from mpi.cache import shared_inputs
from mpi.data.images import ImageLike, normalise, prefetch, read_image
from mpi.data.tiles import Tiling
from mpi.errors import InputError
from mpi.gdino.model import GroundingDINO


def detect(
    model: GroundingDINO,
    image: ImageLike,
    classes: Sequence[str] | None = None,
    threshold: float = 0.3,
) -> Detections:
    """The objects that score at least `threshold` in a path, PIL image or array, best first."""
    with devices.autocast(model.device, None):
        [found] = detect_all(model, [read_image(image)], classes, tiling_for(model), threshold)
    return found


def tiling_for(
    model: GroundingDINO,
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


@torch.no_grad()
def detect_all(
    model: GroundingDINO,
    images: Iterable[Image],
    classes: Sequence[str] | None,
    tiling: Tiling,
    threshold: float,
    at_least: int = 0,
    micro_batch: int | None = None,
) -> Iterator[Detections]:
    """One result per image. Each tile also gives its `at_least` best, however low they score."""
    prompt, p = shared_inputs(model, classes, tiling.size)
    micro_batch = micro_batch or devices.micro_batch(model, tiling.size)

    def run_tiles() -> Iterator[tuple[int, int, Detections]]:
        jobs = (
            (i, image, w) for i, image in enumerate(images) for w in tiling.windows(*image.size)
        )
        tiles = prefetch(lambda job: (*job, tiling.crop(*job[1:])), jobs, workers=4)
        while batch := list(islice(tiles, micro_batch)):
            out = model(normalise([pixels for *_, pixels in batch], model.device), prompt, p)
            scores = class_scores(out.logits[-1], prompt.class_tokens).cpu()
            if scores.isnan().any():
                raise InputError("the model's scores are not finite: its weights are damaged")
            boxes = out.boxes[-1].cpu()
            for b, (i, image, window, _) in enumerate(batch):
                found = pick(boxes[b], scores[b], threshold, at_least)
                yield i, window.side, place(found, window, image.size, tiling)

    for _, tiles in groupby(run_tiles(), key=lambda tile: tile[0]):
        passes = groupby(tiles, key=lambda tile: tile[1])
        yield merge([found for *_, found in one_pass] for _, one_pass in passes)


def class_scores(logits: Tensor, class_tokens: Tensor) -> Tensor:
    """(B, Q, T) to (B, Q, C): the mean probability of each class's tokens."""
    with torch.autocast(logits.device.type, enabled=False):
        return logits.sigmoid() @ class_tokens.T / class_tokens.sum(1)
