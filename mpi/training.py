"""One optimiser step's gradients, from as many forward passes as memory needs."""

import math
from typing import Any

import torch
from torch import Tensor

from mpi import devices
from mpi.data.batches import Batch
from mpi.data.images import normalise
from mpi.gdino.model import GroundingDINO
from mpi.gdino.prompt import Prompt
from mpi.loss import Target
from mpi.loss.denoising import shake
from mpi.loss.terms import loss_terms

RATES = {  # each method's best on nano, which is 64 wide: see docs/results.md
    "bias": 8e-2,
    **dict.fromkeys(["mpi", "adapter", "lora", "hashed-lora"], 2e-2),
    **dict.fromkeys(["coop", "vpt"], 5e-3),
    **dict.fromkeys(["coop-dec", "vpt-dec", "full"], 1.25e-3),
}


def default_rate(method: str, width: int) -> float:
    """Adam moves a layer's output in proportion to its width, so a wide model needs less."""
    if method == "full" and width > 64:
        return 1e-4  # the paper's: a guess from nano could wreck BERT and Swin
    return min(RATES[name] for name in method.split("+")) * 64 / width


def cosine(step: int, steps: int) -> float:
    return (1 + math.cos(math.pi * step / steps)) / 2


def backward(
    model: GroundingDINO, batch: Batch, prompt: Prompt, micro_batch: int, precision: str | None
) -> Tensor:
    """Add this process's share of the batch to the gradients, and return its share of the loss."""
    device = model.device
    if not batch.pixels:  # an epoch's last batch may have fewer tiles than there are processes
        return torch.zeros((), device=device)
    denoising = shake(
        batch.targets, model.config.denoising, torch.Generator().manual_seed(batch.seed)
    )

    # p and the text are the same for every tile. Cut the graph at them, and collect their gradients
    # over all the forward passes.
    size, text = batch.pixels[0].shape[:2], prompt.text
    with torch.no_grad(), devices.autocast(device, precision):
        p = model.insertions(size, prompt)
    leaves = {name: x.detach().requires_grad_() for name, x in p.items() if isinstance(x, Tensor)}
    if text.requires_grad:
        leaves["text"] = text.detach().requires_grad_()
        prompt = prompt._replace(text=leaves["text"])

    total = torch.zeros((), device=device)
    for start in range(0, len(batch.pixels), micro_batch):
        pixels = normalise(batch.pixels[start : start + micro_batch], device)
        tiles = slice(batch.first + start, batch.first + start + len(pixels))
        targets = [Target(*(x.to(device) for x in target)) for target in batch.targets[tiles]]
        with devices.autocast(device, precision):
            out = model(pixels, prompt, {**p, **leaves}, denoising.part(tiles, device))
        loss = loss_terms(out, targets, prompt.class_tokens, denoising.groups, batch.targets).sum()
        loss.backward()
        total += loss.detach()
        del out, loss  # their graph's many small nodes would leave the free memory in scraps

    # Only now go back through the MHP encoder (and BERT). Its graph is large, and cheap to redo.
    with devices.autocast(device, precision):
        roots: dict[str, Any] = {"text": text, **model.insertions(size, prompt)}
    torch.autograd.backward([roots[name] for name in leaves], [x.grad for x in leaves.values()])
    return total
