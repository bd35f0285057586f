"""The headers of files of formats 1 and 3, as today's. No other file knows of the old formats."""

import hashlib
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mpi.data.dataset import Dataset
from mpi.files import FORMAT, read_about
from mpi.tuning import Tuning

NANO = "e292e9047963c274"  # its fingerprint
BY_PLACE = -1.0  # the cut-off of format 1, which held out places in the list of images


@dataclass
class OldTuning(Tuning):
    """It lists no photos. A file's name drew a lot, and those below the cut-off were held out."""

    seed: int = 0
    cutoff: float = BY_PLACE

    def held_out(self, data: Dataset) -> np.ndarray:
        names = [photo.name for photo in data.photos]
        bare = [name.rpartition("/")[2] for name in names]
        names = bare if len(set(bare)) >= min(5, len(set(names))) else names
        digests = [hashlib.sha256(ascii((self.seed, name)).encode()).digest() for name in names]
        out = np.array([int.from_bytes(x[:6]) / 2**48 < (self.cutoff or 1) for x in digests])
        if self.cutoff == BY_PLACE:
            fifth = min(max(1, len(names) // 5), 1000)
            out[random.Random(self.seed).sample(range(len(names)), fifth)] = True
        return out


def upgrade(about: dict, folder: Path) -> dict:
    if about["format"] == FORMAT:
        return about
    about = about if "tuning" in about else as_tuned_file(about, folder)
    tuning, tiling = about["tuning"], about["tuning"]["tiling"]
    tile = tiling["tile"] if isinstance(tiling["tile"], list) else [tiling["tile"]] * 2
    shown = [round(side * tiling["enlarge"]) for side in tile]
    paper = tiling.get("paper") or tiling.get("protocol") == "SODA-D's protocol"
    tuning["tiling"] = {"tile": tile, "shown": shown, "overlap": tiling["overlap"], "paper": paper}
    tuning["rank"] = tuning.get("rank") or 1
    return about | {"tuning": {"words": tuning["classes"]} | tuning}


def as_tuned_file(about: dict, folder: Path) -> dict:
    """A checkpoint had the same facts under other names."""
    old, flags = about["settings"], about.get("flags", {})
    settings = {name[2:].replace("-", "_"): old[name] for name in old if name.startswith("--")}
    fingerprint, wording = settings.pop("weights"), settings.pop("classes", None)
    base = flags.pop("weights", "nano" if fingerprint == NANO else "tiny")
    if flags.pop("tuned", None) and (folder / "tuned.safetensors").exists():
        base = read_about(folder / "tuned.safetensors")["tuning"]["base"]
    tuning = {name: settings.get(name) for name in ("method", "heads", "points", "rank", "seed")}
    tuning |= {"classes": old["the class list"], "base": base, "fingerprint": fingerprint}
    tuning |= {"tiling": old.get("the tiling", settings), "step": about["step"]}
    if wording:  # format 3
        tuning |= {"words": list(wording.values()), "cutoff": old["the cut-off"]}

    # Today's reading may recover more boxes, so only the number of images must be the same.
    settings |= {"digest": old["the data"].partition(" with")[0]}
    settings |= {"max_steps": old["the number of steps"], "rank": settings.get("rank") or None}
    settings |= flags | {"images": [flags["images"]] if "images" in flags else []}
    return {"tuning": tuning, "settings": settings, "relative_base": base}
