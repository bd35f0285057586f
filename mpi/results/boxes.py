"""From each tile's predictions to one list of objects for the image."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_area, box_convert, clip_boxes_to_image

from mpi.data.tiles import Tiling, Window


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


def place(found: Detections, window: Window, size: tuple[int, int], tiling: Tiling) -> Detections:
    """Move a tile's boxes onto the image, and leave those that another tile sees better."""
    boxes = found.boxes * window.side + torch.tensor([window.x, window.y] * 2)
    if not tiling.protocol.whole_objects:
        return found._replace(boxes=boxes)
    boxes = clip_boxes_to_image(boxes, (size[1], size[0]))
    return found._replace(boxes=boxes).take(window.answers_for(boxes, size))


def merge(passes: Iterable[list[Detections]]) -> Detections:
    """From the tiles of each pass, finest first. An object seen twice keeps its best box."""
    kept: list[Detections] = []
    for tiles in passes:
        if kept:
            tiles = [tile.take(~is_group(tile, *kept)) for tile in tiles]
        found = Detections(*map(torch.cat, zip(*kept, *tiles, strict=True)))
        kept = [found.take(batched_nms(*found, iou_threshold=0.5))]
    return kept[0]


def is_group(coarse: Detections, fine: Detections) -> Tensor:
    """(N,): which boxes of a shrunken tile are only neighbours that a finer pass told apart."""
    a, b = coarse.boxes[:, None], fine.boxes
    shared = (a[..., 2:].minimum(b[:, 2:]) - a[..., :2].maximum(b[:, :2])).clamp(min=0).prod(2)
    alike = (coarse.labels[:, None] == fine.labels) & (coarse.scores[:, None] < 2 * fine.scores)
    parts = alike & (shared > box_area(b) / 2) & (shared < 0.6 * box_area(coarse.boxes)[:, None])
    return (shared * parts).sum(1) > 0.6 * box_area(coarse.boxes)  # which takes two or more
