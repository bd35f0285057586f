"""A run's state on disk. All randomness follows from the seed and the step, so none is stored."""

import json
import signal
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from mpi import devices
from mpi.data.batches import digest
from mpi.data.coco import Dataset
from mpi.errors import InputError, reading
from mpi.files import read_tensors, replacing, write_tensors
from mpi.tuning import Tuning

SAVE_EVERY = 300  # seconds
RESULTS = ["log.jsonl", "metrics.json", "detections.json", "tuned.safetensors"]


def settings(args: Namespace, t: Tuning, data: Dataset, steps: int, rate: float) -> dict[str, Any]:
    """What --resume refuses to change, under the names that its message uses."""
    flags = {"method": t.method, "heads": t.heads, "points": t.points, "rank": t.rank}
    flags |= asdict(t.tiling) | {"seed": t.seed, "batch-size": args.batch_size, "lr": rate}
    flags |= {"precision": args.precision, "weights": t.fingerprint}
    others = {"the class list": t.classes, "the data": digest(data), "the number of steps": steps}
    return {f"--{name}": value for name, value in flags.items()} | others


def saved_rate(out: Path) -> float | None:
    """A resumed run keeps its rate, whatever the default has become."""
    if not (path := out / "state.safetensors").exists():
        return None
    with reading(path, "training state"):
        return read_tensors(path)[1]["settings"]["--lr"]


class Checkpoints:
    def __init__(
        self, out: Path, settings: dict[str, Any], tensors: dict[str, Tensor], optimizer: Optimizer
    ) -> None:
        self.path, self.log_path = out / "state.safetensors", out / "log.jsonl"
        self.settings, self.tensors, self.optimizer = settings, tensors, optimizer
        self.saved_at = time.monotonic()

    def save(self, step: int) -> None:
        state = dict(self.tensors)
        for name, x in self.tensors.items():
            state |= {f"{name}/{kind}": value for kind, value in self.optimizer.state[x].items()}
        if devices.RANK == 0:
            with at(step):
                write_tensors(self.path, state, {"step": step, "settings": self.settings})
        self.saved_at = time.monotonic()

    def due(self) -> bool:
        return time.monotonic() > self.saved_at + SAVE_EVERY

    def restore(self) -> int:
        """Load the last checkpoint, if there is one, and return the number of steps done."""
        if not self.path.exists():
            if any(self.path.with_name(name).exists() for name in RESULTS):
                raise InputError(f"{self.path} is missing, so there is nothing to resume")
            devices.say(f"no checkpoint in {self.path.parent} yet: starting from step 0")
            return 0
        state, about = read_tensors(self.path)
        with reading(self.path, "training state"):
            for name, then in about["settings"].items():
                if (now := self.settings[name]) != then:
                    raise InputError(
                        f"cannot resume {self.path.parent}: {name} was {then}, and is now {now}"
                    )
            moments = {}
            for i, (name, x) in enumerate(self.tensors.items()):
                x.detach().copy_(state[name])
                if about["step"]:
                    moments[i] = {
                        kind: state[f"{name}/{kind}"].clone()
                        for kind in ("step", "exp_avg", "exp_avg_sq")
                    }
            self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        if devices.RANK == 0 and self.log_path.exists():  # later steps will be taken again
            with replacing(self.log_path) as file:
                file.writelines(self.log_path.read_bytes().splitlines(True)[: about["step"]])
        return about["step"]

    def log(self, step: int, **entry: float) -> None:
        if devices.RANK == 0:
            with at(step), self.log_path.open("a") as file:
                print(json.dumps({"step": step} | entry), file=file)


@contextmanager
def at(step: int) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError) as error:
        raise InputError(f"stopped at step {step}: {error}. Mend that, then --resume") from error


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM only add to this list, so that the step can finish and be saved."""
    requests: list[int] = []
    stops = signal.SIGINT, signal.SIGTERM
    before = [signal.signal(stop, lambda number, _: requests.append(number)) for stop in stops]
    try:
        yield requests
    finally:
        for stop, handler in zip(stops, before, strict=True):
            signal.signal(stop, handler)
