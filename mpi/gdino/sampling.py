"""Weighted bilinear sampling, the core of deformable attention, as a bag of rows.

A bilinear sample is a weighted sum of four cells, so a head's output is a weighted sum of rows of
a table: what F.embedding_bag computes, without ever storing the samples. All levels go on one
canvas, one below the other, so a cell's neighbours are the same number of rows away everywhere.
"""

from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mpi.gdino.grid import Grid
from mpi.gdino.layers import pieces

BORDER = 2  # cells of zeros, so that a sample clamped to the border has no value and no slope


class Layout(NamedTuple):
    """Where in the table each of a query's K samples looks."""

    origin: Tensor  # (B, 1, K): the row of cell (0, 0), for the sample's image, level and head
    size: Tensor  # (2, K): the width and height of its level
    corners: tuple[int, ...]  # rows from a cell to itself, and to the right, below, and both

    def locate(self, xy: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        """Each sample's top left row, its (fx, fy) past that cell, and its weight: (bags, n)."""
        xy = xy.mT.contiguous().clamp(min=-BORDER).clamp_(max=self.size)  # (B, Q, 2, K)
        cell = xy.floor()
        (x, y), (fx, fy) = cell.int().unbind(2), (xy - cell).unbind(2)
        rows = self.origin.add(x, alpha=self.corners[1]).add_(y, alpha=self.corners[2])
        rows.clamp_(min=0)  # a NaN should reach the loss, not index outside the table
        return tuple(t.reshape(-1, weights.shape[-1]) for t in (rows, fx, fy, weights))


def sample(value: Tensor, grid: Grid, xy: Tensor, weights: Tensor) -> Tensor:
    """For each query and head, the weighted sum of its n = levels * points samples: (B, Q, D).

    value: (B, S, D). weights: (B, Q, heads, n).
    xy: (B, Q, K = heads * n, 2), in cells of the sampled level, whose centres are whole numbers.
    """
    (B, _, D), (heads, n) = value.shape, weights.shape[2:]
    pitch, heights = grid.shapes[0][1] + 2 * BORDER, grid.sizes[:, 1] + 2 * BORDER
    area = pitch * sum(h + 2 * BORDER for h, _ in grid.shapes)
    first = (heights.cumsum(0) - heights + BORDER) * pitch + BORDER  # each level's cell (0, 0)
    cells = first[grid.level] + grid.cells[:, 1] * pitch + grid.cells[:, 0]
    canvas = value.new_zeros(B, area, D).index_copy_(1, cells, value)
    table = canvas.float().view(-1, D // heads)  # a row for each image, cell and head

    k, image = (torch.arange(count, device=xy.device) for count in (heads * n, B))
    head, level = k // n, k % n * len(grid.shapes) // n
    origin = (image[:, None, None] * area + first[level]) * heads + head
    corners = (0, heads, pitch * heads, pitch * heads + heads)
    layout = Layout(origin.int(), grid.sizes[level].T.float().contiguous(), corners)
    return BilinearBag.apply(table, xy, weights, layout)


class BilinearBag(torch.autograd.Function):
    """Autograd would keep a dozen tensors per sample and sort every corner. This keeps neither."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, xy: Tensor, weights: Tensor, layout: Layout) -> Tensor:
        ctx.save_for_backward(table, xy, weights)
        ctx.layout, outputs = layout, []
        for piece in pieces(xy, weights):
            rows, fx, fy, w = layout.locate(*piece)
            bags = (
                F.embedding_bag(rows, table[corner:], per_sample_weights=share, mode="sum")
                for corner, share in zip(layout.corners, shares(w, fx, fy), strict=True)
            )
            outputs.append(reduce(Tensor.add_, bags).view(*piece[0].shape[:2], -1))
        return torch.cat(outputs, dim=1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = table, xy, weights = ctx.saved_tensors
        grad_table, grad_xy, grad_weights = map(torch.zeros_like, inputs)
        for g, g_xy, g_weights, *piece in pieces(grad, grad_xy, grad_weights, xy, weights):
            rows, fx, fy, w = ctx.layout.locate(*piece)
            g = g.contiguous().view(len(rows), -1)  # a row for each bag
            bags, n = torch.arange(len(rows), dtype=rows.dtype, device=rows.device), rows.shape[1]
            rows, bag = rows.flatten(), bags.repeat_interleave(n)  # of each sample

            # The gradient's dot product with each corner's row: a is top left, d bottom right.
            dot = torch.ops.aten._embedding_bag_per_sample_weights_backward
            a, b, c, d = (
                dot(g, table[corner:], rows, bags * n, bag, 0).view_as(w)
                for corner in ctx.layout.corners
            )
            upper, lower = a.lerp(b, fx), c.lerp(d, fx)
            g_weights[:] = upper.lerp(lower, fy).view_as(g_weights)
            g_xy[..., 0] = (w * (b - a).lerp(d - c, fy)).view(g_xy.shape[:3])
            g_xy[..., 1] = (w * (lower - upper)).view(g_xy.shape[:3])

            # A row's gradient is a bag too: of the rows of g, over the samples that read it.
            rows, order = rows.sort(stable=True)
            rows, readers = rows.long().unique_consecutive(return_counts=True)
            starts = (readers.cumsum(0) - readers).int()
            bag, *in_order = (x.flatten().index_select(0, order) for x in (bag, w, fx, fy))
            for corner, share in zip(ctx.layout.corners, shares(*in_order), strict=True):
                summed = F.embedding_bag(bag, g, starts, per_sample_weights=share, mode="sum")
                grad_table[corner:].index_add_(0, rows, summed)
        return grad_table, grad_xy, grad_weights, None


def shares(weights: Tensor, fx: Tensor, fy: Tensor) -> tuple[Tensor, ...]:
    """Split each weight between four corners, for a sample (fx, fy) past the top left one."""
    lower = weights * fy
    upper = weights - lower
    upper_right, lower_right = upper * fx, lower * fx
    return upper.sub_(upper_right), upper_right, lower.sub_(lower_right), lower_right
