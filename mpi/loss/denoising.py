"""Denoising queries: true boxes, shaken, that the decoder must put back. They need no matching.

With at most M boxes in a tile, a group is M positive slots (shaken a little) and then M negative
ones (shaken more, to be called background). A tile with fewer boxes leaves slots unused.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from mpi.gdino.layers import logit
from mpi.loss import Target

LABELS = 256  # rows of the label table, whatever the number of classes


class Denoising(NamedTuple):
    labels: Tensor  # (B, groups * 2 * M): -1 in unused slots
    boxes: Tensor  # (B, groups * 2 * M, 4)
    groups: int

    def queries(self, table: nn.Embedding) -> Tensor:
        return table(self.labels.clamp(min=0)) * (self.labels >= 0)[..., None]

    def blocked(self, queries: int) -> Tensor:
        """The self-attention mask. A group holds the answers, so only it may see itself."""
        device, slots = self.labels.device, self.labels.shape[1] // self.groups
        group = torch.arange(1, self.groups + 1, device=device).repeat_interleave(slots)
        group = torch.cat([group.new_zeros(queries), group])  # 0: the ordinary queries, seen by all
        return (group[:, None] != group) & (group > 0)

    def part(self, tiles: slice, device: torch.device) -> "Denoising":
        return Denoising(self.labels[tiles].to(device), self.boxes[tiles].to(device), self.groups)


def shake(targets: list[Target], copies: int, rng: torch.Generator) -> Denoising:
    """Denoising queries for a whole batch, so that splitting the batch later changes nothing."""
    counts = torch.tensor([len(target.labels) for target in targets])
    M = int(counts.max())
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

    used = torch.arange(M) < counts[:, None]  # (B, M)
    slot_labels = torch.full((G, 2, *used.shape), -1)
    slot_boxes = torch.full((G, 2, *used.shape, 4), 0.5)
    slot_labels[:, :, used], slot_boxes[:, :, used] = labels, boxes
    return Denoising(
        slot_labels.movedim(2, 0).flatten(1), slot_boxes.movedim(2, 0).flatten(1, 3), G
    )
