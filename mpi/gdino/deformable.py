"""Deformable attention: a query reads a few places of its own choosing, not all S image tokens."""

from torch import Tensor, nn

from mpi.gdino.config import Config
from mpi.gdino.grid import Grid
from mpi.gdino.sampling import sample


class DeformableAttention(nn.Module):
    def __init__(self, c: Config) -> None:
        super().__init__()
        self.heads, self.levels, self.points = c.heads, len(c.strides), 4
        samples = self.heads * self.levels * self.points  # K
        self.offsets = nn.Linear(c.width, 2 * samples)
        self.weights = nn.Linear(c.width, samples)
        self.value = nn.Linear(c.width, c.width)
        self.out = nn.Linear(c.width, c.width)

    def forward(self, query: Tensor, reference: Tensor, image: Tensor, grid: Grid) -> Tensor:
        """query: (B, Q, D). reference: points (Q, 2) or boxes (B, Q, 4). image: (B, S, D)."""
        # Each of the K samples has an offset and the size of its level, both as (x, y) in cells.
        xy = self.offsets(query).unflatten(-1, (-1, 2)).mT.contiguous().float()  # (B, Q, 2, K)
        size = grid.sizes.T.repeat_interleave(self.points, 1).repeat(1, self.heads).float()
        if reference.shape[-1] == 4:  # around a box, offsets scale with the box
            xy = xy * (reference[..., 2:, None] * size / (2 * self.points))
        xy.addcmul_(reference[..., :2, None], size).sub_(0.5)

        weights = self.weights(query).float().unflatten(-1, (self.heads, -1)).softmax(-1)
        weights = weights.unflatten(-1, (self.levels, self.points))
        return self.out(sample(self.value(image), grid, xy, weights))
