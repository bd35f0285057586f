"""The feature enhancer: image and text read each other, and then each reads itself."""

import math

import torch
from torch import Tensor, nn

from mpi.gdino.config import Config
from mpi.gdino.deformable import DeformableAttention
from mpi.gdino.grid import Grid
from mpi.gdino.layers import Attention, FeedForward, Insertions, residual, sinusoid
from mpi.gdino.prompt import Prompt


class Fusion(nn.Module):
    """Cross-attention both ways, from one matrix of logits.

    There are thousands of image tokens and a few dozen text tokens. Matrix products associate, so
    every projection of the image is moved to the text's side, where it costs almost nothing.
    """

    def __init__(self, c: Config) -> None:
        super().__init__()
        self.heads, inner = c.heads // 2, c.hidden // 2  # h heads of e channels
        self.image_norm, self.text_norm = nn.LayerNorm(c.width), nn.LayerNorm(c.width)
        self.image_query, self.text_key = nn.Linear(c.width, inner), nn.Linear(c.width, inner)
        self.image_value, self.text_value = nn.Linear(c.width, inner), nn.Linear(c.width, inner)
        self.image_out, self.text_out = nn.Linear(inner, c.width), nn.Linear(inner, c.width)
        self.image_gamma = nn.Parameter(torch.full((c.width,), 1e-4))
        self.text_gamma = nn.Parameter(torch.full((c.width,), 1e-4))

    def forward(self, image: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
        def split(x: Tensor, dim: int) -> Tensor:
            return x.unflatten(dim, (self.heads, -1))

        image, text = self.image_norm(image), self.text_norm(text)  # the residuals start from these

        # (W x + b) . k = x . (W^T k) + b . k
        keys = split(self.text_key(text), 2)  # (B, T, h, e)
        keys = keys / math.sqrt(keys.shape[-1])
        folded = torch.einsum("bthe,hed->bhtd", keys, split(self.image_query.weight, 0))
        bias = torch.einsum("bthe,he->bht", keys, split(self.image_query.bias, 0))
        logits = split(folded.flatten(1, 2) @ image.mT, 1) + bias[..., None]  # (B, h, T, S)

        # The image reads the text: W (sum of a v) + b = sum of a (W v + b), as the a sum to 1
        values = split(self.text_value(text), 2)
        values = torch.einsum("bthe,dhe->bhtd", values, split(self.image_out.weight, 1))
        values = self.image_gamma * (values + self.image_out.bias / self.heads)  # heads share b
        from_text = logits.softmax(2).flatten(1, 2).mT @ values.flatten(1, 2)

        # The text reads the image: sum of a (W x + b) = W (sum of a x) + b
        pooled = split(logits.softmax(3).flatten(1, 2) @ image, 1)  # (B, h, T, D)
        values = torch.einsum("bhtd,hed->bthe", pooled, split(self.image_value.weight, 0))
        from_image = self.text_out(values.flatten(2) + self.image_value.bias)

        return residual(image, from_text), text + self.text_gamma * from_image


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
