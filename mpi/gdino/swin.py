"""The image encoder: timm's Swin blocks, arranged as in mmdetection, and the neck."""

import torch
import torch.nn.functional as F
from timm.layers import PatchEmbed
from timm.models import swin_transformer as timm_swin
from torch import Tensor, nn

from mpi.gdino.config import Config
from mpi.gdino.fast.kernels import in_pieces


class Block(timm_swin.SwinTransformerBlock):
    """Self-attention within square windows. Odd blocks shift them, to join their neighbours."""

    def __init__(self, width: int, heads: int, window: int, odd: bool) -> None:
        super().__init__(
            width,
            input_resolution=(window, window),
            num_heads=heads,
            window_size=window,
            shift_size=window // 2 if odd else 0,
            always_partition=True,
            dynamic_mask=True,
        )
        self.attn.fused_attn = True  # type: ignore[misc]  # torch's kernel, not timm's default

    def forward(self, x: Tensor) -> Tensor:
        """x: (B, h, w, channels)."""
        (_, h, w, _), window, shift = x.shape, self.window_size, self.shift_size
        # The released weights were trained to pad and then shift. timm's own forward would shift
        # and then pad, which puts other tokens in each window and raises no error.
        y = F.pad(self.norm1(x), (0, 0, 0, -w % window[1], 0, -h % window[0]))
        y = y.roll((-shift[0], -shift[1]), dims=(1, 2))
        windows = timm_swin.window_partition(y, window).flatten(1, 2)  # (windows, tokens, channels)
        windows = self.attn(windows, self.get_attn_mask(y))  # the mask parts what the roll joined
        y = timm_swin.window_reverse(windows, window, *y.shape[1:3]).roll(shift, dims=(1, 2))
        x = x + y[:, :h, :w]
        return x + in_pieces(self.mlp, self.norm2(x))  # equals self.mlp(...)


class Swin(nn.Module):
    def __init__(self, c: Config) -> None:
        super().__init__()
        widths = [c.swin_width * 2**i for i in range(4)]
        self.patches = PatchEmbed(
            None, 4, 3, widths[0], nn.LayerNorm, output_fmt="NHWC", dynamic_img_pad=True
        )
        self.stages = nn.ModuleList(
            nn.Sequential(
                *(Block(widths[i], c.swin_heads * 2**i, c.window, j % 2 == 1) for j in range(depth))
            )
            for i, depth in enumerate(c.swin_depths)
        )
        self.merges = nn.ModuleList(timm_swin.PatchMerging(width) for width in widths[:-1])
        self.norms = nn.ModuleDict(
            {str(i): nn.LayerNorm(widths[i]) for i in range(c.first_stage, 4)}
        )

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """(B, 3, H, W) to one (B, channels, h, w) map for each stage in use."""
        x, maps = self.patches(pixels), []
        for i, stage in enumerate(self.stages):
            x = stage(self.merges[i - 1](x) if i else x)
            if str(i) in self.norms:
                maps.append(self.norms[str(i)](x).permute(0, 3, 1, 2))
        return maps


class Neck(nn.ModuleList):
    """Brings every map to the detector's width, and halves the last one for an extra level."""

    def __init__(self, c: Config) -> None:
        convs = [nn.Conv2d(c.swin_width * 2**i, c.width, 1) for i in range(c.first_stage, 4)]
        convs.append(nn.Conv2d(c.swin_width * 8, c.width, 3, stride=2, padding=1))
        super().__init__(nn.Sequential(conv, nn.GroupNorm(c.width // 8, c.width)) for conv in convs)

    def forward(self, maps: list[Tensor]) -> Tensor:
        levels = [level(x) for level, x in zip(self, [*maps, maps[-1]], strict=True)]
        return torch.cat([x.flatten(2).mT for x in levels], dim=1).float()  # (B, S, D)
