"""Deformable attention: a query reads a few places of its own choosing, not all S image tokens."""

from torch import Tensor, nn

from mpi.gdino.config import Config
from mpi.gdino.grid import Grid
from mpi.gdino.sampling import sample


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
        return self.out(sample(self.value(image), grid, reference[..., :2], offsets, weights))
