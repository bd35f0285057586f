"""From the last layer's logits and boxes to a list of scored boxes."""

from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_convert


class Detections(NamedTuple):
    boxes: Tensor  # (N, 4): x0, y0, x1, y1, in pixels once they are placed on a photo
    scores: Tensor  # (N,)
    labels: Tensor  # (N,): indices into the classes asked for

    def take(self, which: Tensor) -> "Detections":
        return Detections(*(x[which] for x in self))


def class_scores(logits: Tensor, class_tokens: Tensor) -> Tensor:
    """(B, Q, T) to (B, Q, C): the mean probability of each class's tokens."""
    with torch.autocast(logits.device.type, enabled=False):
        return logits.sigmoid() @ class_tokens.T / class_tokens.sum(1)


def pick(boxes: Tensor, scores: Tensor, threshold: float, at_least: int = 0) -> Detections:
    """One input's best (query, class) pairs, from boxes (Q, 4) and scores (Q, C)."""
    wanted = max(int((scores >= threshold).sum()), min(at_least, scores.numel()))
    best, pair = scores.flatten().topk(wanted)
    query, label = pair // scores.shape[1], pair % scores.shape[1]
    return Detections(box_convert(boxes[query], "cxcywh", "xyxy").clamp(0, 1), best, label)
