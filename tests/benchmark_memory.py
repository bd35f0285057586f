"""The GPU memory that training needs for tiles of 1333x800, by model, method and precision.

python tests/benchmark_memory.py
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import numpy as np
import torch
from helpers import CLASSES, IDS

import mpi
from mpi import devices
from mpi.data.batches import Batch
from mpi.detector import Detector
from mpi.gdino.config import BASE, LARGE, TINY
from mpi.loss.matching import Target
from mpi.loss.terms import loss_terms
from mpi.run.step import parts

METHODS = ["mpi", "lora", "hashed-lora", "full"]


def gigabytes(model, tiles, precision):
    """At the peak of a step that takes this many tiles at once, with the optimizer's moments."""
    target = Target(torch.arange(9), torch.tensor([[0.5, 0.5, 0.1, 0.1]]).repeat(9, 1))
    pixels = np.random.default_rng(0).integers(256, size=(tiles, 800, 1333, 3), dtype=np.uint8)
    batch = Batch([target] * tiles, dict(enumerate(pixels)), (800, 1333), 0)
    optimizer = torch.optim.AdamW(model.trained().values(), lr=0, fused=True)
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        [(pixels, targets, denoising)], prompt = parts(batch, model, tiles), model.prompt()
        with devices.autocast(model.device, precision):
            out = model(pixels, prompt, denoising=denoising)
        loss_terms(out, targets, prompt.class_tokens, denoising, targets).sum().backward()
        optimizer.step()
    return torch.cuda.max_memory_allocated() / 1e9


def cell(config, method, classes=CLASSES):
    """For the first tile and for each further one: in bf16, and in fp32."""
    model = Detector(config, IDS | {f"word{i}": i for i in range(200, 330)})
    mpi.adapt(model, classes, method)
    model.cuda()
    peaks = [[gigabytes(model, tiles, x) for tiles in (1, 2)] for x in ("bf16", "fp32")]
    return " / ".join(f"{one:.1f} + {two - one:.1f}" for one, two in peaks)


if __name__ == "__main__":
    print(f"| {torch.cuda.get_device_name()} | {' | '.join(METHODS)} |\n" + "|---" * 5 + "|")
    for name, config in {"Swin-T": TINY, "Swin-B": BASE, "Swin-L": LARGE}.items():
        print(f"| {name} | {' | '.join(cell(config, x) for x in METHODS)} |", flush=True)
    print(
        "Swin-T and mpi, with 256 tokens:", cell(TINY, "mpi", [f"word{i}" for i in range(200, 327)])
    )
