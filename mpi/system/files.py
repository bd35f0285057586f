"""Writing files so that a crash loses nothing, and the format of our tensor files."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from mpi.errors import InputError, reading
from mpi.system.devices import on_first

FORMAT = 3  # `read_tuned` and `read_state` fill in what the older ones lack
LOCK = ".lock"


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """The old file stays whole until the new one is."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(content, indent=1).encode())


def write_tensors(path: Path, tensors: dict[str, Tensor], about: dict[str, Any]) -> None:
    packed = {name: x.contiguous() for name, x in tensors.items()}
    with replacing(path) as file:
        file.write(save(packed, {"mpi": json.dumps({"format": FORMAT} | about)}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Any safetensors file. The second result is empty unless we wrote it."""
    with reading(path, "safetensors"), safe_open(path, "pt") as file:
        about = json.loads((file.metadata() or {}).get("mpi", "{}"))
        if about.get("format", FORMAT) > FORMAT:
            raise InputError(f"{path} has format {about['format']}: upgrade mpi-tuning to read it")
        return {name: file.get_tensor(name) for name in file.keys()}, about  # noqa: SIM118


def default_folder(name: str, ahead: int = 0) -> Path:
    """The last of runs/NAME, runs/NAME-2, ..., or one that many places after it."""
    pattern = rf"{re.escape(name)}(?:-(\d+))?"
    taken = [re.fullmatch(pattern, folder.name) for folder in Path("runs").glob("*")]
    number = ahead + max((int(match[1] or 1) for match in taken if match), default=0)
    return Path("runs", f"{name}-{number}" if number > 1 else name)


def new_folder(name: str) -> Path:
    Path("runs").mkdir(exist_ok=True)
    for ahead in range(1, 100):
        with suppress(FileExistsError):  # another run has just taken it
            (folder := default_folder(name, ahead)).mkdir()
            return folder
    raise InputError("cannot make a new folder under runs: give --out")


@contextmanager
def output_folder(given: Path | None, name: str, resume: bool = False) -> Iterator[Path]:
    """A folder that no other run has while this one lasts. The first process holds it for all."""
    with ExitStack() as stack:
        yield on_first(lambda: stack.enter_context(claim(given or new_folder(name), resume)))


@contextmanager
def claim(out: Path, resume: bool) -> Iterator[Path]:
    def used() -> bool:
        return any(path.name != LOCK for path in out.iterdir())

    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / LOCK).acquire(blocking=False)  # the system frees it if we are killed
    except Timeout:
        raise InputError(f"another run is using {out}: choose another --out") from None
    try:
        with lock:
            if used() and not resume:
                raise InputError(f"{out} is not empty: choose another --out, or --resume a run")
            yield out
    finally:
        with suppress(OSError):  # a mistyped flag should leave no trace
            if not used():
                (out / LOCK).unlink(missing_ok=True)
                out.rmdir()
