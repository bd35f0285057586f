"""The training loss: Hungarian matching, denoising queries, and three terms for each prediction."""

from typing import NamedTuple

from torch import Tensor


class Target(NamedTuple):
    """The objects of one tile."""

    labels: Tensor  # (N,)
    boxes: Tensor  # (N, 4): cx, cy, w, h as fractions of the tile
