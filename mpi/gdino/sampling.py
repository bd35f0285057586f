"""Weighted bilinear sampling, the core of deformable attention, as a bag of rows.

A bilinear sample is a weighted sum of four cells, so a head's output is a weighted sum of rows of
a table: what F.embedding_bag computes, without ever storing the samples. All levels go on one
canvas, one below the other, so a cell's neighbours are the same number of rows away everywhere.
"""

from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mpi.gdino.grid import Grid

BORDER = 2  # cells of zeros, so that a sample clamped to the border has no value and no slope


def sample(value: Tensor, grid: Grid, xy: Tensor, weights: Tensor) -> Tensor:
    """For each query and head, the weighted sum of its samples: (B, Q, D).

    value: (B, S, D). weights: (B, Q, heads, levels, points).
    xy: (B, Q, 2, heads * levels * points), in cells of the sampled level, whose centres are whole.
    """
    B, Q, heads, levels, points = weights.shape
    pitch = grid.shapes[0][1] + 2 * BORDER
    maps = [
        F.pad(x.unflatten(1, (h, w)), (0, 0, BORDER, pitch - BORDER - w, BORDER, BORDER))
        for x, (h, w) in zip(value.split(grid.counts, dim=1), grid.shapes, strict=True)
    ]
    canvas = torch.cat(maps, dim=1).float()  # (B, height, pitch, D)

    heights = grid.sizes[:, 1] + 2 * BORDER
    top = (heights.cumsum(0) - heights + BORDER)[:, None].expand(heads, levels, points).flatten()
    top = top + canvas.shape[1] * torch.arange(B, device=xy.device)[:, None, None]
    head = torch.arange(heads, device=xy.device).repeat_interleave(levels * points)
    origin = (top * pitch + BORDER) * heads + head  # the table row of each sample's cell (0, 0)
    size = grid.sizes.T[:, None, :, None].expand(2, heads, levels, points).flatten(1)

    table = canvas.view(-1, value.shape[-1] // heads)  # a row for each cell and head
    weights = weights.view(B * Q * heads, levels * points)
    bags = BilinearBag.apply(table, xy, weights, origin.int(), size.float(), heads, pitch * heads)
    return bags.view(B, Q, -1)


class BilinearBag(torch.autograd.Function):
    """Autograd would keep a dozen tensors per sample and sort every corner; this keeps three."""

    @staticmethod
    def forward(
        ctx: Any,
        table: Tensor,
        xy: Tensor,
        weights: Tensor,
        origin: Tensor,
        size: Tensor,
        right: int,
        down: int,
    ) -> Tensor:
        xy = xy.clamp(min=-BORDER).clamp_(max=size)
        cell = xy.floor()
        x, y = cell.int().unbind(2)
        rows = origin.add(x, alpha=right).add_(y, alpha=down).view_as(weights)  # top left corners
        rows.clamp_(min=0)  # a NaN should reach the loss, not index outside the table
        fx, fy = (f.reshape(weights.shape) for f in xy.sub_(cell).unbind(2))
        ctx.save_for_backward(table, rows, fx, fy, weights)
        ctx.corners, ctx.xy_shape = (0, right, down, down + right), x.shape
        bags = (
            F.embedding_bag(rows, table[corner:], per_sample_weights=share, mode="sum")
            for corner, share in zip(ctx.corners, shares(weights, fx, fy), strict=True)
        )
        return reduce(Tensor.add_, bags)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        table, rows, fx, fy, weights = ctx.saved_tensors
        grad, rows = grad.contiguous(), rows.flatten()
        starts = torch.arange(len(grad), dtype=rows.dtype, device=rows.device)
        bag = starts.repeat_interleave(weights.shape[1])  # of each sample

        # The gradient's dot product with each corner's row: a is top left, d bottom right.
        dot = torch.ops.aten._embedding_bag_per_sample_weights_backward
        a, b, c, d = (
            dot(grad, table[corner:], rows, starts * weights.shape[1], bag, 0).view_as(weights)
            for corner in ctx.corners
        )
        upper, lower = a.lerp(b, fx), c.lerp(d, fx)
        slopes = (b - a).lerp(d - c, fy), lower - upper
        grad_xy = torch.stack([(weights * s).view(ctx.xy_shape) for s in slopes], dim=2)

        # A row's gradient is a bag too: of the outputs' gradients, over the samples that read it.
        rows, order = rows.sort(stable=True)
        rows, readers = rows.long().unique_consecutive(return_counts=True)
        starts = (readers.cumsum(0) - readers).int()
        bag, *in_order = (x.flatten().index_select(0, order) for x in (bag, weights, fx, fy))
        grad_table = torch.zeros_like(table)
        for corner, share in zip(ctx.corners, shares(*in_order), strict=True):
            summed = F.embedding_bag(bag, grad, starts, per_sample_weights=share, mode="sum")
            grad_table[corner:].index_add_(0, rows, summed)
        return grad_table, grad_xy, upper.lerp(lower, fy), None, None, None, None


def shares(weights: Tensor, fx: Tensor, fy: Tensor) -> tuple[Tensor, ...]:
    """Split each weight between four corners, for a sample (fx, fy) past the top left one."""
    lower = weights * fy
    upper = weights - lower
    upper_right, lower_right = upper * fx, lower * fx
    return upper.sub_(upper_right), upper_right, lower.sub_(lower_right), lower_right
