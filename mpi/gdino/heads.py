"""From features to token logits and boxes, and from those to queries and to scored boxes."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torchvision.ops import MLP

from mpi.gdino.config import Config
from mpi.gdino.grid import Grid


class Head(nn.Module):
    """Always in fp32: bf16 has 8 bits, which cannot place a box within a pixel of a large tile."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.tensor([-math.log(99)]))  # every score starts near 0.01
        self.mlp = MLP(width, [width, width, 4])
        self.temperature = math.sqrt(width)  # 1 in the original Grounding DINO

    def logits(self, x: Tensor, text: Tensor) -> Tensor:
        """(B, Q, T): there is no classifier, only the likeness of a query to each text token."""
        with torch.autocast(x.device.type, enabled=False):
            return x.float() @ text.mT / self.temperature + self.bias

    def boxes(self, x: Tensor, start: Tensor) -> Tensor:
        """(B, Q, 4): a correction to the boxes whose logits are `start`."""
        with torch.autocast(x.device.type, enabled=False):
            return torch.sigmoid(start + self.mlp(x.float()))


class QuerySelection(nn.Module):
    """The image tokens most like any text token propose the decoder's first boxes."""

    def __init__(self, c: Config) -> None:
        super().__init__()
        self.queries = c.queries
        self.project = nn.Linear(c.width, c.width)
        self.norm = nn.LayerNorm(c.width)
        self.head = Head(c.width)

    def forward(self, image: Tensor, text: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
        # As in pretraining, a token at the very edge loses its features and proposes (1, 1, 1, 1).
        anchors = grid.anchors()
        valid = ((anchors > 0.01) & (anchors < 0.99)).all(1, keepdim=True)  # (S, 1)
        start = anchors.logit().masked_fill(~valid, math.inf)

        # The choice has no gradient, so only the Q chosen tokens need a backward pass.
        logits = self.head.logits(self.norm(self.project(image.detach() * valid)), text.detach())
        best = torch.topk(logits.amax(2), min(self.queries, len(anchors))).indices  # (B, Q)
        batch = torch.arange(len(image), device=image.device)[:, None]
        tokens = self.norm(self.project(image[batch, best] * valid[best]))
        return self.head.logits(tokens, text), self.head.boxes(tokens, start[best])


class Detections(NamedTuple):
    boxes: Tensor  # (N, 4): x0, y0, x1, y1, in pixels once they are placed on a photo
    scores: Tensor  # (N,)
    labels: Tensor  # (N,): indices into the classes asked for

    def take(self, which: Tensor) -> Self:
        return type(self)(*(x[which] for x in self))


def class_scores(logits: Tensor, class_tokens: Tensor) -> Tensor:
    """(B, Q, T) to (B, Q, C): the mean probability of each class's tokens."""
    with torch.autocast(logits.device.type, enabled=False):
        return logits.sigmoid() @ class_tokens.T / class_tokens.sum(1)


def pick(boxes: Tensor, scores: Tensor, threshold: float, at_least: int = 0) -> Detections:
    """One input's best (query, class) pairs, from boxes (Q, 4) and scores (Q, C)."""
    wanted = max(int((scores >= threshold).sum()), min(at_least, scores.numel()))
    best, pair = scores.flatten().topk(wanted)
    (centre, size), label = boxes[pair // scores.shape[1]].chunk(2, dim=1), pair % scores.shape[1]
    return Detections(torch.cat([centre - size / 2, centre + size / 2], 1).clamp(0, 1), best, label)
