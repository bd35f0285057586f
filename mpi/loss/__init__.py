"""The training loss. Each query is first told which true box it answers for, if any: by matching,
or by how a denoising query was made. Then it pays three terms. Start at terms.py."""

from typing import NamedTuple

from torch import Tensor


class Target(NamedTuple):
    """The objects of one image."""

    labels: Tensor  # (N,)
    boxes: Tensor  # (N, 4): cx, cy, w, h as fractions of the image
