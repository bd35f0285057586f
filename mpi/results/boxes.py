"""From each tile's predictions to one list of objects for the image."""

from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_area, box_convert, clip_boxes_to_image, nms

from mpi.data.protocol import Protocol
from mpi.data.tiles import Size, Window


class Detections(NamedTuple):
    boxes: Tensor  # (N, 4): x0, y0, x1, y1 in the image's pixels
    scores: Tensor  # (N,)
    labels: Tensor  # (N,): indices into the classes asked for

    def take(self, which: Tensor) -> "Detections":
        return Detections(*(x[which] for x in self))


def pick(boxes: Tensor, scores: Tensor, threshold: float, at_least: int) -> Detections:
    """One tile's best (query, class) pairs, from boxes (Q, 4) and scores (Q, C)."""
    wanted = max(int((scores >= threshold).sum()), min(at_least, scores.numel()))
    best, pair = scores.flatten().topk(wanted)
    query, label = pair // scores.shape[1], pair % scores.shape[1]
    return Detections(box_convert(boxes[query], "cxcywh", "xyxy").clamp(0, 1), best, label)


def place(found: Detections, window: Window, size: Size, protocol: Protocol) -> Detections:
    """Move a tile's boxes onto the image, and leave those that another tile answers for."""
    boxes = found.boxes * torch.tensor(window[2:4] * 2) + torch.tensor(window[:2] * 2)
    if not protocol.whole_objects:
        return found._replace(boxes=boxes)
    boxes = clip_boxes_to_image(boxes, (size[1], size[0]))
    return found._replace(boxes=boxes).take(window.answers_for(boxes, size))


def without_pieces(tiles: list[Detections], windows: list[Window]) -> list[Detections]:
    """A fine tile can take a part of a large object for an object. So inside a coarser pass's box,
    that pass alone answers for the sizes that it can see, unless the finer one is surer."""
    found = Detections(*map(torch.cat, zip(*tiles, strict=True)))
    least = torch.cat(
        [torch.full_like(x.scores, w.least) for x, w in zip(tiles, windows, strict=True)]
    )
    sides = found.boxes[:, 2:] - found.boxes[:, :2]
    longest, keep = sides.amax(1), torch.ones_like(least, dtype=torch.bool)
    for tile, window in zip(tiles, windows, strict=True):
        finer = torch.where((least < window.least) & (longest >= window.least))[0]
        for box, score, _ in zip(*one_each(tile) if len(finer) else (), strict=True):
            part = found.boxes[finer].clamp(box[:2].repeat(2), box[2:].repeat(2))
            inside = box_area(part) > 0.9 * sides[finer].prod(1)
            keep[finer[inside & (found.scores[finer] < score)]] = False
    return [found.take(keep)]


def merge(tiles: list[Detections]) -> Detections:
    """An object that two tiles saw keeps its best box, for each class."""
    found = Detections(*map(torch.cat, zip(*tiles, strict=True)))
    return found.take(batched_nms(*found, iou_threshold=0.5))


def one_each(found: Detections) -> Detections:
    """Boxes that nearly coincide are one object, which keeps its best class."""
    return found.take(nms(found.boxes, found.scores, iou_threshold=0.7))
