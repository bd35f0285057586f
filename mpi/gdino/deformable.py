"""Deformable attention: a query reads a few places of its own choosing, not all S image tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpi.gdino.config import Config
from mpi.gdino.fast.kernels import plain
from mpi.gdino.fast.sampling import fast_sample
from mpi.gdino.grid import Grid


def sample(
    value: Tensor, grid: Grid, reference: Tensor, offsets: Tensor, weights: Tensor
) -> Tensor:
    """(B, Q, D): each head's sum, over levels and points, of weight * value(reference + offset).

    value: (B, S, D). reference: (Q, 2) or (B, Q, 2), from 0 to 1.
    offsets: (B, Q, heads, levels, points, 2), in cells. weights: (B, Q, heads, levels, points).
    """
    B, Q, heads, _, _ = weights.shape
    places = reference[..., None, None, None, :] + offsets / grid.sizes[:, None]
    # grid_sample reads between cells, bilinearly. Each head becomes an image of its own.
    places, weights = (x.transpose(1, 2).flatten(0, 1) for x in (places, weights))
    levels = []
    for level, tokens in enumerate(value.split(grid.counts, dim=1)):
        maps = tokens.mT.reshape(B * heads, -1, *grid.shapes[level])
        samples = F.grid_sample(maps, 2 * places[:, :, level] - 1, align_corners=False)
        levels.append((samples * weights[:, None, :, level]).sum(3))  # (B * heads, D / heads, Q)
    return torch.stack(levels).sum(0).view(B, -1, Q).mT


class DeformableAttention(nn.Module):
    def __init__(self, c: Config) -> None:
        super().__init__()
        self.heads, self.levels, self.points = c.heads, len(c.strides), 4
        samples = self.heads * self.levels * self.points
        self.offsets = nn.Linear(c.width, 2 * samples)
        self.weights = nn.Linear(c.width, samples)
        self.value = nn.Linear(c.width, c.width)
        self.out = nn.Linear(c.width, c.width)

    def forward(self, query: Tensor, reference: Tensor, image: Tensor, grid: Grid) -> Tensor:
        """query: (B, Q, D). reference: points (Q, 2) or boxes (B, Q, 4). image: (B, S, D)."""
        shape = (*query.shape[:2], self.heads, self.levels, self.points)
        offsets = self.offsets(query).view(*shape, 2)  # (x, y), in cells of each level
        if reference.shape[-1] == 4:  # around a box, offsets scale with the box
            box = reference[:, :, None, None, None, 2:] * grid.sizes[:, None]
            offsets = offsets * (box / (2 * self.points))

        weights = self.weights(query).float().unflatten(2, (self.heads, -1)).softmax(3).view(shape)
        read = sample if plain() else fast_sample  # they are equal
        return self.out(read(self.value(image), grid, reference[..., :2], offsets, weights))
