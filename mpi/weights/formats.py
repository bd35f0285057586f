"""The headers of files of formats 1 and 3, as today's. No other file knows of the old formats."""

from pathlib import Path
from typing import Any

from mpi.data.splits import BY_PLACE
from mpi.files import FORMAT, read_about

Header = dict[str, Any]
NANO = "e292e9047963c274"  # its fingerprint


def upgrade(about: Header, folder: Path) -> Header:
    if about["format"] == FORMAT:
        return about
    about = about if "tuning" in about else as_tuned_file(about, folder)
    tuning, tiling = about["tuning"], about["tuning"]["tiling"]
    tile = tiling["tile"] if isinstance(tiling["tile"], list) else [tiling["tile"]] * 2
    tuning["tiling"] = {
        "tile": tile,
        "shown": [round(side * tiling["enlarge"]) for side in tile],
        "overlap": tiling["overlap"],
        "paper": tiling.get("paper") or tiling.get("protocol") == "SODA-D's protocol",
    }
    tuning["rank"] = tuning.get("rank") or 1
    return about | {"tuning": {"words": tuning["classes"], "cutoff": BY_PLACE} | tuning}


def as_tuned_file(about: Header, folder: Path) -> Header:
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
