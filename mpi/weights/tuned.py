"""Load a detector, adapt it to a method, and save what was tuned."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from mpi.data.classes import in_words, words_of
from mpi.data.coco import Dataset, HoldOut
from mpi.data.splits import BY_PLACE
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
from mpi.weights.base import describe, fingerprint, load_base
from mpi.weights.released import take_all
from mpi.weights.sources import find, is_local, is_remote

TUNED = "tuned.safetensors"


def load(weights: str | Path | None = None, tuned: str | Path | None = None) -> Tunable:
    """A frozen detector on the CPU. `weights` defaults to a tuned file's own base, or "tiny"."""
    if tuned is None:
        return load_base(str(weights or "tiny"))

    path = tuned_file(tuned)
    tensors, tuning, relative_base = read_tuned(path)
    if is_remote(tuning.base) or is_remote(relative_base):
        if not weights and tuning.method != "full":
            advice = "if you trust it, give it as --weights"
            raise InputError(f"{path} names a base on another machine, {tuning.base!r}: {advice}")
    elif not is_local(tuning.base) and is_local(beside := str(path.parent / relative_base)):
        tuning = replace(tuning, base=beside)  # the base has moved together with the run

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


def tuned_file(path: str | Path) -> Path:
    return Path(path, TUNED) if Path(path).is_dir() else Path(path)


def read_tuned(path: Path) -> tuple[dict[str, Tensor], Tuning, str]:
    """The tensors, what they are, and the way from the file's folder to its base."""
    tensors, about = read_tensors(path)
    with reading(path, "a tuned file"):
        stored = about["tuning"]
        before_format_3 = {"words": stored["classes"], "cutoff": BY_PLACE}
        stored = before_format_3 | stored | {"tiling": Tiling.from_json(stored["tiling"])}
        return tensors, Tuning(**stored), str(about["relative_base"])


def adapt(
    model: Tunable,
    classes: Sequence[str] | Dataset,
    method: str = "mpi",
    heads: int = 12,
    points: Sequence[str] = ("all",),
    rank: int | None = None,
    tiling: Tiling | None = None,
) -> None:
    """In place: freeze the model, and add what the method trains. A tuned model goes on from where
    it is. Given a data set for its classes, it also takes the tiles that suit it."""
    if isinstance(classes, Dataset):
        words, held_out = words_of(classes), classes.held_out
        tiling = tiling or tiling_for(model, classes)
    else:
        words, held_out = {name: in_words(name) for name in listed(classes)}, HoldOut()
        tiling = tiling or tiling_for(model, tile=None if model.tuning else model.config.tile)
    if tiling.free:
        raise InputError("tuning needs inputs of one shape: use tiling_for(model, data)")
    method, old = method_name(method), model.tuning
    tuning = Tuning(
        method=method,
        heads=heads,
        points=select_points(points),
        rank=rank or default_rank(method, model.config.width),
        classes=list(words),
        words=list(words.values()),
        tiling=tiling,
        seed=held_out.seed,
        cutoff=held_out.cutoff or 0.0,
        base=old.base if old else model.source,
        fingerprint=old.fingerprint if old else fingerprint(model),
    )
    if not old:
        model.install(tuning)
        return

    # `bias` has a vector for each token of the prompt.
    for name in ["method", "heads", "points", "rank"] + ["words"] * ("bias" in method):
        if (then := getattr(old, name)) != getattr(tuning, name):
            raise InputError(f"this model was tuned with {name} {then}, and must keep that")
    model.tuning = tuning
    for x in model.trained().values():
        x.requires_grad_(True)


def save(model: Tunable, path: str | Path) -> None:
    """Write what was tuned to a .safetensors file, or to tuned.safetensors in a folder."""
    if not (tuning := model.tuning):
        raise InputError("nothing is tuned: call mpi.adapt(model, classes) before training")
    path = Path(path) if Path(path).suffix == ".safetensors" else Path(path, TUNED)
    stored = vars(tuning) | {"tiling": tuning.tiling.to_json()}
    about: dict[str, Any] = {"tuning": stored, "relative_base": tuning.base}
    if tuning.method == "full":  # the file then serves as base weights too
        config, (short, long) = model.config, sorted(tuning.tiling.shown)
        config = replace(config, tile=short, long_side=long if long > short else 0)
        about |= describe(config, model.tokenizer.get_vocab())
    if not is_remote(tuning.base) and is_local(tuning.base):
        if find(tuning.base).resolve() == path.resolve():
            raise InputError(f"{path} holds this model's base weights: save to another place")
        with suppress(ValueError):  # on Windows, no relative path leads to another drive
            about["relative_base"] = Path(os.path.relpath(tuning.base, path.parent)).as_posix()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_tensors(path, model.trained(), about)
