"""Small parts that the enhancer and the decoder share."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

Insertions = Mapping[str, Tensor | float]  # p_i by the name of its point; 0 where there is none
PIECE = 1024  # tokens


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

    def forward(self, x: Tensor) -> Tensor:
        parts = [residual(h, self.down(relu(self.up(h)))) for h in pieces(x.flatten(0, 1))]
        return self.norm(torch.cat(parts)).view_as(x)


def pieces(tokens: Tensor) -> tuple[Tensor, ...]:
    """A CPU is fastest on what fits its cache, and a GPU on everything at once."""
    return tokens.split(PIECE) if tokens.is_cpu else (tokens,)


def residual(x: Tensor, update: Tensor) -> Tensor:
    """x + update in the precision of x, written over the update to save a tensor."""
    return update.to(x.dtype).add_(x)


def relu(x: Tensor) -> Tensor:
    return ReLU.apply(x) if x.requires_grad else x.relu_()


class ReLU(torch.autograd.Function):
    """In place. For the backward pass, F.relu keeps 32 bits of each value; this keeps one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        bits = 1 << torch.arange(8, dtype=torch.uint8, device=x.device)[:, None]
        positive = x.relu_().bool().view(torch.uint8).view(8, -1)  # a column becomes one byte
        ctx.mark_dirty(x)
        ctx.save_for_backward(positive.mul_(bits).sum(0, dtype=torch.uint8), bits)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        packed, bits = ctx.saved_tensors
        return (packed & bits).clamp_(max=1).view_as(grad).to(grad.dtype).mul_(grad)
