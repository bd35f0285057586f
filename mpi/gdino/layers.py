"""Small parts that the enhancer and the decoder share."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from mpi.gdino.fast.kernels import in_pieces

Insertions = Mapping[str, Tensor | float]  # p_i by the name of its point; 0 where there is none


def sinusoid(x: Tensor, dim: int, temperature: float = 10_000) -> Tensor:
    """(...) to (..., dim): channel 2k is sin(x / temperature^(2k / dim)), and 2k + 1 its cos."""
    angles = x[..., None] / temperature ** (torch.arange(0, dim, 2, device=x.device) / dim)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)


def logit(x: Tensor, eps: float) -> Tensor:
    """The inverse of the sigmoid. Unlike torch.logit, it clamps x and 1 - x separately."""
    return torch.log(x.clamp(eps, 1) / (1 - x).clamp(eps, 1))


class Attention(nn.MultiheadAttention):
    """torch's attention, batch first, on its fused kernel."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads, batch_first=True)

    def forward(  # type: ignore[override]
        self, query: Tensor, key: Tensor, value: Tensor, blocked: Tensor | None = None
    ) -> Tensor:
        return super().forward(query, key, value, attn_mask=blocked, need_weights=False)[0]


class FeedForward(nn.Module):
    """The FFN with its residual and norm."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)
        self.norm = nn.LayerNorm(width)

    def mlp(self, x: Tensor) -> Tensor:
        return self.down(self.up(x).relu_())

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x + in_pieces(self.mlp, x))  # equals self.mlp(x)
