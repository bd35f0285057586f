"""Where the work runs: on one CPU or GPU, or under torchrun in one process for each.

No other file knows how many processes there are.
"""

import atexit
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

from mpi.errors import InputError, printable, refuse

RANK, WORLD = 0, 1  # until `start`, so that a user's own processes are left alone


def start(asked: str | None = None) -> torch.device:
    global RANK, WORLD
    RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    if asked:
        refuse(asked == "mps" and not torch.backends.mps.is_available(), "torch finds no Apple GPU")
        device = torch.device(asked)
    elif reason := why_not_on(device):
        device = torch.device("cpu")
        say(f"on the CPU, which is slow for any model but nano: {reason} (see docs/speed.md)")
    else:
        torch.cuda.set_device(device)
    if WORLD > 1 and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)
    return device


def why_not_on(gpu: torch.device) -> str | None:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    if not torch.cuda.is_available():
        return f"torch finds no GPU with a driver for CUDA {torch.version.cuda}"
    major, minor = torch.cuda.get_device_capability(gpu)
    built_for = [int(n) for n in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    if 10 * major + minor < min(built_for, default=0):
        return f"the {torch.cuda.get_device_name(gpu)} is too old for torch {torch.__version__}"
    return None


def precision_on(device: torch.device, asked: str | None) -> str:
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return asked or ("bf16" if native else "fp32")


def autocast(device: torch.device, precision: str | None) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, precision_on(device, precision) == "bf16")


def micro_batch(model: Any, size: Sequence[int], words: int = 256, precision: Any = "fp32") -> int:
    """Inputs per forward pass. A CPU is fastest on what fits its cache, a GPU when full."""
    tokens = 16e3
    if model.device.type == "cuda":
        # Training keeps this many kB for each image token: see the table in docs/speed.md.
        swin = sum(model.config.swin_depths) * any(x.requires_grad for x in model.swin.parameters())
        kB = 120 + 6 * swin + words / 10
        kB *= 1 if precision_on(model.device, precision) == "bf16" else 1.7
        tokens = 0.7 * torch.cuda.get_device_properties(model.device).total_memory // (1000 * kB)
    return max(1, int(tokens / sum(size[0] * size[1] / s**2 for s in model.config.strides)))


def gather(item: Any) -> list[Any]:
    """Every process's item, in order of rank."""
    items = [item] * WORLD
    if WORLD > 1:
        dist.all_gather_object(items, item)
    return items


def share(items: Sequence[Any]) -> Sequence[Any]:
    """This process's part of the work."""
    return items[len(items) * RANK // WORLD : len(items) * (RANK + 1) // WORLD]


def spread(work: Callable[[Sequence[Any]], Iterable[Any]], items: Sequence[Any]) -> list[Any]:
    """list(work(items)), with each process doing its share."""
    try:
        own: Any = list(work(share(items)))
    except InputError as error:  # raised in every process, or the others would wait
        own = error
    for result in (results := gather(own)):
        if isinstance(result, InputError):
            raise result
    return sum(results, [])


def once(work: Callable[..., Any]) -> Callable[..., Any]:
    """For what prints or writes: only the first process does it."""
    return lambda *args, **kwargs: work(*args, **kwargs) if RANK == 0 else None


def agree(work: Callable[[], Any]) -> Any:
    """The first process does the work. The others wait, and get its result."""
    return gather(once(work)())[0]


def add_up(loss: torch.Tensor, parameters: list[torch.Tensor]) -> None:
    """Replace the loss and the gradients by their sums over the processes."""
    for x in parameters:  # even a process with no tile must have gradients to add
        x.grad = torch.zeros_like(x) if x.grad is None else x.grad
    sums: Any = [loss, *(x.grad for x in parameters)] if WORLD > 1 else []
    for pending in [dist.all_reduce(x, async_op=True) for x in sums]:
        pending.wait()  # type: ignore[union-attr]


@once
def say(*lines: str) -> None:
    """Above any progress bar. Names come from users' files, and stay text."""
    tqdm.write("\n".join(map(printable, lines)))


def progress(title: str, items: Any, total: int, unit: str, done: int = 0) -> tqdm:
    hidden = RANK > 0 or not title
    return tqdm(items, title, total, leave=None, unit=unit, initial=done, disable=hidden)
