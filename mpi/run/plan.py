"""What a run does at each step. It follows from the settings, so a resumed run does the same."""

import math
from dataclasses import replace

import numpy as np

from mpi.data.batches import Batches
from mpi.data.dataset import Dataset
from mpi.detector import Detector
from mpi.devices import micro_batch
from mpi.errors import refuse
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
        self.micro_batch = s.micro_batch or micro_batch(model, size, words, s.precision)

        # The checks may take a tenth of the run. That is counted in tiles, not by the clock.
        # Training on a tile costs at least 1.5 detections.
        sizes = [photo.size for photo in val.subset(20).photos if all(photo.size)]
        each = np.mean([len(batches.tiling.windows(*size)) for size in sizes] or [1])
        tiles = self.steps * len(batches.tiles) // batches.per_epoch
        images = (1.5 * tiles / each + 2 * len(val.photos)) / 11  # the report scores each twice
        checks = min(max(2, math.isqrt(int(images))), 21)
        self.checks = np.linspace(0, self.steps, checks).round().tolist() if s.scoring else []
        labelled = [photo for photo in val.photos if not photo.ignored.all()] or val.photos
        self.subset = replace(val, photos=labelled).subset(max(1, int(images / checks)))

    def rate(self, step: int) -> float:
        """Steps count from 1. The rate rises along a line, and falls along a cosine."""
        rise = min(1, step / self.warm_up)
        fall = (1 + math.cos(math.pi * (step - 1) / self.steps)) / 2
        return self.peak * rise * fall

    def validates(self, step: int) -> bool:
        return step in self.checks

    def saves(self, step: int) -> bool:
        return self.validates(step) or step == self.steps or step % self.per_epoch == 0
