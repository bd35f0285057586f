"""One step's gradients, from as many forward passes as memory needs.

A reader can skip this file: it equals one forward and one backward pass on the whole batch.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from mpi.data.batches import Batch
from mpi.data.images import normalise
from mpi.gdino.decoder import Denoising
from mpi.gdino.prompt import Prompt
from mpi.loss import Target
from mpi.loss.denoising import shake
from mpi.methods.tunable import Tunable
from mpi.system.devices import autocast


def parts(
    batch: Batch, model: Tunable, micro_batch: int | None = None
) -> Iterator[tuple[Tensor, list[Target], Denoising]]:
    """This process's tiles, a few at a time, on the model's device."""
    if not batch.pixels:
        return
    # The boxes are shaken for the whole batch, so that splitting it changes nothing.
    rng = torch.Generator().manual_seed(batch.seed)
    labels, boxes, answers, groups = shake(batch.targets, model.config.denoising, rng)
    device, micro_batch = model.device, micro_batch or model.micro_batch(batch.size)
    for start in range(0, len(batch.pixels), micro_batch):
        pixels = normalise(batch.pixels[start : start + micro_batch], device)
        own = slice(batch.first + start, batch.first + start + len(pixels))
        targets = [Target(t.labels.to(device), t.boxes.to(device)) for t in batch.targets[own]]
        slots = labels[own].to(device), boxes[own].to(device), answers[own].to(device)
        yield pixels, targets, Denoising(*slots, groups)


@contextmanager
def shared_inputs(
    batch: Batch, model: Tunable, precision: str | None = None
) -> Iterator[tuple[Prompt, dict[str, Tensor]]]:
    """The prompt and p, which every part shares. Their gradients add up over the parts, and go back
    through BERT and the MHP encoder once, when the block ends."""
    prompt = model.prompt()
    text = prompt.text.detach().requires_grad_(prompt.text.requires_grad)
    with torch.no_grad(), autocast(model.device, precision):
        p = model.insertions(batch.size, prompt)
    p = {point: p_i.detach().requires_grad_() for point, p_i in p.items()}

    yield prompt._replace(text=text), p

    if not batch.pixels:  # the images were damaged, or there are fewer tiles than processes
        return
    if unused := [point for point in p if p[point].grad is None]:
        raise RuntimeError(f'{unused[0]} is in POINTS, but no layer adds p["{unused[0]}"]')
    if text.requires_grad:
        prompt.text.backward(text.grad)
    # The encoder's graph is large and cheap to make, so it waits until the parts' is gone.
    with autocast(model.device, precision):
        again = model.insertions(batch.size, prompt)
    torch.autograd.backward(list(again.values()), [p[point].grad for point in again])
