"""Writing files so that a crash loses nothing, and the format of our tensor files."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import IO, Any

from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from mpi.errors import InputError, reading

FORMAT = 1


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


def output_folder(out: Path | None, name: str, resume: bool = False) -> Path:
    """By default the first free one of runs/NAME, runs/NAME-2, ...; to resume, the last in use."""
    if out is None:
        for number in count(1):
            free = Path("runs", name if number == 1 else f"{name}-{number}")
            if not free.exists():
                break
            out = free
        out = out if resume and out else free
    if not resume and out.exists() and any(out.iterdir()):
        raise InputError(f"{out} is not empty: choose another --out, or --resume a training run")
    out.mkdir(parents=True, exist_ok=True)
    return out
