"""For sampling.py: the image as a table with a row for each cell and head.

All levels lie on one canvas, one below the other, so a cell's neighbours are the same number of
rows away everywhere.
"""

import torch
from torch import Tensor

from mpi.gdino.grid import Grid

BORDER = 2  # cells of zeros, so that a sample clamped to the border has no value and no slope


class Table:
    def __init__(self, grid: Grid, B: int, heads: int, points: int) -> None:
        pitch, heights = grid.shapes[0][1] + 2 * BORDER, grid.sizes[:, 1] + 2 * BORDER
        self.cells = pitch * sum(h + 2 * BORDER for h, _ in grid.shapes)
        self.heads, self.right, self.down = heads, heads, pitch * heads
        self.corners = (0, self.right, self.down, self.down + self.right)

        first = (heights.cumsum(0) - heights + BORDER) * pitch + BORDER  # each level's cell (0, 0)
        self.places = first[grid.level] + grid.cells[:, 1] * pitch + grid.cells[:, 0]  # (S,)

        # For each of a query's K = heads * levels * points samples: that cell's row, and (w, h).
        image, head = (torch.arange(n, device=first.device) for n in (B, heads))
        origin = (image[:, None, None] * self.cells + first) * heads + head[:, None]
        self.origin = origin.repeat_interleave(points, 2).view(B, 1, -1).int()  # (B, 1, K)
        self.size = grid.sizes.T.repeat_interleave(points, 1).repeat(1, heads).float()  # (2, K)

    def fill(self, value: Tensor) -> Tensor:
        """(B, S, D) to (rows, D / heads)."""
        B, _, D = value.shape
        canvas = value.new_zeros(B, self.cells, D).index_copy_(1, self.places, value)
        return canvas.view(-1, D // self.heads).float()

    def read(self, rows: Tensor) -> Tensor:
        """The inverse of fill."""
        return rows.view(len(self.origin), self.cells, -1).index_select(1, self.places)

    def locate(self, reference: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each sample's top left row, and how far (fx, fy) it lies past that cell: (B, Q, K)."""
        xy = offsets.flatten(2, 4).mT.contiguous().float()  # (B, Q, 2, K)
        xy.addcmul_(reference[..., None], self.size).sub_(0.5)  # whole numbers are cells' centres
        cell = xy.clamp_(min=-BORDER).clamp_(max=self.size).floor()
        x, y = cell.int().unbind(2)
        fx, fy = xy.sub_(cell).unbind(2)
        rows = self.origin.add(x, alpha=self.right).add_(y, alpha=self.down)
        return rows.clamp_(min=0), fx, fy  # a NaN should reach the loss, not leave the table
