"""The methods that MPI is compared with. Each adds itself to a frozen detector from outside.

CoOp, VPT and adapters are the paper's baselines. The bias, the 2-D code and LoRA are ours.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from mpi.gdino.grid import Grid
from mpi.gdino.layers import sinusoid
from mpi.mhp import GROUPS, POINTS, MHPEncoder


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

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.points, c, T = model.tuning.points, model.config, len(model.prompt().ids)
        rows = [len(c.strides) if point in GROUPS["image"] else T for point in self.points]
        self.vectors = nn.ParameterList(torch.zeros(n, c.width) for n in rows)

    def forward(self, text_tokens: int, *image_tokens: int) -> dict[str, Tensor]:
        level = torch.repeat_interleave(torch.tensor(image_tokens)).to(self.vectors[0].device)
        p = dict(zip(self.points, self.vectors, strict=True))
        return p | {point: F.embedding(level, p[point]) for point in p if point in GROUPS["image"]}


class GridEncoder(MHPEncoder):
    """MPI with a 2-D code: an image token's e gives its x, y and level, and not its index."""

    def __init__(self, model: Any) -> None:
        super().__init__(model.tuning.heads, model.tuning.points, model.config.width)
        grid = Grid(model.tuning.tiling.shown[::-1], model.config.strides, model.device)
        each = (self.dim - len(grid.shapes)) // 4 * 2  # channels for x and for y: 6 in nano
        xy = sinusoid(8 * torch.pi * grid.centres, each, temperature=64).flatten(1)
        self.e = nn.Buffer(torch.cat([xy, F.one_hot(grid.level, self.dim - 2 * each)], dim=1))

    def forward(self, text_tokens: int, *image_tokens: int) -> dict[str, Tensor]:
        return self.embed("text", self.code(text_tokens)) | self.embed("image", self.e)


def add_coop(model: Any) -> None:
    model.bert = CoOp(model.bert)


def add_vpt(model: Any) -> None:
    for block in [block for stage in model.swin.stages for block in stage]:
        block.attn = VPT(block.attn)


def add_adapters(model: Any) -> None:
    for layer in model.decoder.layers:
        layer.self_attn = Adapter(layer.self_attn, model.config.width)
        layer.ffn.down = Adapter(layer.ffn.down, model.config.width)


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


def matrices(model: nn.Module, *parts: str) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    """Each frozen weight matrix or kernel in these parts, with its layer and its name there."""
    for name, W in sorted(model.named_parameters()):
        layer, _, weight = name.rpartition(".")
        if layer.startswith(parts) and "weight" in weight and W.dim() > 1 and not W.requires_grad:
            yield model.get_submodule(layer), weight, W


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
