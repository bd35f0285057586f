"""Writing files so that a crash loses nothing, and the format of our tensor files."""

import atexit
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from mpi.errors import InputError, reading

FORMAT = 2  # in format 1, a run's state does not say where its data and weights are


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


def default_folder(name: str, resume: bool = False) -> Path:
    """The next of runs/NAME, runs/NAME-2, ...; to resume, the last of them."""
    pattern = rf"{re.escape(name)}(?:-(\d+))?"
    taken = [re.fullmatch(pattern, folder.name) for folder in Path("runs").glob("*")]
    last = max((int(match[1] or 1) for match in taken if match), default=0)
    number = last if resume else last + 1
    return Path("runs", f"{name}-{number}" if number > 1 else name)


def output_folder(out: Path | None, name: str, resume: bool = False) -> Path:
    out = out or default_folder(name)
    if not out.exists():
        out.mkdir(parents=True)
        atexit.register(remove_if_empty, out.resolve())  # a mistyped flag should leave no trace
    elif not resume and any(out.iterdir()):
        raise InputError(f"{out} is not empty: choose another --out, or --resume a training run")
    return out


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
