"""Detection on photos of any size: run the model on the tiles, and merge what it finds."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby, islice
from typing import Any, NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor
from torchvision.ops import batched_nms, box_area, clip_boxes_to_image, nms

from mpi.data.dataset import Photo, listed
from mpi.data.images import Reader, normalise, prefetch, read_image
from mpi.data.tiles import Size, Tiling, Window, tiling_for
from mpi.detector import Detector
from mpi.devices import autocast, micro_batch
from mpi.errors import InputError, NotFinite
from mpi.gdino.heads import Detections, class_scores, pick
from mpi.settings import THRESHOLD, Settings

FLOOR = 0.05  # the lowest threshold that tuning may choose
STRIP = 2048  # boxes


class Seen(NamedTuple):
    """What the model made of one photo."""

    number: int  # its place among the photos
    size: Size
    tiling: Tiling
    windows: list[Window]
    found: list[list[Tensor]]  # in each window: boxes (Q, 4) and scores (Q, C)

    def place(self, threshold: float, at_least: int = 0) -> tuple[Detections, Tensor]:
        """Each tile's best boxes on the photo, less those that another tile answers for. With each
        box comes its window's `least`, which is larger in a coarser pass."""
        tiles = [pick(boxes, scores, threshold, at_least) for boxes, scores in self.found]
        boxes, scores, labels = map(torch.cat, zip(*tiles, strict=True))
        windows = torch.tensor([[*w[:4], w.margin, w.least] for w in self.windows])
        windows = windows.repeat_interleave(torch.tensor([len(x.scores) for x in tiles]), dim=0)
        start, sides, margin, least = windows.split([2, 2, 1, 1], dim=1)  # for each box
        boxes = boxes * sides.repeat(1, 2) + start.repeat(1, 2)
        if not self.tiling.protocol.pyramid:
            return Detections(boxes, scores, labels), least[:, 0]

        # A window answers for the boxes that it sees whole, and at a fitting scale.
        boxes, end = clip_boxes_to_image(boxes, self.size[::-1]), start + sides
        cut_before = (boxes[:, :2] < start + margin) & (start > 0)
        cut_after = (boxes[:, 2:] > end - margin) & (end < torch.tensor(self.size))
        sides = boxes[:, 2:] - boxes[:, :2]
        answers = (~cut_before & ~cut_after & (sides > 0)).all(1) & (sides >= least).any(1)
        return Detections(boxes, scores, labels).take(answers), least[answers, 0]

    def pairs(self) -> Detections:
        """The (box, class) pairs that AP ranks. One that two tiles saw keeps its best box."""
        if self.tiling.free and len(self.windows) == 1:  # as in mmdetection: 300, and no merging
            return self.place(torch.inf, 300)[0]
        found, _ = self.place(self.tiling.protocol.keep_from, 100)
        return in_strips(lambda i: batched_nms(*found.take(i), 0.5), found)

    def objects(self, thresholds: list[float]) -> Detections:
        """Each object once, best first, if it reaches its class's threshold. That is asked last,
        so that the objects at any thresholds are a part of those at the floor."""
        best = [[boxes, x.where(x == x.amax(1, keepdim=True), -1)] for boxes, x in self.found]
        found, least = self._replace(found=best).place(min(FLOOR, *thresholds))

        def merge(i: Tensor) -> Tensor:
            kept = torch.arange(len(i))
            if not self.tiling.free or len(self.windows) > 1:
                kept = kept[~pieces(found.boxes[i], found.scores[i], least[i])]
                kept = kept[batched_nms(*found.take(i[kept]), 0.5)]
            return kept[nms(*found.take(i[kept])[:2], 0.7)]  # of any classes, if they coincide

        return above(in_strips(merge, found), thresholds)


def above(found: Detections, thresholds: list[float]) -> Detections:
    return found.take(found.scores >= torch.tensor(thresholds)[found.labels])


def in_strips(merge: Callable[[Tensor], Tensor], found: Detections) -> Detections:
    """Those that stay, best first. `merge` says which of some do, by comparing all their pairs.
    Only a box over its centre can displace another, so a large photo goes strip by strip."""
    left, right = found.boxes[:, 0], found.boxes[:, 2]
    centres, stays = (left + right) / 2, torch.zeros(len(left), dtype=torch.bool)
    for own in centres.argsort().split(STRIP) if len(left) else []:
        near = ((left <= centres[own[-1]]) & (right >= centres[own[0]])).nonzero()[:, 0]
        stays[own] = torch.isin(own, near[merge(near)])
    order = found.scores.argsort(descending=True, stable=True)
    return found.take(order[stays[order]])


def pieces(boxes: Tensor, scores: Tensor, least: Tensor) -> Tensor:
    """A fine tile can take a part of a large object for an object. So inside a coarser pass's box,
    that pass alone answers for the sizes that it can see, unless the finer one is surer."""
    longest, coarse = (boxes[:, 2:] - boxes[:, :2]).amax(1), least > 0
    around, sees = boxes[coarse, None], least[coarse, None]  # (M, 1, 4), (M, 1)
    part = boxes.clamp(around[..., [0, 1, 0, 1]], around[..., [2, 3, 2, 3]])  # (M, N, 4)
    inside = box_area(part) > 0.9 * box_area(boxes)
    return (inside & (least < sees) & (longest >= sees) & (scores < scores[coarse, None])).any(0)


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
    names = listed(classes or (model.tuning and model.tuning.classes))
    if s.threshold is None and (t := model.tuning) and t.thresholds:
        return [t.thresholds[t.label(name)] for name in names]
    return [THRESHOLD if s.threshold is None else s.threshold] * len(names)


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
