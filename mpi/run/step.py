"""What a run does at each step. Its plan follows from the settings, so a resumed run does the same.
Its batch goes in parts that fit in memory, whose gradients add up to those of the whole."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from mpi import devices
from mpi.data.batches import Batch, Batches
from mpi.data.dataset import Dataset
from mpi.data.images import normalise
from mpi.detector import Detector
from mpi.errors import refuse
from mpi.gdino.decoder import Denoising
from mpi.gdino.prompt import Prompt
from mpi.loss.denoising import shake
from mpi.loss.matching import Target
from mpi.methods.table import default_rate
from mpi.settings import TrainSettings


class Plan:
    def __init__(self, s: TrainSettings, model: Detector, batches: Batches, val: Dataset) -> None:
        change = f"the data was {s.digest}, and is now {(digest := batches.data.digest())}"
        refuse(not digest.startswith(s.digest), f"cannot resume {s.out}: {change}")
        self.steps, self.per_epoch = s.max_steps or s.epochs * batches.per_epoch, batches.per_epoch
        self.peak = s.lr or default_rate(s.method, model.config.width, self.steps)
        self.warm_up = max(1, self.steps // 10) if batches.tiling.protocol.warm_up else 1
        # With these filled in, no default can change under a stopped run.
        chosen = {"max_steps": self.steps, "lr": self.peak, "digest": digest}
        chosen |= {"points": model.tuning.points, "rank": model.tuning.rank}
        self.settings = s.model_copy(update=chosen)
        size, words = batches.tiling.shown, len(model.prompt().ids)
        self.micro_batch = s.micro_batch or devices.micro_batch(model, size, words, s.precision)

        # The checks may take a tenth of the run. That is counted in tiles, not by the clock.
        # Training on a tile costs at least 1.5 detections.
        sizes = [photo.size for photo in val.subset(20).photos if all(photo.size)]
        each = np.mean([len(batches.tiling.windows(*size)) for size in sizes] or [1])
        tiles = self.steps * len(batches.tiles) // batches.per_epoch
        images = (1.5 * tiles / each + 2 * len(val.photos)) / 11  # the report scores each twice
        checks = min(max(2, math.isqrt(int(images))), 21)
        self.checks = np.linspace(0, self.steps, checks).round().tolist() if s.scoring else []
        labelled = [i for i, photo in enumerate(val.photos) if not photo.ignored.all()]
        self.subset = (val.take(labelled) if labelled else val).subset(max(1, int(images / checks)))

    def rate(self, step: int) -> float:
        """Steps count from 1. The rate rises along a line, and falls along a cosine."""
        rise = min(1, step / self.warm_up)
        fall = (1 + math.cos(math.pi * (step - 1) / self.steps)) / 2
        return self.peak * rise * fall

    def saves(self, step: int) -> bool:
        return step in self.checks or step == self.steps or step % self.per_epoch == 0


def parts(batch: Batch, model: Detector, micro_batch: int | None = None) -> Iterator[tuple]:
    """The pixels, targets and denoising queries of a few tiles at a time, on the model's device."""
    # The boxes are shaken for the whole batch, so that splitting it changes nothing.
    rng = torch.Generator().manual_seed(batch.seed)
    *slots, groups = shake(batch.targets, model.config.denoising, rng)
    device, count = model.device, micro_batch or devices.micro_batch(model, batch.size)
    for start in range(0, len(batch.pixels), count):
        own = list(batch.pixels)[start : start + count]
        targets = [Target(*(x.to(device) for x in batch.targets[i])) for i in own]
        denoising = Denoising._make([*(x[own].to(device) for x in slots), groups])
        yield normalise([batch.pixels[i] for i in own], device), targets, denoising


class Shared:
    """The prompt and p, cut from the networks that made them. Every part adds to their gradients,
    and those then go back through the networks once."""

    def __init__(self, prompt: Prompt, p: dict[str, torch.Tensor]) -> None:
        self.prompt = prompt._replace(text=prompt.text.detach())
        self.p = {point: p_i.detach() for point, p_i in p.items()}
        pairs = zip([prompt.text, *p.values()], [self.prompt.text, *self.p.values()], strict=True)
        self.pairs = [(made, cut.requires_grad_()) for made, cut in pairs if made.requires_grad]

    def backward(self) -> None:
        if all(cut.grad is None for _, cut in self.pairs):  # nothing to train there, or no tile
            return
        if unused := [point for point, p_i in self.p.items() if p_i.grad is None]:
            raise RuntimeError(f'{unused[0]} is in POINTS, but no layer adds p["{unused[0]}"]')
        torch.autograd.backward([x for x, _ in self.pairs], [cut.grad for _, cut in self.pairs])
