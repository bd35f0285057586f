"""The folder of a run, and its checkpoint: a tuned file with the settings and the optimizer's
moments added. All randomness follows from the seed and the step, so none is stored."""

import json
import re
import shutil
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch.optim import Optimizer

from mpi.detector import Detector
from mpi.devices import agree
from mpi.errors import InputError
from mpi.files import read_tensors, write_json
from mpi.settings import Settings, TrainSettings
from mpi.weights.tuned import TUNED, save

STATE, START, LOCK = "state.safetensors", "start.safetensors", ".lock"


def default_folder(s: Settings, ahead: int = 0) -> Path:
    """The last of runs/NAME, runs/NAME-2, ..., or one that many places after it."""
    names = ("demo", s.method) if isinstance(s, TrainSettings) else ("detect", "eval")
    pattern = rf"{re.escape(name := names[bool(s.labels)])}(?:-(\d+))?"
    taken = [re.fullmatch(pattern, folder.name) for folder in Path("runs").glob("*")]
    number = ahead + max((int(match[1] or 1) for match in taken if match), default=0)
    return Path("runs", f"{name}-{number}" if number > 1 else name)


@contextmanager
def with_folder(s: Any) -> Any:
    """The settings, with an `out` that no other run has while this one lasts."""

    def claim() -> Path:
        out = s.out if "out" in s.model_fields_set else default_folder(s, ahead=1)
        out.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(out / LOCK).acquire(blocking=False)  # even a kill frees it
        except Timeout:
            if out != s.out:  # a run that started with this one took that name
                return claim()
            raise InputError(f"another run is using {out}: choose another --out") from None
        held.callback(lambda: None if used(out) else shutil.rmtree(out, ignore_errors=True))
        held.enter_context(lock)
        if used(out) and not getattr(s, "resume", False):
            raise InputError(f"{out} is not empty: choose another --out, or --resume it")
        return out

    def used(out: Path) -> bool:  # if not, it is removed: a mistyped flag should leave no trace
        return any(path.name not in (LOCK, f"{STATE}.partial") for path in out.iterdir())

    with ExitStack() as held:
        yield s.model_copy(update={"out": agree(claim)})


def save_state(model: Detector, optimizer: Optimizer, s: TrainSettings) -> None:
    states = {name: optimizer.state[x] for name, x in model.trained().items()}
    moments = {f"{name}/{kind}": x for name in states for kind, x in states[name].items()}
    stored = s.model_dump(exclude={"out", "resume", "scoring", "weights", "device"})
    stored = json.loads(json.dumps(stored, default=lambda path: str(path.resolve())))
    save(model, s.out / STATE, moments, settings=stored)
    write_json(s.out / "settings.json", stored | {"weights": model.tuning.base})


def open_state(model: Detector, optimizer: Optimizer, s: TrainSettings) -> None:
    """Take up a stopped run's moments, and give the folder all that it needs to stand alone."""
    parameters = model.trained()
    for key, moment in read_tensors(s.out / STATE, moments=True).items() if s.resume else []:
        name, kind = key.split("/")
        optimizer.state[parameters[name]][kind] = moment.to(model.device)
    save_state(model, optimizer, s)
    for path in (s.out / START, s.out / TUNED):
        if not path.exists():
            save(model, path)
