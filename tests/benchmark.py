"""Time this detector beside transformers' MMGroundingDinoForObjectDetection.

    python tests/benchmark.py [--precision bf16] [--size 333 500] [--classes 80] [--swin b]

Both get the same stand-in weights, threads and precision, and each measurement has its own process.
`--tasks sampling` times one enhancer layer's sampling alone, where the peer is grid_sample.
"""

import argparse
import io
import multiprocessing
import platform
import re
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext, redirect_stderr, redirect_stdout
from pathlib import Path
from timeit import repeat
from unittest import mock

sys.path.insert(0, str(Path(__file__).parent.parent))

import numpy as np
import torch
import transformers
from helpers import CLASSES, log_of, train_only, write_coco, write_stand_in
from peer import Peer
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

import mpi
from mpi import devices
from mpi.data.images import normalise
from mpi.detector import Detector
from mpi.gdino.deformable import sample
from mpi.gdino.fast import kernels
from mpi.gdino.fast.sampling import fast_sample
from mpi.gdino.grid import Grid

COUNTS = (2, 4, 5, 9)  # boxes in each tile of a training step


def class_names(args):
    return (CLASSES + [f"word{i}" for i in range(200, 300)])[: args.classes]


def prepare(side, task, folder, args):
    """A function that does the task once."""
    device, model = devices.start(), mpi.load(folder)
    if task == "sampling":
        return sampling(sample if side == "peer" else fast_sample, model.config, device, args)
    prompt = model.to(device).prompt(class_names(args))
    ids, peer = prompt.ids.expand(args.micro_batch, -1), side == "peer" and Peer(folder, args.swin)
    tiles = np.random.default_rng(0).integers(256, size=(len(ids), *args.size, 3), dtype=np.uint8)
    if peer:
        model = peer.model.to(device)

    @torch.no_grad()
    def infer():
        pixels = normalise(tiles, device)
        with devices.autocast(device, args.precision):
            if peer:
                return model(pixels, ids, attention_mask=torch.ones_like(ids))
            return model(pixels, prompt)

    return infer


def training_seconds(side, folder, args):
    """Of each step of train.py, on square tiles. The peer stands in for its forward pass."""
    rng, size, work = np.random.default_rng(0), max(args.size), folder / side
    boxes = [rng.integers(4, [args.classes, size - 30, size - 30, 28, 28], (n, 5)) for n in COUNTS]
    file = write_coco(work / "a.json", [x.tolist() for x in boxes], (size, size), class_names(args))
    for path in work.glob("*.png"):
        Image.fromarray(rng.integers(256, size=(size, size, 3), dtype=np.uint8)).save(path)
    flags = {"annotations": file, "val_annotations": file, "images": work, "weights": folder}
    flags |= {"tile": size, "batch_size": len(COUNTS), "max_steps": 1 + args.repeats, "lr": 1e-4}
    flags |= {"micro_batch": args.micro_batch, "precision": args.precision}
    with ExitStack() as patches:
        if side == "peer":  # it gets our MHP encoder, but never reads our detector's weights
            peer, device = Peer(folder, args.swin), devices.start()
            prompt = mpi.load(folder).to(device).prompt(class_names(args))
            peer.model.to(device)
            patches.enter_context(mock.patch("mpi.tuning.fingerprint", return_value=""))
            patches.enter_context(mock.patch.object(Detector, "prompt", lambda _: prompt))
            patches.enter_context(mock.patch.object(Detector, "forward", peer))
        train_only(**flags, out=work / "run")
    return [entry["seconds"] for entry in log_of(work / "run")]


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
    seconds, gpu = [], torch.cuda.is_available()
    kernels.AMD &= not args.plain_products
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        if task == "training":
            seconds = training_seconds(side, folder, args)
        else:
            work = prepare(side, task, folder, args)
    while len(seconds) < 1 + args.repeats:
        start = time.perf_counter()
        work()
        if gpu:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:]), peak_memory()


def peak_memory():
    """In gigabytes: of the GPU if there is one, or else of the process."""
    gpu = torch.cuda.is_available()
    return torch.cuda.max_memory_allocated() / 1e9 if gpu else peak_gigabytes()


def rates():
    """GFLOP/s on one large product: as a linear layer, and as a convolution."""
    layer, x, best = torch.nn.Linear(2048, 2048).requires_grad_(False), torch.randn(2048, 2048), []
    for route in (nullcontext(), kernels.AsConvolutions()):
        with route:
            best.append(2 * 2048**3 / min(repeat(lambda: layer(x), number=1, repeat=20)) / 1e9)
    return best


def gigaflops(task, folder, args):
    """In our matrix products, for one image or one training step."""
    before, kernels.AMD = 0, False
    with FlopCounterMode(display=False) as counter, redirect_stdout(io.StringIO()):
        if task == "training":
            args.repeats = 0
            training_seconds("counted", folder, args)
        else:
            work, before = prepare("ours", task, folder, args), counter.get_total_flops()
            work()
    return (counter.get_total_flops() - before) / 1e9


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
    add("--plain-products", action="store_true", help="leave our linear layers to MKL too")
    add("--repeats", type=int, default=3)
    return parser.parse_args(argv)


if __name__ == "__main__":
    args = flags()
    print(f"{hardware()}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"Swin-{args.swin.upper()}, {args.size}, {args.classes} classes, {args.precision}\n")
    titles = ["peer, s", "ours, s", "speed-up", "peer, GB", "ours, GB", "memory"]
    if rate := not torch.cuda.is_available() and rates():
        print("GFLOP/s by the two routes: {:.0f} and {:.0f}\n".format(*rate))
        titles.append("share of the rate")
    print(f"| | {' | '.join(titles)} |\n" + "|---" * (1 + len(titles)) + "|")
    with tempfile.TemporaryDirectory() as temporary:
        folder = alone(write_stand_in, Path(temporary), args.swin, "hub")
        for task in args.tasks:
            (s0, gb0), (s1, gb1) = (alone(measure, x, task, folder, args) for x in ("peer", "ours"))
            share = [alone(gigaflops, task, folder, args) / s1 / max(rate)] if rate else []
            cells = [f"{x:.3g}" for x in (s0, s1, s0 / s1, gb0, gb1, gb1 / gb0, *share)]
            print(f"| {task} | {' | '.join(cells)} |", flush=True)
