"""Where the image tokens lie: level after level, finest first, and row by row within a level."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mpi.gdino.layers import sinusoid


class Grid:
    def __init__(self, size: Sequence[int], strides: list[int], device: torch.device) -> None:
        height, width = size
        self.shapes = [(math.ceil(height / s), math.ceil(width / s)) for s in strides]
        self.counts = [h * w for h, w in self.shapes]
        self.sizes = torch.tensor([(w, h) for h, w in self.shapes], device=device)  # (levels, 2)
        cells = [
            torch.cartesian_prod(torch.tensor([level]), torch.arange(h), torch.arange(w))
            for level, (h, w) in enumerate(self.shapes)
        ]
        self.level, y, x = torch.cat(cells).to(device).T  # (S,) each
        self.cells = torch.stack([x, y], dim=1)  # (S, 2)
        self.centres = (self.cells + 0.5) / self.sizes[self.level]  # (S, 2), from 0 to 1

    def sine(self, width: int) -> Tensor:
        """(S, width): the detector's own position code, y then x."""
        angles = 2 * math.pi * (self.cells + 1) / (self.sizes[self.level] + 1e-6)
        return sinusoid(angles.flip(1), width // 2, temperature=20).flatten(1)

    def anchors(self) -> Tensor:
        """(S, 4): a box around each token, twice as large at each coarser level."""
        side = 0.05 * 2.0 ** self.level[:, None]
        return torch.cat([self.centres, side, side], dim=1)
