"""Detection on images of any size: run the tiles, then merge their boxes."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor
from torchvision.ops import batched_nms, box_convert, clip_boxes_to_image

from mpi import devices
from mpi.data.images import ImageLike, normalise, prefetch, read_image
from mpi.data.tiles import Tiling, Window
from mpi.errors import InputError
from mpi.gdino.model import GroundingDINO


class Detections(NamedTuple):
    boxes: Tensor  # (N, 4): x0, y0, x1, y1 in the image's pixels
    scores: Tensor  # (N,)
    labels: Tensor  # (N,): indices into the classes asked for

    def take(self, which: Tensor) -> "Detections":
        return Detections(*(x[which] for x in self))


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


def prompt_classes(model: GroundingDINO, classes: Sequence[str] | None) -> Sequence[str]:
    """A tuned model always reads the prompt it was tuned on, whichever classes are asked for."""
    if not model.tuning or isinstance(classes, str):
        return classes or []
    for name in classes or []:
        if name not in model.tuning.classes:
            raise InputError(
                f"class {name!r} is not among the tuned ones ({', '.join(model.tuning.classes)}): "
                "leave out the tuned file to find it zero-shot, or tune on data that has it"
            )
    return model.tuning.classes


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
    known = prompt_classes(model, classes)
    prompt = model.prompt(known)
    p = model.insertions((tiling.size, tiling.size), prompt)
    asked = classes or known
    label_of = torch.tensor([asked.index(name) if name in asked else -1 for name in known])
    micro_batch = micro_batch or devices.micro_batch(model, tiling.size)

    def run_tiles() -> Iterator[tuple[int, Detections]]:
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
                yield i, place(found, window, image.size, tiling)

    for _, tiles in groupby(run_tiles(), key=lambda tile: tile[0]):
        boxes, scores, labels = merge([found for _, found in tiles])
        yield Detections(boxes, scores, label_of[labels]).take(label_of[labels] >= 0)


def class_scores(logits: Tensor, class_tokens: Tensor) -> Tensor:
    """(B, Q, T) to (B, Q, C): the mean probability of each class's tokens."""
    with torch.autocast(logits.device.type, enabled=False):
        return logits.sigmoid() @ class_tokens.T / class_tokens.sum(1)


def pick(boxes: Tensor, scores: Tensor, threshold: float, at_least: int) -> Detections:
    """One tile's best (query, class) pairs, from boxes (Q, 4) and scores (Q, C)."""
    wanted = max(int((scores >= threshold).sum()), min(at_least, scores.numel()))
    best, pair = scores.flatten().topk(wanted)
    query, label = pair // scores.shape[1], pair % scores.shape[1]
    return Detections(box_convert(boxes[query], "cxcywh", "xyxy").clamp(0, 1), best, label)


def place(found: Detections, window: Window, size: tuple[int, int], tiling: Tiling) -> Detections:
    """Move a tile's boxes onto the image, and leave those that another tile sees better."""
    boxes = found.boxes * window.side + torch.tensor([window.x, window.y] * 2)
    if tiling.paper:
        return found._replace(boxes=boxes)
    boxes = clip_boxes_to_image(boxes, (size[1], size[0]))
    return found._replace(boxes=boxes).take(window.answers_for(boxes, size))


def merge(tiles: list[Detections]) -> Detections:
    """An object in an overlap is seen more than once: keep its best box."""
    found = Detections(*map(torch.cat, zip(*tiles, strict=True)))
    return found.take(batched_nms(*found, iou_threshold=0.5))
