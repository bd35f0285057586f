"""Detection on photos of any size: cut the tiles, and run the model on them."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby, islice
from typing import Any

import torch
from PIL.Image import Image

from mpi.data.geometry import tiling_for
from mpi.data.images import normalise, prefetch, read_image
from mpi.data.tiles import Tiling
from mpi.detector import Detector
from mpi.devices import autocast, micro_batch
from mpi.errors import NotFinite
from mpi.gdino.detections import class_scores
from mpi.results.merging import Seen
from mpi.settings import Settings


def detect(model: Detector, image: Any, classes: Any = None, threshold: float = 0.3) -> Any:
    """The Detections that score at least `threshold` in a path, PIL image or array, best first.

    A list of images gives a list. It is faster than one call for each, as it shares BERT's work.
    """
    if not isinstance(image, list):
        return detect(model, [image], classes, threshold)[0]
    images = prefetch(read_image, image, workers=1)
    return [seen.objects(threshold) for seen in predict(model, images, classes, Settings())]


@torch.no_grad()
def predict(
    model: Detector, images: Iterable[Image | None], classes: Any, s: Settings, p: Any = None
) -> Iterator[Seen]:
    """For each image that is not None. A forward pass takes a run of tiles that have one shape."""
    tiling = tiling_for(model, s)
    with autocast(model.device, s.precision):
        prompt = model.prompt(classes)
        p = model.insertions(tiling.shown[::-1], prompt) if p is None else p
    for shape, run in groupby(cut_up(images, tiling), key=lambda tile: tile[1].shape):
        while tiles := list(islice(run, s.micro_batch or micro_batch(model, shape))):
            with autocast(model.device, s.precision):
                out = model(normalise([pixels for _, pixels in tiles], model.device), prompt, p)
            scores = class_scores(out.logits[-1], prompt.class_tokens).cpu()
            if scores.isnan().any():
                raise NotFinite("the model's scores are not finite: its weights are damaged")
            for (seen, _), *found in zip(tiles, out.boxes[-1].cpu().clone(), scores, strict=True):
                seen.found.append(found)
                if len(seen.found) == len(seen.windows):
                    yield seen


def cut_up(images: Iterable[Image | None], tiling: Tiling) -> Iterator[tuple[Seen, Any]]:
    """Each tile's pixels, with the record of its photo that is still to be filled."""
    for number, image in enumerate(images):
        if image:
            seen = Seen(number, image.size, tiling, tiling.windows(*image.size), [])
            for pixels in prefetch(partial(tiling.crop, image), seen.windows, workers=2):
                yield seen, pixels
