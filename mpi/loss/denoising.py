"""Denoising queries: true boxes, shaken, that the decoder must put back. They need no matching.

With at most M boxes in an image, a group is M positive slots (shaken a little) and then M negative
ones (shaken more, to be called background). An image with fewer boxes leaves slots unused.
"""

import torch
from torch import Tensor
from torchvision.ops import box_convert

from mpi.gdino.config import LABELS
from mpi.gdino.decoder import Denoising
from mpi.gdino.layers import logit
from mpi.loss.matching import Target


def shake(targets: list[Target], copies: int, rng: torch.Generator | None = None) -> Denoising:
    """G groups, with about `copies` positive slots in all."""
    counts = torch.tensor([len(target.labels) for target in targets])
    B, M = len(targets), int(counts.max())
    G = max(1, copies // M) if M else 1
    labels, boxes = map(torch.cat, zip(*targets, strict=True))  # (N,), (N, 4)
    shape = (G, 2, len(labels))  # axis 1: positive, negative

    redrawn = torch.rand(shape, generator=rng) < 0.25
    labels = torch.where(redrawn, torch.randint(LABELS, shape, generator=rng), labels)

    # Each edge moves by up to half the box's side, or in a negative by half to all of it.
    sign = 2 * torch.randint(2, (*shape, 4), generator=rng) - 1
    amount = torch.rand((*shape, 4), generator=rng) + torch.tensor([0, 1])[:, None, None]
    corners = box_convert(boxes, "cxcywh", "xyxy") + sign * amount * boxes[:, [2, 3, 2, 3]] / 2
    boxes = logit(box_convert(corners.clamp(0, 1), "xyxy", "cxcywh"), 1e-3).sigmoid()

    image, number = torch.where(torch.arange(M) < counts[:, None])  # of each box: (N,), (N,)
    answers = torch.stack([number, torch.full_like(number, -1)]).expand(shape)

    def in_slots(x: Tensor, unused: float) -> Tensor:  # (G, 2, N, ...) to (B, G * 2 * M, ...)
        slots = x.new_full((B, G, 2, M, *x.shape[3:]), unused)
        slots[image, :, :, number] = x.movedim(2, 0)
        return slots.flatten(1, 3)

    return Denoising(in_slots(labels, -1), in_slots(boxes, 0.5), in_slots(answers, -1), G)
