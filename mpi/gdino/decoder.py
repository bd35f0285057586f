"""The decoder: each query holds a box, reads the text and the image there, and moves the box."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import MLP

from mpi.gdino.config import Config
from mpi.gdino.deformable import DeformableAttention
from mpi.gdino.grid import Grid
from mpi.gdino.heads import Head
from mpi.gdino.layers import Attention, FeedForward, Insertions, logit, sinusoid


class Denoising(NamedTuple):
    """K more queries, which start from shaken true boxes. mpi/loss/denoising.py makes them."""

    labels: Tensor  # (B, K): rows of the label table; -1 in an unused slot
    boxes: Tensor  # (B, K, 4)
    answers: Tensor  # (B, K): for the loss, which true box each slot should find; -1 for none
    groups: int  # the K slots are this many copies of the boxes

    def queries(self, table: nn.Embedding) -> Tensor:
        return table(self.labels.clamp(min=0)) * (self.labels >= 0)[..., None]

    def blocked(self, Q: int) -> Tensor:
        """(Q + K, Q + K): a group gives the true boxes away, so no other query may attend to it."""
        numbers = torch.arange(1, self.groups + 1, device=self.labels.device)
        group = numbers.repeat_interleave(self.labels.shape[1] // self.groups)
        group = F.pad(group, (Q, 0))  # 0: the ordinary queries, which all may see
        return (group[:, None] != group) & (group > 0)


class Context(NamedTuple):
    """What every layer reads."""

    image: Tensor  # (B, S, D)
    text: Tensor  # (B, T, D)
    grid: Grid
    p: Insertions
    mask: Tensor | None  # (Q + K, Q + K), in training


class DecoderLayer(nn.Module):
    def __init__(self, c: Config, name: str) -> None:
        super().__init__()
        self.name = name
        self.self_attn, self.self_norm = Attention(c.width, c.heads), nn.LayerNorm(c.width)
        self.text_attn, self.text_norm = Attention(c.width, c.heads), nn.LayerNorm(c.width)
        self.image_attn, self.image_norm = DeformableAttention(c), nn.LayerNorm(c.width)
        self.ffn = FeedForward(c.width, c.hidden)

    def forward(self, query: Tensor, where: Tensor, boxes: Tensor, context: Context) -> Tensor:
        image, text, grid, p, mask = context
        # Queries are in order of score, so their index is no position: p goes on what they read.
        text = text + p[f"{self.name}.text"]  # MPI
        image = image + p[f"{self.name}.image"]  # MPI

        placed = query + where
        query = self.self_norm(query + self.self_attn(placed, placed, query, mask))
        query = self.text_norm(query + self.text_attn(query + where, text, text))
        query = self.image_norm(query + self.image_attn(query + where, boxes, image, grid))
        return self.ffn(query)


class Decoder(nn.Module):
    def __init__(self, c: Config) -> None:
        super().__init__()
        self.layers = nn.ModuleList(DecoderLayer(c, f"decoder.{i}") for i in range(6))
        self.heads = nn.ModuleList(Head(c.width) for _ in self.layers)
        self.box_embed = MLP(2 * c.width, [c.width, c.width])
        self.norm = nn.LayerNorm(c.width)

    def forward(self, query: Tensor, boxes: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """From queries (B, Q, D) and their boxes, every layer's logits and boxes."""
        all_logits, all_boxes = [], []
        head: Any
        for layer, head in zip(self.layers, self.heads, strict=True):
            fixed = boxes.detach()
            code = sinusoid(2 * math.pi * fixed, query.shape[-1] // 2)  # (B, Q, 4, D / 2)
            where = self.box_embed(code[:, :, [1, 0, 2, 3]].flatten(2))  # y comes first
            query = layer(query, where, fixed, context)

            # The head runs twice. The prediction starts from the attached boxes, so that its loss
            # also trains the layer before; the next layer's boxes skip the norm.
            normed = self.norm(query)
            all_logits.append(head.logits(normed, context.text))
            all_boxes.append(head.boxes(normed, logit(boxes, 1e-5)))
            boxes = head.boxes(query, logit(fixed, 1e-3))
        return torch.stack(all_logits), torch.stack(all_boxes)
