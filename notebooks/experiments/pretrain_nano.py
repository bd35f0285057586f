"""Rebuild mpi/weights/nano.safetensors: a small detector that has seen only large objects.

    python -m notebooks.experiments.pretrain_nano

The work is in runs/nano. Run the command again to resume it.
"""

import math
import unicodedata
from dataclasses import asdict
from pathlib import Path

import torch
from torch import nn

import train
from mpi.data.scenes import LARGE, SPRITES, write_scenes
from mpi.files import read_tensors, write_tensors
from mpi.gdino.config import Config
from mpi.gdino.deformable import DeformableAttention
from mpi.gdino.heads import Head
from mpi.gdino.model import GroundingDINO
from mpi.weights.sources import NANO

# Whole words for the nine classes, and single letters (Latin, Greek, Cyrillic) to spell any other.
WORDS = list(dict.fromkeys(word for name in SPRITES for word in name.split("-")))
LETTERS = [
    c
    for c in map(chr, range(33, 0x460))
    if c.isprintable() and c == unicodedata.normalize("NFD", c.lower()) and (c.isalpha() or c < "ÿ")
]
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *LETTERS]
TOKENS += [f"##{c}" for c in LETTERS if c.isalnum()]
VOCABULARY = {token: i for i, token in enumerate(TOKENS)}
CONFIG = Config(
    swin_width=24,
    swin_depths=(1, 2, 2, 1),
    swin_heads=1,
    window=4,
    vocabulary=len(TOKENS),
    bert_width=32,
    bert_layers=2,
    bert_heads=2,
    width=64,
    heads=4,
    hidden=128,
    queries=50,
    denoising=16,
    tile=128,
)


def untrained() -> GroundingDINO:
    """Deformable DETR's start: boxes stay where they are, and each head looks its own way."""
    torch.manual_seed(0)
    model = GroundingDINO(CONFIG, VOCABULARY).requires_grad_(False)
    for module in model.modules():
        if isinstance(module, Head):
            nn.init.zeros_(module.mlp[6].weight)
            nn.init.zeros_(module.mlp[6].bias)
        if isinstance(module, DeformableAttention):
            for x in (module.offsets.weight, module.weights.weight, module.weights.bias):
                nn.init.zeros_(x)
            angle = 2 * math.pi * torch.arange(module.heads) / module.heads
            direction = torch.stack([angle.cos(), angle.sin()], dim=1)[:, None, None]
            distance = torch.arange(1, module.points + 1)[:, None]
            module.offsets.bias.copy_(
                (direction * distance).repeat(1, module.levels, 1, 1).flatten()
            )
    return model


if __name__ == "__main__":
    work, about = Path("runs/nano"), {"config": asdict(CONFIG), "vocabulary": VOCABULARY}
    scenes = write_scenes(work / "scenes", {"train": 16000, "val": 150}, LARGE, width=CONFIG.tile)
    write_tensors(work / "untrained.safetensors", untrained().state_dict(), about)
    train.main(
        f"--data {scenes} --weights {work}/untrained.safetensors --method full --lr 1e-3 "
        f"--tile 128 --batch-size 8 --max-steps 4000 --out {work}/full --resume".split(),
        scoring=False,
    )
    weights = read_tensors(work / "full/tuned.safetensors")
    write_tensors(NANO, {name: x.half() for name, x in weights.items()}, about)
