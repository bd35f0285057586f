"""The detector with a tuning method inside it, as `mpi.load` returns it."""

import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mpi.data.dataset import in_words, listed, readable
from mpi.gdino.fast.kernels import chosen_kernels
from mpi.gdino.grid import Grid
from mpi.gdino.layers import Insertions
from mpi.gdino.model import GroundingDINO, Output
from mpi.gdino.prompt import Prompt
from mpi.methods.table import methods_in
from mpi.mhp import POINTS, select_points


class Probe(list[Tensor]):
    """Stands in for p_i, its first item. Python hands it h_i at the `+`, so we need no hook."""

    def __radd__(self, h: Tensor) -> Tensor:
        self.append(h)
        return h + self[0]


class Detector(GroundingDINO):
    source = ""  # of the base weights
    tuning: Any = None  # the method, the words and the tiles: see tuning.py
    tuned_names: frozenset[str] = frozenset()

    def insert(self, tuning: Any) -> None:
        """Give a frozen detector what the methods add, and unfreeze what they train."""
        new, self.tuning, methods = not self.tuning, tuning, methods_in(tuning.method)
        for encoder in [method.encoder for method in methods if method.encoder and new]:
            self.mhp = encoder(self)  # for MPI, the MHP encoder
        for add in dict.fromkeys(method.add for method in methods if method.add and new):
            add(self)
        patterns = [method.unfreeze for method in methods if method.unfreeze]
        for name, x in self.to(self.device).named_parameters():
            if name in self.tuned_names or any(re.search(pattern, name) for pattern in patterns):
                x.requires_grad_(True)
        self.tuned_names = frozenset(self.trained())

    def trained(self) -> dict[str, Tensor]:
        """The method's parameters, even if they are frozen now, and any others that are not."""
        named = self.named_parameters()
        return {name: x for name, x in named if x.requires_grad or name in self.tuned_names}

    @chosen_kernels()
    def prompt(self, classes: Sequence[str] | None = None) -> Prompt:
        """A tuned model reads all the words that it was tuned on, and reports those asked for."""
        if not self.tuning:
            return super().prompt([in_words(readable(name)) for name in listed(classes)])
        prompt, asked = super().prompt(self.tuning.words), classes or self.tuning.classes
        labels = [self.tuning.label(name) for name in listed(asked)]
        return prompt._replace(class_tokens=prompt.class_tokens[labels])

    def insertions(self, size: Sequence[int], prompt: Prompt) -> dict[str, Tensor]:
        """The p_i that this model has learned, for inputs of this (height, width)."""
        mhp, grid = getattr(self, "mhp", None), Grid(size, self.config.strides, self.device)
        return mhp(len(prompt.ids), *grid.counts) if mhp else {}

    def features(self, pixels: Tensor, prompt: Prompt, points: Sequence[str] = POINTS) -> dict:
        """h_i at these points or groups, (B, tokens, D) each, just before p_i is added to it."""
        p: dict[str, Any] = self.insertions(pixels.shape[2:], prompt)
        probes = {point: Probe([p.get(point, 0.0)]) for point in select_points(points)}
        self(pixels, prompt, p | probes)
        return {point: h for point, (_, h) in probes.items()}

    @chosen_kernels()
    def forward(
        self, pixels: Tensor, prompt: Prompt, p: Insertions | None = None, denoising: Any = None
    ) -> Output:
        """By default `p` is the model's own. A point that it does not name adds 0."""
        p = self.insertions(pixels.shape[2:], prompt) if p is None else p
        if unknown := p.keys() - set(POINTS):
            raise KeyError(f"p has {min(unknown)!r}, which is not in POINTS")
        return super().forward(pixels, prompt, {**dict.fromkeys(POINTS, 0.0), **p}, denoising)
