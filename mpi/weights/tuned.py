"""Loading a detector with what was tuned, and saving that."""

import os
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from mpi.detector import Detector
from mpi.errors import reading, refuse
from mpi.files import checked, read_about, read_tensors, write_tensors
from mpi.tuning import Tuning, fingerprint
from mpi.weights.base import load_base, take_all
from mpi.weights.formats import OldTuning, upgrade
from mpi.weights.sources import TUNED, find, is_local, is_remote


def tuned_file(path: str | Path) -> Path:
    return Path(path, TUNED) if Path(path).is_dir() else Path(path)


def read_header(path: Path) -> dict[str, Any]:
    """Of a tuned file or a checkpoint of any format, with its "tuning" checked."""
    with reading(path, "a tuned file"):
        header = upgrade(read_about(path), path.parent)
        kind = OldTuning if "seed" in header["tuning"] else Tuning
        return header | {"tuning": checked(kind, header["tuning"])}


def load(weights: str | Path | None = None, tuned: str | Path | None = None) -> Detector:
    """A frozen detector on the CPU. `weights` defaults to a tuned file's own base, or "tiny"."""
    if tuned is None:
        return load_base(str(weights or "tiny"))

    header = read_header(path := tuned_file(tuned))
    tuning, relative_base = header["tuning"], str(header.get("relative_base"))
    whole = "config" in header and not weights  # it holds every tensor, so it needs no base
    if is_remote(tuning.base) or is_remote(relative_base):
        remote = f"{path} names a base on another machine, {tuning.base!r}"
        refuse(not weights and not whole, f"{remote}: if you trust it, give it as --weights")
    elif not is_local(tuning.base) and is_local(beside := str(path.parent / relative_base)):
        tuning.base = beside  # the base has moved together with the run

    model = load_base(str(path if whole else weights or tuning.base))
    if not whole:
        other = f"{path} was tuned on {tuning.base}, and {model.source} holds other weights"
        refuse(fingerprint(model) != tuning.fingerprint, f"{other}: give its own as --weights")
        tuning.base = model.source

    tensors = read_tensors(path)
    model.tuned_names = frozenset(tensors)  # a user's own loop may have trained more
    model.insert(tuning)
    with reading(path, "a tuned file", ValueError):
        model.load_state_dict(take_all(tensors, model.trained()), strict=False)
    return model.requires_grad_(False).eval()


def save(model: Detector, path: str | Path, moments: Any = (), **more: Any) -> None:
    """Write what was tuned to a .safetensors file, or to tuned.safetensors in a folder."""
    refuse(not (tuning := model.tuning), "nothing is tuned: call mpi.adapt before training")
    path = Path(path) if Path(path).suffix == ".safetensors" else Path(path, TUNED)
    about = {"tuning": asdict(tuning), "relative_base": tuning.base, **more}
    if tuning.method == "full":  # the file then serves as base weights too
        short, long = sorted(tuning.tiling.shown)
        config = replace(model.config, tile=short, long_side=long if long > short else 0)
        vocabulary = dict(sorted(model.tokenizer.get_vocab().items()))
        original = model.selection.head.temperature == 1
        about |= {"config": asdict(config), "vocabulary": vocabulary, "original": original}
    if not is_remote(tuning.base) and is_local(tuning.base):
        same = find(tuning.base).resolve() == path.resolve()
        refuse(same, f"{path} holds this model's base weights: save to another place")
        with suppress(ValueError):  # on Windows, no relative path leads to another drive
            about["relative_base"] = Path(os.path.relpath(tuning.base, path.parent)).as_posix()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_tensors(path, model.trained() | dict(moments), about)
