"""A reader can skip this file: a linear layer equals a 1x1 convolution over its tokens.

On a CPU, torch sends the first to Intel's MKL and the second to oneDNN. Only oneDNN uses the
widest instructions of AMD's processors, where it is up to twice as fast.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

GAINS = torch.cpu.get_capabilities().get("sse4a", False)  # which only AMD's processors have


class AsConvolutions(TorchFunctionMode):
    """It holds only in the thread that enters it, and until that leaves."""

    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (linear if f is F.linear else f)(*args, **kwargs or {})


def linear(x: Tensor, W: Tensor, bias: Tensor | None = None) -> Tensor:
    large = min(W.shape) >= 96 and x.numel() >= 512 * W.shape[1]  # on less, nothing is gained
    if not (large and x.is_cpu and x.dtype == torch.float32) or torch.is_autocast_enabled("cpu"):
        return F.linear(x, W, bias)
    row = x.reshape(1, 1, -1, W.shape[1]).permute(0, 3, 1, 2)  # an image 1 px high, channels last
    # Dilation does nothing to a 1x1 kernel, but without it torch avoids oneDNN on one thread.
    out = F.conv2d(row, W[..., None, None], bias, dilation=2)
    return out.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)
