"""The detector as `mpi.load` returns it: one that holds a tuning method, and makes its own p."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrize

from mpi.data.classes import in_words
from mpi.gdino.config import Config
from mpi.gdino.decoder import Denoising
from mpi.gdino.grid import Grid
from mpi.gdino.layers import Insertions
from mpi.gdino.model import GroundingDINO, Output
from mpi.gdino.prompt import Prompt, listed
from mpi.methods.table import methods_in
from mpi.methods.tuning import Tuning
from mpi.mhp import POINTS, select_points

# Not cuDNN's: with a mask and a length of 64 modulo 128, its gradient can be NaN (pytorch #196678).
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@contextmanager
def safe_gradients() -> Iterator[None]:
    """The choice of kernels is global, so detection, which may run in threads, leaves it alone."""
    with sdpa_kernel(KERNELS) if torch.is_grad_enabled() else nullcontext():
        yield


class Tunable(GroundingDINO):
    def __init__(self, config: Config, vocabulary: dict[str, int], source: str = "") -> None:
        super().__init__(config, vocabulary)
        self.source = source  # of the base weights
        self.mhp: nn.Module | None = None
        self.tuning: Tuning | None = None
        self.tuned_names: set[str] = set()

    def install(self, tuning: Tuning) -> None:
        """Freeze, add what the methods add, and unfreeze what they train."""
        self.tuning, methods = tuning, methods_in(tuning.method)
        self.requires_grad_(False)
        for add in dict.fromkeys(method.add for method in methods if method.add):
            add(self)
        for name, x in self.to(self.device).named_parameters():
            if any(re.search(method.unfreeze, name) for method in methods if method.unfreeze):
                x.requires_grad_(True)
        self.tuned_names = set(self.trained())

    def trained(self) -> dict[str, Tensor]:
        """The method's parameters, even if they are frozen now, and any others that are not."""
        named = self.named_parameters()
        return {name: x for name, x in named if x.requires_grad or name in self.tuned_names}

    @safe_gradients()
    def prompt(self, classes: Sequence[str] | None = None) -> Prompt:
        """A tuned model reads all the words that it was tuned on, and reports those asked for."""
        if not self.tuning:
            return super().prompt([in_words(name) for name in listed(classes or [])])
        prompt = super().prompt(self.tuning.words)
        asked = self.tuning.labels(self.tuning.classes if classes is None else classes)
        return prompt._replace(class_tokens=prompt.class_tokens[asked])

    def insertions(self, size: Sequence[int], prompt: Prompt) -> dict[str, Tensor]:
        """The p_i that this model has learned, for inputs of this (height, width)."""
        if self.mhp is None:
            return {}
        return self.mhp(len(prompt.ids), *Grid(size, self.config.strides, self.device).counts)

    @safe_gradients()
    @parametrize.cached()  # LoRA's W + B A is built once, however often a pass uses it
    def forward(
        self,
        pixels: Tensor,
        prompt: Prompt,
        p: Insertions | None = None,
        denoising: Denoising | None = None,
    ) -> Output:
        """By default `p` is the model's own. A point that it does not name adds 0."""
        p = self.insertions(pixels.shape[2:], prompt) if p is None else p
        if unknown := p.keys() - set(POINTS):
            raise KeyError(f"p has {min(unknown)!r}, which is not in POINTS")
        return super().forward(pixels, prompt, {**dict.fromkeys(POINTS, 0.0), **p}, denoising)

    def features(
        self, pixels: Tensor, prompt: Prompt, points: Sequence[str] = POINTS
    ) -> dict[str, Tensor]:
        """h_i at these points or groups, (B, tokens, D) each, just before p_i is added to it."""
        p: dict = self.insertions(pixels.shape[2:], prompt)
        probes = {point: Probe(p.get(point, 0.0)) for point in select_points(points)}
        self(pixels, prompt, p | probes)
        return {point: probe.h for point, probe in probes.items()}

    def micro_batch(self, size: Sequence[int]) -> int:
        """Inputs per forward pass. A CPU is fastest on what fits its cache, a GPU when full."""
        tokens = 16_000
        if self.device.type == "cuda":
            tokens = torch.cuda.get_device_properties(self.device).total_memory // 200_000
            # A weight's gradient needs its layer's input, so training these parts keeps far more.
            heavy = [*self.swin.parameters(), *self.enhancer.parameters()]
            tokens //= 3 if any(x.requires_grad for x in heavy) else 1
        return max(1, int(tokens / sum(size[0] * size[1] / s**2 for s in self.config.strides)))


class Probe:
    """Stands in for p_i. Python hands it h_i at the `+`, so the detector needs no hooks."""

    def __init__(self, p: Tensor | float) -> None:
        self.p = p

    def __radd__(self, h: Tensor) -> Tensor:
        self.h = h
        return h + self.p
