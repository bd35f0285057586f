"""Load a detector, adapt it to a method, and save what was tuned."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mpi.data.tiles import Tiling
from mpi.errors import InputError, reading
from mpi.gdino.prompt import listed
from mpi.methods.lora import default_rank
from mpi.methods.table import method_name
from mpi.methods.tiling import tiling_for
from mpi.methods.tunable import Tunable
from mpi.methods.tuning import Tuning
from mpi.mhp import select_points
from mpi.system.files import read_tensors, write_tensors
from mpi.weights.base import checked, describe, fingerprint, load_base
from mpi.weights.released import take_all
from mpi.weights.sources import find, is_local


def load(weights: str | Path | None = None, tuned: str | Path | None = None) -> Tunable:
    """A frozen detector on the CPU. `weights` defaults to a tuned file's own base, or "tiny"."""
    if tuned is None:
        return load_base(str(weights or "tiny"))

    path = Path(tuned, "tuned.safetensors") if Path(tuned).is_dir() else Path(tuned)
    tensors, about = read_tensors(path)
    with reading(path, "a tuned file"):
        tiling = Tiling.from_json(about["tuning"]["tiling"])
        tuning = checked(Tuning(**about["tuning"] | {"tiling": tiling}))
        beside = str(path.parent / about["relative_base"])
    if not is_local(tuning.base) and is_local(beside):  # the base has moved together with the run
        tuning = replace(tuning, base=beside)

    if tuning.method == "full" and not weights:  # the file holds every tensor, so it needs no base
        model = load_base(str(path))
    else:
        model = load_base(str(weights or tuning.base))
        if fingerprint(model) != tuning.fingerprint:
            other = f"{model.source} holds other weights"
            raise InputError(f"{path} was tuned on {tuning.base}, and {other}")
        tuning = replace(tuning, base=model.source)

    model.install(tuning)
    model.tuned_names |= tensors.keys()  # a user's own loop may have trained more
    wanted = model.trained()
    with reading(path, "a tuned file"):
        tensors = take_all(tensors, wanted)
    model.load_state_dict(tensors, strict=False)
    return model.requires_grad_(False).eval()


def adapt(
    model: Tunable,
    classes: Sequence[str],
    method: str = "mpi",
    heads: int = 12,
    points: Sequence[str] = ("all",),
    rank: int | None = None,
    tiling: Tiling | None = None,
    seed: int = 0,
) -> None:
    """In place: freeze the model, and add what the method trains."""
    if model.tuning:
        raise InputError(f"this model already has {model.tuning.method}: adapt a fresh one")
    if tiling and tiling.free:
        raise InputError("tuning needs inputs of one shape: use tiling_for(model, data)")
    method = method_name(method)
    tuning = Tuning(
        method=method,
        heads=heads,
        points=select_points(points),
        rank=rank or default_rank(method, model.config.width),
        classes=listed(classes),
        tiling=tiling or tiling_for(model, tile=model.config.tile),
        seed=seed,
        base=model.source,
        fingerprint=fingerprint(model),
    )
    model.install(tuning)


def save(model: Tunable, path: str | Path) -> None:
    """Write what was tuned to a .safetensors file, or to tuned.safetensors in a folder."""
    if not (tuning := model.tuning):
        raise InputError("nothing is tuned: call mpi.adapt(model, classes) before training")
    path = Path(path) if Path(path).suffix == ".safetensors" else Path(path, "tuned.safetensors")
    stored = vars(tuning) | {"tiling": tuning.tiling.to_json()}
    about: dict[str, Any] = {"tuning": stored, "relative_base": tuning.base}
    if tuning.method == "full":  # the file then serves as base weights too
        config, (short, long) = model.config, sorted(tuning.tiling.shown)
        config = replace(config, tile=short, long_side=long if long > short else 0)
        about |= describe(config, model.tokenizer.get_vocab())
    if is_local(tuning.base):
        if find(tuning.base).resolve() == path.resolve():
            raise InputError(f"{path} holds this model's base weights: save to another place")
        with suppress(ValueError):  # on Windows, no relative path leads to another drive
            about["relative_base"] = Path(os.path.relpath(tuning.base, path.parent)).as_posix()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_tensors(path, model.trained(), about)
