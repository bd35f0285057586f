"""Writing files so that a crash loses nothing, and reading what they hold."""

import json
import os
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from mpi.devices import once
from mpi.errors import InputError, reading, refuse

FORMAT = 4  # of our tensor files: weights/formats.py converts the older ones


@contextmanager
def replacing(path: Path) -> Any:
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


@once
def write_json(path: Path, content: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(content, indent=1).encode())


@once
def write_tensors(path: Path, tensors: dict[str, Tensor], about: dict[str, Any]) -> None:
    packed = {name: x.contiguous() for name, x in tensors.items()}
    with replacing(path) as file:
        file.write(save(packed, {"mpi": json.dumps({"format": FORMAT} | about)}))


def read_about(path: Path) -> dict[str, Any]:
    """A safetensors file's header, without its tensors. It is empty unless we wrote the file."""
    with reading(path, "safetensors"), safe_open(path, "pt") as file:
        about = json.loads((file.metadata() or {}).get("mpi", "{}"))
        refuse((n := about.get("format", 0)) > FORMAT, f"{path} has format {n}: upgrade mpi-tuning")
        return about


def read_tensors(path: Path, moments: bool = False) -> dict[str, Tensor]:
    """The weights, or else the optimizer's moments, which a checkpoint names WEIGHT/KIND."""
    with reading(path, "safetensors"):
        # We may replace a file of our own, which Windows refuses while its tensors are mapped.
        tensors = {name: x for name, x in load_file(path).items() if ("/" in name) == moments}
        return {name: x.clone() for name, x in tensors.items()} if read_about(path) else tensors


def checked(kind: Any, stored: Any) -> Any:
    """The dataclass, if each stored field has its type and is within its limits."""
    return TypeAdapter(kind).validate_json(json.dumps(stored), strict=True)
