"""The sizes of a detector."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

LABELS = 256  # rows of the denoising queries' label table, whatever the number of classes


@dataclass(frozen=True)
class Config:
    """The defaults are the sizes of the released Swin-T model."""

    swin_width: int = 96
    swin_depths: Sequence[int] = (2, 2, 6, 2)
    swin_heads: int = 3  # width and heads double at each stage
    window: int = 7
    first_stage: int = 1  # the finest Swin stage in use; stage i has stride 4 * 2^i
    vocabulary: int = 30522
    bert_width: int = 768
    bert_layers: int = 12
    bert_heads: int = 12
    width: int = 256
    heads: int = 8  # fusion and the enhancer's text layers have half as many
    hidden: int = 2048  # and half of this
    queries: int = 900
    denoising: int = 100  # noised copies of an image's boxes in training, of each sign
    tile: int = 800  # the short side of the inputs that the weights were trained on
    long_side: int = 0  # and their longest long side; 0 if they were all square

    @property
    def strides(self) -> list[int]:
        """Pixels per cell at each level: the Swin stages in use, then one more."""
        return [4 * 2**stage for stage in range(self.first_stage, 5)]


TINY = Config(long_side=1333)
BASE = replace(TINY, swin_width=128, swin_depths=(2, 2, 18, 2), swin_heads=4, window=12)
LARGE = replace(BASE, swin_width=192, swin_heads=6, first_stage=0)
