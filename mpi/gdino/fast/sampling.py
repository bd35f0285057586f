"""A reader can skip this file: `fast_sample` equals `sample` in deformable.py.

A bilinear sample is a weighted sum of four cells, so a head's output is a weighted sum of rows of
a table: what F.embedding_bag computes, without ever storing the samples.
"""

from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mpi.gdino.grid import Grid

# In one call. CUDA's kernel for a sample's gradient numbers 32 threads for each sample with an
# int, so from 2^26 samples it would write out of bounds.
MAX_SAMPLES = 2**25
BORDER = 2  # cells of zeros, so that a sample clamped to the border has no value and no slope


class Canvas:
    """The image as a table with a row for each cell and head. All levels lie on one canvas, one
    below the other, so a cell's neighbours are the same number of rows away everywhere."""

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

    def locate(self, reference: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each sample's top left row, and how far (fx, fy) it lies past that cell: (B, Q, K)."""
        xy = offsets.flatten(2, 4).mT.contiguous().float()  # (B, Q, 2, K)
        xy.addcmul_(reference[..., None], self.size).sub_(0.5)  # whole numbers are cells' centres
        cell = xy.clamp_(min=-BORDER).clamp_(max=self.size).floor()
        x, y = cell.int().unbind(2)
        fx, fy = xy.sub_(cell).unbind(2)
        rows = self.origin.add(x, alpha=self.right).add_(y, alpha=self.down)
        return rows.clamp_(min=0), fx, fy  # a NaN should reach the loss, not leave the table


def fast_sample(
    value: Tensor, grid: Grid, reference: Tensor, offsets: Tensor, weights: Tensor
) -> Tensor:
    """The reference gets no gradient, and the detector needs none for it."""
    B, _, heads, levels, points = weights.shape
    canvas, queries = Canvas(grid, B, heads, points), MAX_SAMPLES // (B * heads * levels * points)
    if weights.numel() <= MAX_SAMPLES:
        return BilinearBag.apply(canvas, value, reference, offsets, weights)
    runs = reference.split(queries, -2), offsets.split(queries, 1), weights.split(queries, 1)
    return torch.cat([BilinearBag.apply(canvas, value, *run) for run in zip(*runs, strict=True)], 1)


class BilinearBag(torch.autograd.Function):
    """Autograd would keep a dozen tensors per sample; this keeps four."""

    @staticmethod
    def forward(
        ctx: Any, canvas: Canvas, value: Tensor, reference: Tensor, offsets: Tensor, weights: Tensor
    ) -> Tensor:
        cells, (rows, fx, fy) = canvas.fill(value), canvas.locate(reference, offsets)
        ctx.canvas = canvas
        ctx.save_for_backward(value, rows, fx, fy, weights)
        n = weights.shape[3] * weights.shape[4]  # samples in a bag
        starts = torch.arange(0, rows.numel(), n, device=rows.device).int()
        corners = zip(canvas.corners, shares(weights.flatten(2), fx, fy), strict=True)
        bags = (bag(cells[corner:], rows, starts, share) for corner, share in corners)
        return reduce(Tensor.add_, bags).view(*rows.shape[:2], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        canvas, (value, rows, fx, fy, weights) = ctx.canvas, ctx.saved_tensors
        cells, n = canvas.fill(value), weights.shape[3] * weights.shape[4]
        grad, rows = grad.contiguous().view(-1, cells.shape[1]), rows.flatten()
        outputs = torch.arange(len(grad), device=rows.device).int()
        output = outputs[:, None].expand(-1, n).flatten()  # that each sample went to

        # The gradient's dot product with each corner's row: a is top left, d bottom right.
        # This is private, but the public way to it would compute every bag again.
        dot = torch.ops.aten._embedding_bag_per_sample_weights_backward
        a, b, c, d = (
            dot(grad, cells[corner:], rows, outputs * n, output, 0).view_as(fx)
            for corner in canvas.corners
        )
        upper, lower = a.lerp(b, fx), c.lerp(d, fx)
        grad_weights = upper.lerp(lower, fy).view_as(weights)
        slopes = (b - a).lerp(d - c, fy), lower - upper
        grad_offsets = torch.stack([weights * s.view_as(weights) for s in slopes], dim=-1)

        # A row's gradient is a bag too: of the outputs' gradients, over the samples that read it.
        rows, order = rows.sort(stable=True)
        rows, readers = rows.long().unique_consecutive(return_counts=True)
        starts = (readers.cumsum(0) - readers).int()
        output, *in_order = (x.flatten().index_select(0, order) for x in (output, weights, fx, fy))
        grad_cells = cells.zero_()
        for corner, share in zip(canvas.corners, shares(*in_order), strict=True):
            grad_cells[corner:].index_add_(0, rows, bag(grad, output, starts, share))
        grad_value = grad_cells.view(len(value), canvas.cells, -1).index_select(1, canvas.places)
        return None, grad_value, None, grad_offsets, grad_weights


def bag(table: Tensor, rows: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    """The sum of weights * table[rows], from each start to the next."""
    rows, weights = rows.flatten(), weights.flatten()
    return F.embedding_bag(rows, table, starts, mode="sum", per_sample_weights=weights)


def shares(weights: Tensor, fx: Tensor, fy: Tensor) -> tuple[Tensor, ...]:
    """Split each weight between four corners, for a sample (fx, fy) past the top left one."""
    lower = weights * fy
    upper = weights - lower
    upper_right, lower_right = upper * fx, lower * fx
    return upper.sub_(upper_right), upper_right, lower.sub_(lower_right), lower_right
