"""Time this detector beside transformers' MMGroundingDinoForObjectDetection.

    python tests/benchmark.py [--precision bf16] [--size 333 500] [--classes 80] [--swin b]

Both get the same stand-in weights, threads and precision, and each measurement has its own process.
`--tasks sampling` times one enhancer layer's sampling alone, where the peer is grid_sample.
"""

import argparse
import multiprocessing
import platform
import re
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parent.parent))

import numpy as np
import torch
import transformers
from helpers import CLASSES, as_batch, backward, wake, write_stand_in
from peer import Peer

import mpi
from mpi.data.images import normalise
from mpi.gdino.deformable import sample
from mpi.gdino.fast.sampling import fast_sample
from mpi.gdino.grid import Grid
from mpi.loss import Target
from mpi.system import devices

TILES = 4  # in a training step; both sides take them one at a time unless --micro-batch says more


def prepare(side, task, folder, args):
    """A function that does the task once."""
    torch.manual_seed(0)
    device, size = devices.start(quiet=True), tuple(args.size)
    model = mpi.load(folder).to(device)
    if task == "sampling":
        return sampling(sample if side == "peer" else fast_sample, model.config, device, args)
    classes = (CLASSES + [f"word{i}" for i in range(200, 300)])[: args.classes]
    prompt = model.prompt(classes)
    tiles = list(np.random.default_rng(0).integers(256, size=(TILES, *size, 3), dtype=np.uint8))
    boxes = [torch.rand(n, 4) * torch.tensor([1, 1, 0.03, 0.03]) + 0.005 for n in (2, 4, 5, 9)]
    targets = [Target(torch.randint(len(classes), [len(b)]), b) for b in boxes]
    ids = prompt.ids.expand(args.micro_batch, -1)
    with mock.patch("mpi.weights.tuned.fingerprint"):  # it would page our weights into the peer
        mpi.adapt(model, classes)
    optimizer = torch.optim.AdamW(wake(model.mhp, 0.001).parameters(), 1e-4)
    peer = None
    if side == "peer":  # it gets our MHP encoder, but never reads our detector's weights
        peer = Peer(folder, args.swin)
        peer.model.to(device)
        model.prompt = lambda: prompt

    @torch.no_grad()
    def infer():
        pixels = normalise(tiles[: args.micro_batch], device)
        with devices.autocast(device, args.precision):
            if peer:
                return peer.model(pixels, ids, attention_mask=torch.ones_like(ids))
            return model(pixels, prompt, {})

    def step():
        optimizer.zero_grad()
        backward(model, as_batch(targets, tiles), args.micro_batch, args.precision, peer)
        optimizer.step()

    return infer if task == "inference" else step


def sampling(form, c, device, args):
    """A function that goes forward and backward through this form."""
    grid = Grid(args.size, c.strides, device)
    shape = args.micro_batch, sum(grid.counts), c.heads, len(c.strides), 4
    dtype = torch.bfloat16 if args.precision == "bf16" else torch.float32
    value = torch.randn(*shape[:2], c.width, dtype=dtype, device=device, requires_grad=True)
    offsets = (2 * torch.randn(*shape, 2, dtype=dtype, device=device)).requires_grad_()
    weights = torch.rand(shape, device=device, requires_grad=True)

    def work():
        with devices.autocast(device, args.precision):
            out = form(value, grid, grid.centres[None], offsets, weights)
        torch.autograd.grad(out, [value, offsets, weights], out)

    return work


def measure(side, task, folder, args):
    """The median seconds after a warm-up, and the peak gigabytes of the process or of its GPU."""
    transformers.logging.disable_progress_bar()
    work, seconds, gpu = prepare(side, task, folder, args), [], torch.cuda.is_available()
    for _ in range(1 + args.repeats):
        start = time.perf_counter()
        work()
        if gpu:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() / 1e9 if gpu else peak_gigabytes()
    return statistics.median(seconds[1:]), peak


def peak_gigabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def alone(work, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *args).result()


def hardware():
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    name = re.search("model name.*: (.*)", info.read_text()) if info.exists() else None
    kind = torch.backends.cpu.get_cpu_capability()
    return f"{name[1] if name else platform.machine()} ({kind}), {torch.get_num_threads()} threads"


def flags(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--size", type=int, nargs=2, default=[800, 800], metavar=("HEIGHT", "WIDTH"))
    add("--precision", choices=["fp32", "bf16"], default="fp32")
    add("--swin", choices=["t", "b", "l"], default="t")
    add("--classes", type=int, default=9)
    add("--micro-batch", type=int, choices=[1, 2, 4], default=1)
    tasks = ["inference", "training", "sampling"]
    add("--tasks", nargs="+", choices=tasks, default=tasks[:2])
    add("--repeats", type=int, default=3)
    return parser.parse_args(argv)


if __name__ == "__main__":
    args = flags()
    print(f"{hardware()}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"Swin-{args.swin.upper()}, {args.size}, {args.classes} classes, {args.precision}\n")
    print("| | peer, s | ours, s | speed-up | peer, GB | ours, GB | memory |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as temporary:
        folder = alone(write_stand_in, Path(temporary), args.swin, "hub")
        for task in args.tasks:
            (s0, gb0), (s1, gb1) = (alone(measure, x, task, folder, args) for x in ("peer", "ours"))
            cells = [f"{x:.3g}" for x in (s0, s1, s0 / s1, gb0, gb1, gb1 / gb0)]
            print(f"| {task} | {' | '.join(cells)} |", flush=True)
