"""Where the work runs: one CPU or GPU, or one process for each under torchrun."""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from mpi.gdino.model import GroundingDINO

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def start() -> torch.device:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if WORLD > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


def gather(item: Any) -> list[Any]:
    """Every process's item, in order of rank."""
    items = [item] * WORLD
    if WORLD > 1:
        dist.all_gather_object(items, item)
    return items


def on_first(work: Callable[[], Any]) -> Any:
    """Only one process writes files. The others wait, and get its result."""
    return gather(work() if RANK == 0 else None)[0]


def add_up(tensors: list[Any]) -> None:
    """Replace each tensor by its sum over the processes."""
    for pending in [dist.all_reduce(x, async_op=True) for x in tensors if WORLD > 1]:
        pending.wait()


def say(message: str) -> None:
    if RANK == 0:
        print(message, flush=True)


def autocast(device: torch.device, precision: str | None) -> torch.autocast:
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.bfloat16, precision == "bf16" if precision else native)


def micro_batch(model: GroundingDINO, size: int) -> int:
    """Tiles per forward pass. A CPU is fastest on what fits its cache, a GPU on what fills it."""
    tokens = 16_000
    if model.device.type == "cuda":
        tokens = torch.cuda.get_device_properties(model.device).total_memory // 200_000
        # A weight's gradient needs its layer's input, so training these parts keeps far more.
        heavy = [*model.swin.parameters(), *model.enhancer.parameters()]
        tokens //= 3 if any(x.requires_grad for x in heavy) else 1
    return max(1, int(tokens / sum((size / stride) ** 2 for stride in model.config.strides)))
