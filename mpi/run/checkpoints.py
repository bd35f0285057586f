"""A run's state on disk. All randomness follows from the seed and the step, so none is stored."""

from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from mpi.data.tiles import Tiling
from mpi.errors import InputError, reading
from mpi.system.files import read_tensors, write_tensors

STATE = "state.safetensors"
DATA_FLAGS = ("data", "annotations", "images", "val_annotations")
MOMENTS = ("step", "exp_avg", "exp_avg_sq")  # what AdamW keeps for each tensor


class Checkpoint(NamedTuple):
    path: Path
    tensors: dict[str, Tensor]
    optimizer: Optimizer
    settings: dict[str, Any]  # what --resume refuses to change, by the names that its message uses
    flags: dict[str, Any]  # what it remembers but may be told anew, such as where the data is

    def save(self, step: int) -> None:
        state = dict(self.tensors)
        for name, x in self.tensors.items():
            state |= {f"{name}/{kind}": value for kind, value in self.optimizer.state[x].items()}
        about = {"step": step, "settings": self.settings, "flags": self.flags}
        write_tensors(self.path, state, about)

    def restore(self) -> int:
        """Returns the number of steps done."""
        state, about = read_state(self.path)
        with reading(self.path, "training state"):
            for name, then in about["settings"].items():
                if (now := self.settings[name]) != then:
                    change = f"{name} was {then}, and is now {now}"
                    raise InputError(f"cannot resume {self.path.parent}: {change}")
            moments = {}
            for i, (name, x) in enumerate(self.tensors.items()):
                x.detach().copy_(state[name])
                if about["step"]:
                    moments[i] = {kind: state[f"{name}/{kind}"].clone() for kind in MOMENTS}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        return about["step"]


def read_state(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    state, about = read_tensors(path)
    with reading(path, "training state"):
        settings = about["settings"]
        if "--tile" in settings:  # format 1
            old = {name: settings.pop(f"--{name}") for name in ("tile", "overlap", "enlarge")}
            tiling = Tiling.from_json(old | {"paper": settings["--paper"]})
            settings["the tiling"] = tiling.to_json()
    return state, about


def stored_tiling(out: Path) -> Tiling | None:
    if not (out / STATE).exists():
        return None
    with reading(out / STATE, "training state"):
        return Tiling.from_json(read_state(out / STATE)[1]["settings"]["the tiling"])


def stored_flags(out: Path, given: dict[str, Any]) -> dict[str, Any]:
    """The flags that the run in `out` had, less those that a given flag takes the place of."""
    if not (out / STATE).exists():
        return {}
    _, about = read_state(out / STATE)
    with reading(out / STATE, "training state"):
        settings = about["settings"]
        flags = {name[2:].replace("-", "_"): settings[name] for name in settings if name[0] == "-"}
        del flags["weights"]  # only their fingerprint
        if "epochs" not in given or "paper" in given:
            flags["max_steps"] = settings["the number of steps"]
        flags |= about.get("flags", {})
        stored = {name: Path(path) for name in DATA_FLAGS if (path := flags.pop(name, None))}
    if given.keys() & {"data", "annotations"}:
        return flags
    if not stored and not (out / "scenes").exists():  # format 1, and not the demo
        raise InputError(f"{out} does not say where its data is: repeat its --data and --weights")
    return flags | stored
