"""Loading a detector, preparing it for a tuning method, and saving what was tuned."""

import hashlib
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers.initialization import no_init_weights

from mpi.baselines import add_baselines
from mpi.data.tiles import Tiling
from mpi.errors import InputError, reading
from mpi.files import read_tensors, write_tensors
from mpi.gdino.config import Config
from mpi.gdino.model import GroundingDINO
from mpi.gdino.released import convert, released_config, take_all
from mpi.mhp import MHPEncoder
from mpi.sources import bert_vocabulary, find, is_local, read_weights
from mpi.tuning import Tuning


def load(weights: str | Path | None = None, tuned: str | Path | None = None) -> GroundingDINO:
    """A frozen detector on the CPU. `weights` defaults to a tuned file's own base, or "tiny"."""
    if tuned is None:
        return load_base(str(weights or "tiny"))

    path = Path(tuned, "tuned.safetensors") if Path(tuned).is_dir() else Path(tuned)
    tensors, about = read_tensors(path)
    with reading(path, "a tuned file"):
        tuning = Tuning(**about["tuning"] | {"tiling": Tiling(**about["tuning"]["tiling"])})
        beside = str(path.parent / about["relative_base"])  # finds a base that moved with the run

    if weights or tuning.method != "full":
        weights = weights or (
            beside if is_local(beside) and not is_local(tuning.base) else tuning.base
        )
        model = load_base(str(weights))
        if fingerprint(model) != tuning.fingerprint:
            raise InputError(
                f"{path} was tuned on {tuning.base}, and {weights} holds other weights"
            )
    if tuning.method == "full":
        model = load_base(str(path))
    with reading(path, "a tuned file"):
        adapt(model, tuning)
        model.load_state_dict(take_all(tensors, trained(model)), strict=False)
    return model.requires_grad_(False).eval()


def load_base(weights: str) -> GroundingDINO:
    path = find(weights)
    state, about = read_weights(path)
    if about and "config" not in about:
        raise InputError(f"{path} is not a whole detector: pass a tuned file as --tuned")
    with reading(path, "Grounding DINO weights"), no_init_weights():
        if about:
            model = GroundingDINO(Config(**about["config"]), about["vocabulary"])
            state = take_all(state, model.state_dict())
        else:
            model = GroundingDINO(released_config(state), bert_vocabulary(path.parent))
            state = convert(state, model.state_dict(), model.config)
    model.load_state_dict(state, assign=True)
    return model.requires_grad_(False).eval()


def fingerprint(model: GroundingDINO) -> str:
    """Equal for equal base weights in any layout, so it skips the table that the hub's lack."""
    digest = hashlib.sha256()
    for name, x in sorted(model.state_dict().items()):
        if name != "label_embed.weight":
            digest.update(x.cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]


def adapt(model: GroundingDINO, tuning: Tuning) -> None:
    """Add what the method adds, and unfreeze what it trains."""
    model.tuning, methods = tuning, tuning.method.split("+")
    model.requires_grad_("full" in methods)
    if "mpi" in methods:
        model.mhp = MHPEncoder(tuning.heads, tuning.points, model.config.width)
    add_baselines(model, methods, tuning.points, tuning.rank)


def trained(model: nn.Module) -> dict[str, Tensor]:
    return {name: x for name, x in model.named_parameters() if x.requires_grad}


def save_tuned(path: Path, model: GroundingDINO, tuning: Tuning) -> None:
    relative = os.path.relpath(tuning.base, path.parent) if is_local(tuning.base) else tuning.base
    about = {"tuning": asdict(tuning), "relative_base": relative}
    if tuning.method == "full":  # the file then serves as base weights too
        about |= describe(
            replace(model.config, tile=tuning.tiling.size), model.tokenizer.get_vocab()
        )
    write_tensors(path, trained(model), about)


def describe(config: Config, vocabulary: dict[str, int]) -> dict[str, Any]:
    """What a whole detector's file needs beside its tensors."""
    return {"config": asdict(config), "vocabulary": dict(sorted(vocabulary.items()))}
