"""The paper's method: a multi-head positional (MHP) encoder that makes one p_i for each point.

The detector adds them to its latent features, h'_i = h_i + p_i (Eq. 1), on the lines marked MPI.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpi.errors import refuse
from mpi.gdino.fast.kernels import in_pieces
from mpi.gdino.layers import sinusoid

POINTS = (  # a point is on the image's tokens unless it is "bert" or ends in "text"
    "bert",
    "swin",
    *(f"enhancer.{layer}.{side}" for layer in range(6) for side in ("text", "image")),
    *(f"decoder.{layer}.{side}" for layer in range(6) for side in ("text", "image")),
)
GROUPS = {
    "all": POINTS,
    "input": ("bert", "swin"),  # this and the next two are Table II's
    "enhancer": tuple(point for point in POINTS if point.startswith("enhancer")),
    "decoder": tuple(point for point in POINTS if point.startswith("decoder")),
    "text": tuple(point for point in POINTS if point.endswith(("bert", "text"))),
    "image": tuple(point for point in POINTS if not point.endswith(("bert", "text"))),
}


def select_points(names: Sequence[str]) -> list[str]:
    """Expand group names, and put the points in the model's order."""
    chosen = {point for name in names for point in GROUPS.get(name, [name])}
    advice = f"use {', '.join(GROUPS)}, or names such as bert, swin and decoder.5.image"
    for point in sorted(chosen):
        refuse(point not in POINTS, f"unknown point {point!r}: {advice}")
    return [point for point in POINTS if point in chosen]


class SwiGLU(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.gate = nn.Linear(dim, dim)
        self.value = nn.Linear(dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(self.gate(x)) * self.value(x)


def tiny_mlp(dim: int, width: int) -> nn.Sequential:
    """One head. Projecting before the mixer is our reading: it gives Table III's counts."""
    projection = nn.Linear(dim, width)
    nn.init.zeros_(projection.weight)  # p_i starts at 0, so step 0 is the zero-shot model
    nn.init.zeros_(projection.bias)
    return nn.Sequential(
        *(nn.Linear(dim, dim), nn.LayerNorm(dim), SwiGLU(dim)),
        *(nn.Linear(dim, dim), nn.LayerNorm(dim), SwiGLU(dim)),
        projection,
    )


class MHPEncoder(nn.Module):
    """Sinusoids, then M tiny MLPs, then a mixer. It never sees the image or the words."""

    def __init__(self, heads: int = 12, points: Sequence[str] = POINTS, width: int = 256) -> None:
        super().__init__()
        self.points = select_points(points)
        self.dim = width // 4  # D = 64 at full size
        self.heads = nn.ModuleList(tiny_mlp(self.dim, width) for _ in range(heads))
        self.mixer = nn.Parameter(torch.randn(len(self.points), heads) / heads**0.5)  # A: (N, M)

    def forward(self, text_tokens: int, *image_tokens: int) -> dict[str, Tensor]:
        """Each p_i by name, (tokens, width), given the tokens in the text and at each level."""
        text, image = self.code(text_tokens), self.code(sum(image_tokens))
        return self.embed("text", text) | self.embed("image", image)

    def code(self, L: int) -> Tensor:
        return sinusoid(torch.arange(L, device=self.mixer.device), self.dim)  # Eq. (2): (L, D)

    def embed(self, side: str, e: Tensor) -> dict[str, Tensor]:
        points = [point for point in self.points if point in GROUPS[side]]
        A = self.mixer[[self.points.index(point) for point in points]]  # (points, M)

        def mix(e: Tensor) -> Tensor:
            heads = torch.stack([mlp(e) for mlp in self.heads])  # (M, L, width)
            p = A @ heads.flatten(1)  # Eq. (3): p_i is the sum over j of A_ij heads[j]
            return p.unflatten(1, heads.shape[1:]).transpose(0, 1)  # (L, points, width)

        p = in_pieces(mix, e)  # equals mix(e)
        return dict(zip(points, p.unbind(1), strict=True))


def encoder_for(model: Any) -> MHPEncoder:
    return MHPEncoder(model.tuning.heads, model.tuning.points, model.config.width)
