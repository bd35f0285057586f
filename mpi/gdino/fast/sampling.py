"""A reader can skip this file: `fast_sample` equals `sample` in deformable.py.

A bilinear sample is a weighted sum of four cells, so a head's output is a weighted sum of rows of
a table: what embedding_bag computes, without ever storing the samples.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from mpi.gdino.grid import Grid

# Samples in one run. A CPU's should fit its cache. CUDA's kernel for a sample's gradient numbers
# 32 threads for each sample with an int, so from 2^26 samples it would write out of bounds.
CPU_SAMPLES, GPU_SAMPLES = 2**18, 2**25
BORDER = 2  # cells of zeros, so that a sample clamped to the border has no value and no slope


class Canvas:
    """The image as a table with a row for each cell and head. All levels lie on one canvas, one
    below the other, so a cell's neighbours are the same number of rows away everywhere."""

    def __init__(self, grid: Grid, B: int, heads: int, points: int) -> None:
        pitch, heights = grid.shapes[0][1] + 2 * BORDER, grid.sizes[:, 1] + 2 * BORDER
        self.cells = pitch * sum(h + 2 * BORDER for h, _ in grid.shapes)
        self.heads, self.bag = heads, len(grid.shapes) * points  # the samples in one bag
        self.corners = (0, heads, pitch * heads, (pitch + 1) * heads)  # in rows from the top left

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
        rows = self.origin.add(x, alpha=self.corners[1]).add_(y, alpha=self.corners[2])
        return rows.clamp_(min=0), fx, fy  # a NaN should reach the loss, not leave the table


def fast_sample(
    value: Tensor, grid: Grid, reference: Tensor, offsets: Tensor, weights: Tensor
) -> Tensor:
    """The reference gets no gradient, and the detector needs none for it."""
    B, _, heads, levels, points = weights.shape
    return BilinearBag.apply(Canvas(grid, B, heads, points), value, reference, offsets, weights)


def runs(reference: Tensor, offsets: Tensor, weights: Tensor, *more: Tensor) -> Any:
    """The same queries of each."""
    queries = max(1, (CPU_SAMPLES if weights.is_cpu else GPU_SAMPLES) // weights[:, 0].numel())
    others = (x.split(queries, 1) for x in (offsets, weights, *more))
    return zip(reference.split(queries, -2), *others, strict=True)


class BilinearBag(torch.autograd.Function):
    """Autograd would keep a dozen tensors per sample; this keeps only its inputs."""

    @staticmethod
    def forward(ctx: Any, canvas: Canvas, value: Tensor, *samples: Tensor) -> Tensor:
        ctx.canvas, cells, outputs = canvas, canvas.fill(value), []
        ctx.save_for_backward(value, *samples)
        for reference, offsets, weights in runs(*samples):
            rows, fx, fy = canvas.locate(reference, offsets)
            starts = torch.arange(0, rows.numel(), canvas.bag, device=rows.device).int()
            corners = zip(canvas.corners, shares(weights.flatten(2), fx, fy), strict=True)
            bags = (bag(cells[corner:], rows, starts, share) for corner, share in corners)
            outputs.append(sum(bags, torch.tensor(0)).view(*rows.shape[:2], -1))
        return torch.cat(outputs, dim=1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        canvas, (value, *samples) = ctx.canvas, ctx.saved_tensors
        cells, grad_offsets, grad_weights = canvas.fill(value), [], []
        grad_cells = torch.zeros_like(cells)
        for reference, offsets, weights, grad in runs(*samples, grad_output):
            rows, fx, fy = canvas.locate(reference, offsets)
            grad, rows = grad.contiguous().view(-1, cells.shape[1]), rows.flatten()
            outputs, n = torch.arange(len(grad), device=rows.device).int(), canvas.bag
            output = outputs[:, None].expand(-1, n).flatten()  # that each sample went to

            # The gradient's dot product with each corner's row: a is top left, d bottom right.
            # This is private, but the public way to it would compute every bag again.
            dot = torch.ops.aten._embedding_bag_per_sample_weights_backward
            dots = [dot(grad, cells[i:], rows, outputs * n, output, 0) for i in canvas.corners]
            a, b, c, d, fx, fy = (x.view_as(weights) for x in (*dots, fx, fy))
            upper, lower = a.lerp(b, fx), c.lerp(d, fx)
            grad_weights.append(upper.lerp(lower, fy))
            slopes = (b - a).lerp(d - c, fy), lower - upper
            grad_offsets.append(torch.stack([weights * slope for slope in slopes], dim=-1))

            # A row's gradient is a bag too: of the gradients of the outputs that read it.
            rows, order = rows.sort(stable=True)
            rows, readers = rows.long().unique_consecutive(return_counts=True)
            starts = (readers.cumsum(0) - readers).int()
            output, *parts = (x.flatten().index_select(0, order) for x in (output, weights, fx, fy))
            for corner, share in zip(canvas.corners, shares(*parts), strict=True):
                grad_cells[corner:].index_add_(0, rows, bag(grad, output, starts, share))
        grad_value = grad_cells.view(len(value), canvas.cells, -1).index_select(1, canvas.places)
        return None, grad_value, None, torch.cat(grad_offsets, 1), torch.cat(grad_weights, 1)


def bag(table: Tensor, rows: Tensor, starts: Tensor, w: Tensor) -> Tensor:
    """The sum of w * table[rows], from each start to the next."""
    return embedding_bag(rows.view(-1), table, starts, mode="sum", per_sample_weights=w.flatten())


def shares(weights: Tensor, fx: Tensor, fy: Tensor) -> list[Tensor]:
    """Split each weight between four corners, for a sample (fx, fy) past the top left one."""
    return [row * x for row in (weights * (1 - fy), weights * fy) for x in (1 - fx, fx)]
