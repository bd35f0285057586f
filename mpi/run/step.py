"""A batch in parts that fit in memory. Their gradients add up to those of the whole batch."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mpi import devices
from mpi.data.batches import Batch
from mpi.data.images import normalise
from mpi.detector import Detector
from mpi.gdino.decoder import Denoising
from mpi.gdino.prompt import Prompt
from mpi.loss import Target
from mpi.loss.denoising import shake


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

    def __init__(self, prompt: Prompt, p: dict[str, Tensor]) -> None:
        self.prompt = prompt._replace(text=prompt.text.detach())
        self.p = {point: p_i.detach() for point, p_i in p.items()}
        pairs = zip([prompt.text, *p.values()], [self.prompt.text, *self.p.values()], strict=True)
        self.pairs = [(made, cut.requires_grad_()) for made, cut in pairs if made.requires_grad]

    def backward(self) -> None:
        if all(cut.grad is None for _, cut in self.pairs):  # nothing to train there, or no tile
            return
        if unused := [point for point, p_i in self.p.items() if p_i.grad is None]:
            raise RuntimeError(f'{unused[0]} is in POINTS, but no layer adds p["{unused[0]}"]')
        made, gradients = zip(*((made, cut.grad) for made, cut in self.pairs), strict=True)
        torch.autograd.backward(made, gradients)
