"""Scoring a model while it trains, and choosing the step that its tuned file holds."""

import math
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from mpi.data.coco import Dataset
from mpi.data.images import Damaged
from mpi.data.splits import subset
from mpi.errors import NotFinite
from mpi.methods.tunable import Tunable
from mpi.run.flags import TrainFlags
from mpi.run.report import Scored, detect_split, scored, write_report
from mpi.system import devices
from mpi.weights.tuned import TUNED, load, read_tuned, save


class Validation:
    def __init__(
        self, model: Tunable, data: Dataset, f: TrainFlags, out: Path, steps: int, tiles: int
    ) -> None:
        """`tiles` is how many the whole run trains on."""
        assert model.tuning
        self.model, self.data, self.flags, self.out, self.steps = model, data, f, out, steps
        self.tuning, self.first, self.damaged = model.tuning, self.copy(), Damaged()

        # The checks may take a tenth of the run. That is counted in tiles, not by the clock, so
        # that a resumed run does the same. Training on a tile costs at least 1.5 detections.
        sizes = [photo.size for photo in subset(data, 20, 0).photos if all(photo.size)]
        each = np.mean([len(self.tuning.tiling.windows(*size)) for size in sizes] or [1])
        images = (1.5 * tiles / each + 2 * len(data.photos)) / 11  # the report scores each twice
        checks = min(max(2, math.isqrt(int(images))), 21)
        self.due = set(np.linspace(0, steps, checks).round().astype(int).tolist())
        labelled = [photo for photo in data.photos if not photo.ignored.all()] or data.photos
        self.subset = subset(replace(data, photos=labelled), max(1, int(images / checks)), 0)

    def check(self) -> float | None:
        """The score on the subset, unless the weights are ruined."""
        with suppress(NotFinite):
            data, found = detect_split(self.model, self.subset, self.flags, self.damaged)
            return scored(data, found, self.flags.paper).overall if found else 0.0
        return None

    def save(self, step: int, best: bool) -> None:
        chosen_on = self.data.name.replace("\\", "/").rpartition("/")[2] if best else ""
        self.model.tuning = replace(self.tuning, step=step, chosen_on=chosen_on)
        devices.on_first(lambda: save(self.model, self.out / TUNED))

    def conclude(self, keep_best: bool) -> None:
        """A subset can mislead, so its best step, the last and the start meet on all images."""
        weights = {self.steps: self.copy()}
        if keep_best and (self.out / TUNED).exists():
            tensors, tuning, _ = read_tuned(self.out / TUNED)
            weights = {tuning.step: tensors, 0: self.first} | weights

        self.model.requires_grad_(False)
        if self.flags.tuned:
            title, before = "before", self.trial(self.put(self.first), "before")
        else:  # on the same tiles, with the same prompt
            base = load(self.model.source).to(self.model.device)
            base.tuning = self.tuning
            title, before = "zero-shot", self.trial(base, "zero-shot")

        trials: dict[int, Scored] = {}
        for step in sorted(weights, reverse=True):
            if step or all(trial.overall < before.overall for trial in trials.values()):
                with suppress(NotFinite) if keep_best and step else nullcontext():
                    trials[step] = self.trial(self.put(weights[step]), f"step {step}")
        best = max(trials, key=lambda step: trials[step].overall)  # the latest of equals
        self.put(weights[best])
        self.save(best, keep_best)

        rivals = {f"step {step}": trials[step] for step in sorted(trials) if step != best}
        more = {title.replace("-", "_"): before.scores, "step": best}
        more["trainable_parameters"] = sum(x.numel() for x in self.first.values())
        write_report(self.out, {title: before, **rivals, "tuned": trials[best]}, more=more)
        if not best:
            devices.say("no step beat the start: if the loss in loss.png climbs, lower --lr")

    def trial(self, model: Tunable, title: str) -> Scored:
        data, found = detect_split(model, self.data, self.flags, self.damaged, title)
        if title in ("before", "zero-shot"):
            self.damaged.report(photo.path for photo in self.data.photos)
        return scored(data, found, self.flags.paper)

    def copy(self) -> dict[str, Tensor]:
        return {name: x.detach().to("cpu", copy=True) for name, x in self.model.trained().items()}

    def put(self, tensors: dict[str, Tensor]) -> Tunable:
        self.model.load_state_dict(tensors, strict=False)
        return self.model
