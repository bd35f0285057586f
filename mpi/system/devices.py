"""Where the work runs: one CPU or GPU, or one process for each under torchrun."""

import atexit
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def start(quiet: bool = False) -> torch.device:
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    if reason := why_not_on(device):
        device = torch.device("cpu")
        if not quiet:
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


def gather(item: Any) -> list[Any]:
    """Every process's item, in order of rank."""
    items = [item] * WORLD
    if WORLD > 1:
        dist.all_gather_object(items, item)
    return items


def share(items: Sequence[Any]) -> Sequence[Any]:
    """This process's part of the work."""
    return items[RANK::WORLD]


def join(results: list[Any]) -> list[Any]:
    """From each process's results for its share, all of them in the first order."""
    shares = gather(results)
    return [shares[i % WORLD][i // WORLD] for i in range(sum(map(len, shares)))]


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
