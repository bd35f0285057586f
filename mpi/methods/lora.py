"""Low-rank changes to the frozen weights, in MPI's budget. The paper does not try these.

Both change a weight, not its layer's output, because fusion uses its weights bare.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from mpi.mhp import POINTS, MHPEncoder


class LoRA(nn.Module):
    """W + B A. B starts at zero, so step 0 is the zero-shot model."""

    def __init__(self, W: Tensor, rank: int) -> None:
        super().__init__()
        outputs, inputs = W.shape
        self.A = nn.Parameter(torch.randn(rank, inputs, device=W.device) / inputs**0.5)
        self.B = nn.Parameter(W.new_zeros(outputs, rank))

    def forward(self, W: Tensor) -> Tensor:
        return W + self.B @ self.A


class HashedLoRA(nn.Module):
    """LoRA in which each entry of A and B is read from a random place in one shared pool.

    Only the pool is trained, so a higher rank or another layer costs no parameters.
    """

    def __init__(self, W: Tensor, rank: int, pool: Tensor, rng: np.random.RandomState) -> None:
        super().__init__()
        outputs, inputs = W.flatten(1).shape
        self.pool, self.rank = pool, rank
        self.start = nn.Buffer(W.new_tensor(rng.randn(inputs, rank) / inputs**0.5))
        places = rng.randint(len(pool), size=(inputs + outputs) * rank)
        self.places = nn.Buffer(torch.tensor(places, device=W.device))

    def forward(self, W: Tensor) -> Tensor:
        rows = self.pool.index_select(0, self.places).view(-1, self.rank)
        A, B = (self.start + rows[: -len(W)]).T, rows[-len(W) :]
        return W + (B @ A).view_as(W) / self.rank**0.5


def default_rank(method: str, width: int) -> int:
    """LoRA's is the highest that trains no more than MPI does: 3 at full size, and 1 for nano."""
    return max(1, width // 80) * (4 if "hashed-lora" in method else 1)


def matrices(model: nn.Module, *parts: str) -> list[tuple[nn.Module, str, nn.Parameter]]:
    """Each frozen weight matrix or kernel in these parts, with its layer and its name there."""
    found = []
    for name, W in sorted(model.named_parameters()):
        if (
            name.startswith(parts)
            and name.endswith("weight")
            and W.dim() > 1
            and not W.requires_grad
        ):
            layer, _, weight = name.rpartition(".")
            found.append((model.get_submodule(layer), weight, W))
    return found


def add_lora(model: Any) -> None:
    for layer, weight, W in matrices(model, "enhancer", "decoder.layers"):
        register_parametrization(layer, weight, LoRA(W, model.tuning.rank))


def add_hashed_lora(model: Any) -> None:
    paper = MHPEncoder(12, POINTS[:26], model.config.width)  # a 27th point must not change the pool
    budget = sum(x.numel() for x in paper.parameters())
    model.pool = pool = nn.Parameter(torch.zeros(budget, device=model.device))
    rng = np.random.RandomState(0)  # NumPy never changes this stream, so files hold only the pool
    for layer, weight, W in matrices(model, "swin", "neck", "enhancer", "selection", "decoder"):
        register_parametrization(layer, weight, HashedLoRA(W, model.tuning.rank, pool, rng))
