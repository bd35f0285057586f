"""The feature enhancer: image and text read each other, and then each reads itself."""

import math

import torch
from torch import Tensor, nn

from mpi.gdino.config import Config
from mpi.gdino.deformable import DeformableAttention
from mpi.gdino.fast.fusion import fast_attend
from mpi.gdino.fast.kernels import plain
from mpi.gdino.grid import Grid
from mpi.gdino.layers import Attention, FeedForward, Insertions, sinusoid
from mpi.gdino.prompt import Prompt


class Fusion(nn.Module):
    """Cross-attention both ways, from one matrix of logits."""

    def __init__(self, c: Config) -> None:
        super().__init__()
        self.heads, inner = c.heads // 2, c.hidden // 2  # h heads of e channels
        self.image_norm, self.text_norm = nn.LayerNorm(c.width), nn.LayerNorm(c.width)
        self.image_query, self.text_key = nn.Linear(c.width, inner), nn.Linear(c.width, inner)
        self.image_value, self.text_value = nn.Linear(c.width, inner), nn.Linear(c.width, inner)
        self.image_out, self.text_out = nn.Linear(inner, c.width), nn.Linear(inner, c.width)
        self.image_gamma = nn.Parameter(torch.full((c.width,), 1e-4))
        self.text_gamma = nn.Parameter(torch.full((c.width,), 1e-4))

    def attend(self, image: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
        """What the image takes from the text, (B, S, D), and the text from the image, (B, T, D)."""

        def split(x: Tensor) -> Tensor:  # (B, tokens, h * e) to (B, h, tokens, e)
            return x.unflatten(2, (self.heads, -1)).transpose(1, 2)

        q, k = split(self.image_query(image)), split(self.text_key(text))
        logits = q @ k.mT / math.sqrt(k.shape[-1])  # (B, h, S, T)
        from_text = logits.softmax(3) @ split(self.text_value(text))
        from_image = logits.mT.softmax(3) @ split(self.image_value(image))
        return (
            self.image_gamma * self.image_out(from_text.transpose(1, 2).flatten(2)),
            self.text_gamma * self.text_out(from_image.transpose(1, 2).flatten(2)),
        )

    def forward(self, image: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
        image, text = self.image_norm(image), self.text_norm(text)  # the residuals start from these
        attend = Fusion.attend if plain() else fast_attend  # they are equal
        from_text, from_image = attend(self, image, text)
        return image + from_text, text + from_image


class EnhancerLayer(nn.Module):
    def __init__(self, c: Config, name: str) -> None:
        super().__init__()
        self.name = name
        self.fusion = Fusion(c)
        self.text_attn = Attention(c.width, c.heads // 2)
        self.text_norm = nn.LayerNorm(c.width)
        self.text_ffn = FeedForward(c.width, c.hidden // 2)
        self.image_attn = DeformableAttention(c)
        self.image_norm = nn.LayerNorm(c.width)
        self.image_ffn = FeedForward(c.width, c.hidden)

    def forward(
        self, image: Tensor, text: Tensor, where: Tensor, grid: Grid, prompt: Prompt, p: Insertions
    ) -> tuple[Tensor, Tensor]:
        """image: (B, S, D). text: (B, T, D). where: (S, D), the image tokens' position code."""
        image, text = self.fusion(image, text)

        placed = text + sinusoid(2 * math.pi * prompt.positions, text.shape[-1])
        text = self.text_norm(text + self.text_attn(placed, placed, text, prompt.blocked))
        text = text + p[f"{self.name}.text"]  # MPI

        image = self.image_norm(image + self.image_attn(image + where, grid.centres, image, grid))
        image = image + p[f"{self.name}.image"]  # MPI

        return self.image_ffn(image), self.text_ffn(text)
