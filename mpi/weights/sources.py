"""Finding weights: by name, on the hub, at a URL or on disk. No file can run code."""

import hashlib
import json
import pickle
import re
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from torch.serialization import StorageType

from mpi.errors import InputError, explain, reading, refuse
from mpi.files import read_about, read_tensors

TUNED = "tuned.safetensors"
NANO = Path(__file__).with_name("nano.safetensors")
RELEASED = {
    "tiny": "openmmlab-community/mm_grounding_dino_tiny_o365v1_goldg_grit_v3det",
    "base": "openmmlab-community/mm_grounding_dino_base_o365v1_goldg_v3det",
    "large": "openmmlab-community/mm_grounding_dino_large_o365v2_oiv6_goldg",
}
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.pth)(?<!\.safetensors)")
BUILT: dict[str, Any] = {"OrderedDict": OrderedDict, "_rebuild_parameter": lambda x, *_: x}
BUILT["_rebuild_tensor_v2"] = lambda x, start, size, stride, *_: x.as_strided(size, stride, start)


class Checkpoint(pickle.Unpickler):
    """It builds tensors and dictionaries. All else becomes an Inert, so none of it runs. torch's
    own safe reader refuses the format that is no zip file, in which mmdetection publishes."""

    class Inert:
        def __init__(self, *ignored: Any) -> None: ...
        def __setstate__(self, ignored: Any) -> None: ...

    def find_class(self, module: str, name: str) -> Any:
        return StorageType(name).dtype if name.endswith("Storage") else BUILT.get(name, self.Inert)

    def persistent_load(self, id: Any) -> torch.Tensor:
        _, dtype, key, _, length = id[:5]
        return vars(self).setdefault(key, torch.empty(length, dtype=dtype))  # to be filled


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
        cause = explain(error.__cause__ or error)  # the hub's own error only blames the cache
        source = f"{file} from huggingface.co/{repository}"
        raise InputError(f"cannot get {source} ({cause}): {advice}") from error


def read_weights(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    if path.suffix == ".safetensors":
        return read_tensors(path), read_about(path)
    with reading(path, "a checkpoint of plain tensors"), path.open("rb") as file:
        folder = file.peek(2).startswith(b"PK") and next(zipfile.Path(path).iterdir())
        pickles: Any = [(folder / "data.pkl").open("rb")] if folder else [file] * 4  # three headers
        *_, found = [(reader := Checkpoint(source)).load() for source in pickles]
        for key in [*vars(reader)] if folder else Checkpoint(file).load():
            source: Any = (folder / "data" / key).open("rb") if folder else file.read(8) and file
            raw = vars(reader).pop(key).view(torch.uint8).numpy()
            refuse(source.readinto(raw) < len(raw), "it is cut short")
        refuse(vars(reader), "it lacks the values of a tensor")
        return dict(found.get("state_dict", found)), {}


def bert_vocabulary(folder: Path) -> dict[str, int]:
    """From the tokenizer's files beside the weights, or else from the hub."""
    path = next(filter(Path.exists, [folder / "tokenizer.json", folder / "vocab.txt"]), None)
    path = path or download("google-bert/bert-base-uncased", "vocab.txt", f"put a copy in {folder}")
    with reading(path, "a vocabulary"):
        if path.suffix == ".json":
            return json.loads(path.read_bytes())["model"]["vocab"]
        return {token: i for i, token in enumerate(path.read_text("utf-8-sig").split())}
