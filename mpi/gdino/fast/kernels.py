"""A reader can skip this file: it changes how torch computes a layer, and not the result."""

import os
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrize

PIECE = 1024  # tokens
AMD = all(map(torch.cpu.get_capabilities().get, ["sse4a", "avx512_f"]))  # only AMD has the first
# Not cuDNN's: with a mask and a length of 64 modulo 128, its gradient can be NaN (pytorch #196678).
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def plain() -> bool:
    """With MPI_PLAIN=1 in the environment, the plain forms run in their place."""
    return os.environ.get("MPI_PLAIN") == "1"


def in_pieces(f: Any, x: torch.Tensor) -> torch.Tensor:
    """f(x), if f treats each token alone. A CPU is fastest on what fits its cache."""
    if plain() or not x.is_cpu:
        return f(x)
    results = [f(piece) for piece in x.flatten(0, -2).split(PIECE)]
    return torch.cat(results).unflatten(0, x.shape[:-1])


class AsConvolutions(torch.overrides.TorchFunctionMode):
    """A linear layer is a 1x1 convolution. torch gives that to oneDNN in place of MKL, which leaves
    half the rate of an AMD with AVX-512 unused. A mode holds only in the thread that enters it."""

    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if f is F.linear and len(args) == 3 and not torch.is_autocast_enabled("cpu"):
            x, W, bias = args
            large = min(W.shape) >= 96 and x.numel() >= 512 * W.shape[1]  # or nothing is gained
            if large and x.is_cpu and x.dtype == torch.float32:
                row = x.reshape(1, 1, -1, W.shape[1]).permute(0, 3, 1, 2)  # an image 1 px high
                # Dilation does nothing here, but without it torch avoids oneDNN on one thread.
                out = F.conv2d(row, W[..., None, None], bias, dilation=2)
                return out.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)
        return f(*args, **kwargs or {})


@contextmanager
def chosen_kernels() -> Any:
    # The choice of attention is global, so detection, which may run in threads, leaves it alone.
    attention = sdpa_kernel(ATTENTION) if torch.is_grad_enabled() else nullcontext()
    products = AsConvolutions() if AMD and not plain() else nullcontext()
    with attention, products, parametrize.cached():  # LoRA's W + B A is built once in a pass
        yield
