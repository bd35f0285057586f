"""Faster forms of the detector's layers. A reader can skip them: each equals a plain form."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrize

from mpi.gdino.fast import products

# Not cuDNN's: with a mask and a length of 64 modulo 128, its gradient can be NaN (pytorch #196678).
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def plain() -> bool:
    """With MPI_PLAIN=1 in the environment, the plain forms run in their place."""
    return os.environ.get("MPI_PLAIN") == "1"


@contextmanager
def chosen_kernels() -> Iterator[None]:
    # The choice is global, so detection, which may run in threads, leaves it alone.
    attention = sdpa_kernel(ATTENTION) if torch.is_grad_enabled() else nullcontext()
    route = products.AsConvolutions() if products.GAINS and not plain() else nullcontext()
    with attention, route, parametrize.cached():  # LoRA's W + B A is built once in a pass
        yield
