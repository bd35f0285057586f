"""The methods that MPI is compared with. Each adds itself to a frozen detector from outside.

CoOp, VPT and adapters are the paper's baselines. The per-level bias and LoRA are our additions.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpi.mhp import GROUPS


class CoOp(nn.Module):
    """BERT with learned context vectors, which every class's words attend to."""

    def __init__(self, bert: Any, vectors: int = 16) -> None:
        super().__init__()
        self.bert = bert
        self.context = nn.Parameter(0.02 * torch.randn(1, vectors, bert.config.hidden_size))

    def forward(self, ids: Tensor, mask: Tensor, position_ids: Tensor) -> Any:
        n = self.context.shape[1]
        words = torch.cat([self.context, self.bert.get_input_embeddings()(ids)], dim=1)
        positions = torch.cat([torch.arange(n, device=ids.device)[None], position_ids], dim=1)
        mask = F.pad(mask, (0, 0, n, 0), value=-torch.inf)  # the context cannot see the words,
        mask = F.pad(mask, (n, 0))  # but all see the context
        out = self.bert(inputs_embeds=words, attention_mask=mask, position_ids=positions)
        out.last_hidden_state = out.last_hidden_state[:, n:]
        return out


class VPT(nn.Module):
    """A Swin block's attention with learned prompt tokens, which every window attends to."""

    def __init__(self, attn: Any, tokens: int = 2) -> None:
        super().__init__()
        self.attn = attn
        self.prompts = nn.Parameter(0.02 * torch.randn(tokens, attn.dim))

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """x: (B * windows, N, channels). mask: (windows, N, N), in a shifted block."""
        table, index = self.attn.relative_position_bias_table, self.attn.relative_position_index
        bias = table[index].permute(2, 0, 1).contiguous()[None]  # (1, heads, N, N)
        if mask is not None:
            bias = bias + mask.repeat(len(x) // len(mask), 1, 1)[:, None]
        qkv = self.attn.qkv(torch.cat([x, self.prompts.expand(len(x), -1, -1)], dim=1))
        q, k, v = qkv.unflatten(2, (3, self.attn.num_heads, -1)).permute(2, 0, 3, 1, 4)
        bias = F.pad(bias, (0, len(self.prompts)))  # a prompt has no place in the window
        read = F.scaled_dot_product_attention(q[:, :, : x.shape[1]], k, v, bias)
        return self.attn.proj(read.transpose(1, 2).flatten(2))


class Adapter(nn.Module):
    """A layer followed by a residual bottleneck."""

    def __init__(self, layer: nn.Module, width: int) -> None:
        super().__init__()
        self.layer, norm = layer, nn.LayerNorm(width)
        nn.init.zeros_(norm.weight)  # so step 0 is the zero-shot model
        down, up = nn.Linear(width, width // 2), nn.Linear(width // 2, width)
        self.bottleneck = nn.Sequential(down, nn.ReLU(), up, norm)

    def forward(self, *inputs: Any) -> Tensor:
        x = self.layer(*inputs)
        return x + self.bottleneck(x)


class Bias(nn.Module):
    """MPI without position: p_i is one vector for each text token, or for each feature level."""

    def __init__(self, points: list[str], text_tokens: int, levels: int, width: int) -> None:
        super().__init__()
        self.points = points
        rows = [levels if point in GROUPS["image"] else text_tokens for point in points]
        self.vectors = nn.ParameterList(torch.zeros(n, width) for n in rows)

    def forward(self, text_tokens: int, *image_tokens: int) -> dict[str, Tensor]:
        level = torch.repeat_interleave(torch.tensor(image_tokens)).to(self.vectors[0].device)
        pairs = zip(self.points, self.vectors, strict=True)
        return {
            point: F.embedding(level, x) if point in GROUPS["image"] else x for point, x in pairs
        }


def add_coop(model: Any) -> None:
    model.bert = CoOp(model.bert)


def add_vpt(model: Any) -> None:
    for stage in model.swin.stages:
        for block in stage:
            block.attn = VPT(block.attn)


def add_adapters(model: Any) -> None:
    for layer in model.decoder.layers:
        layer.self_attn = Adapter(layer.self_attn, model.config.width)
        layer.ffn.down = Adapter(layer.ffn.down, model.config.width)


def add_bias(model: Any) -> None:
    """It takes the MHP encoder's place."""
    c = model.config
    model.mhp = Bias(model.tuning.points, len(model.prompt().ids), len(c.strides), c.width)
