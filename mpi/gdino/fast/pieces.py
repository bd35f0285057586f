"""A reader can skip this file: `in_pieces(f, x)` equals `f(x)`, if f treats each token alone."""

from collections.abc import Callable

import torch
from torch import Tensor

from mpi.gdino.fast import plain

PIECE = 1024  # tokens


def in_pieces(f: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A CPU is fastest on what fits its cache, and a GPU on everything at once."""
    if plain() or not x.is_cpu:
        return f(x)
    results = [f(piece) for piece in x.flatten(0, -2).split(PIECE)]
    return torch.cat(results).unflatten(0, x.shape[:-1])
