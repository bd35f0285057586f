"""Detection on photos of any size: cut the tiles, and run the model on them."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby, islice
from typing import Any

import torch
from PIL.Image import Image

from mpi.data.dataset import Photo, listed
from mpi.data.geometry import tiling_for
from mpi.data.images import Reader, normalise, prefetch, read_image
from mpi.data.tiles import Tiling
from mpi.detector import Detector
from mpi.devices import autocast, micro_batch
from mpi.errors import InputError, NotFinite
from mpi.gdino.detections import class_scores
from mpi.results.merging import Seen
from mpi.settings import THRESHOLD, Settings


def detect(
    model: Detector, image: Any, classes: Any = None, threshold: Any = None, enlarge: Any = None
) -> Any:
    """The Detections in a path, PIL image or array, best first. A list of images gives a list, with
    None for one that cannot be read. It is faster than one call for each, as BERT runs once."""
    if many := isinstance(image, list):
        reader = Reader(excused=(InputError, OSError))
        images = prefetch(reader.read, (Photo(*x) for x in enumerate(image)), workers=1)
    s = Settings(threshold=threshold, enlarge=enlarge)
    every = predict(model, images if many else [read_image(image)], classes, s)
    found = {seen.number: seen.objects(thresholds_for(model, classes, s)) for seen in every}
    return [found.get(number) for number in range(len(image))] if many else found[0]


def thresholds_for(model: Detector, classes: Any, s: Settings) -> list[float]:
    """For each class that is asked for: the one given, or the one that tuning chose."""
    t = model.tuning
    names = listed(classes or (t and t.classes))
    own = [t.thresholds.get(t.classes[t.label(x)], THRESHOLD) if t else THRESHOLD for x in names]
    return own if s.threshold is None else [s.threshold] * len(names)


@torch.no_grad()
def predict(
    model: Detector, images: Iterable[Image | None], classes: Any, s: Settings, p: Any = None
) -> Iterator[Seen]:
    """For each image that is not None. A forward pass takes a run of tiles that have one shape."""
    tiling, prompt = tiling_for(model, s), model.prompt(classes)
    with autocast(model.device, s.precision):
        p = model.insertions(tiling.shown[::-1], prompt) if p is None else p
    for shape, run in groupby(cut_up(images, tiling), key=lambda tile: tile[1].shape):
        count = s.micro_batch or micro_batch(model, shape, len(prompt.ids), s.precision)
        while tiles := list(islice(run, count)):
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
