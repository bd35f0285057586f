"""Finding weights: by name, on the hub, at a URL or on disk. No file can run code."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download

from mpi.errors import InputError, explain, reading
from mpi.files import read_about, read_tensors

TUNED = "tuned.safetensors"
NANO = Path(__file__).with_name("nano.safetensors")
RELEASED = {
    "tiny": "openmmlab-community/mm_grounding_dino_tiny_o365v1_goldg_grit_v3det",
    "base": "openmmlab-community/mm_grounding_dino_base_o365v1_goldg_v3det",
    "large": "openmmlab-community/mm_grounding_dino_large_o365v2_oiv6_goldg",
}
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.pth)(?<!\.safetensors)")
# What mmengine pickles beside the tensors. Each is read as an Inert, so none of it runs.
PICKLED = ["mmengine.logging.history_buffer.HistoryBuffer", "numpy.dtype", "numpy.ndarray"]
PICKLED += ["builtins.getattr", "__builtin__.getattr"]
PICKLED += [f"numpy.{x}core.multiarray.{f}" for x in ("", "_") for f in ("scalar", "_reconstruct")]


class Inert:
    def __init__(self, *ignored: Any) -> None: ...
    def __setstate__(self, ignored: Any) -> None: ...


def is_local(weights: str) -> bool:
    return weights != "nano" and weights not in RELEASED and Path(weights).exists()


def cache_of(url: str) -> Path:
    name = hashlib.sha256(url.encode()).hexdigest()[:16]
    return Path(torch.hub.get_dir(), "checkpoints", name + Path(url.split("?")[0]).suffix)


def is_remote(weights: str) -> bool:
    """Whether opening these would call a host of any name: by a URL, or as a Windows share."""
    url = re.match("https?://", weights) and not cache_of(weights).exists()
    return bool(url or re.match(r"[/\\]{2}", weights))


def find(weights: str) -> Path:
    """The weights' file, downloaded if need be."""
    if weights == "nano":
        return NANO
    if is_local(weights):
        files = Path(weights), Path(weights, TUNED)
        return next(filter(Path.is_file, files), Path(weights, "model.safetensors"))
    if re.match("https?://", weights):
        if not (cached := cache_of(weights)).exists():
            cached.parent.mkdir(parents=True, exist_ok=True)
            with reading(weights, "weights"):
                torch.hub.download_url_to_file(weights, str(cached))
        return cached
    if HUB_ID.fullmatch(repository := RELEASED.get(weights, weights)):
        return download(repository, "model.safetensors", "copy it, and pass --weights FOLDER")
    raise InputError(f"no weights at {weights}: use tiny, base, large, nano, a path, URL or hub id")


def download(repository: str, file: str, advice: str) -> Path:
    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:
        source = f"{file} from huggingface.co/{repository}"
        cause = explain(error.__cause__ or error)  # the hub's own error only blames the cache
        raise InputError(f"cannot get {source} ({cause}): {advice}") from error


def read_weights(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    if path.suffix == ".safetensors":
        return read_tensors(path), read_about(path)
    inert: list[Any] = [(Inert, name) for name in PICKLED]
    with reading(path, "a checkpoint of plain tensors"), torch.serialization.safe_globals(inert):
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        return dict(checkpoint.get("state_dict", checkpoint)), {}


def bert_vocabulary(folder: Path) -> dict[str, int]:
    """From the tokenizer's files beside the weights, or else from the hub."""
    path = next(filter(Path.exists, [folder / "tokenizer.json", folder / "vocab.txt"]), None)
    path = path or download("google-bert/bert-base-uncased", "vocab.txt", f"put a copy in {folder}")
    with reading(path, "a vocabulary"):
        if path.suffix == ".json":
            return json.loads(path.read_bytes())["model"]["vocab"]
        return {token: i for i, token in enumerate(path.read_text("utf-8-sig").split())}
