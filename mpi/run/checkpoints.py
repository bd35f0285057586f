"""A run's state on disk. All randomness follows from the seed and the step, so none is stored."""

from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from mpi.data.splits import BY_PLACE
from mpi.data.tiles import Tiling
from mpi.errors import InputError, reading
from mpi.system.files import read_tensors, write_tensors
from mpi.weights.tuned import read_tuned, tuned_file

STATE = "state.safetensors"
DATA_FLAGS = ("data", "annotations", "images", "val_annotations", "val_images")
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

    def restore(self, settings: dict[str, Any]) -> int:
        """Given the stored settings. Returns the number of steps done."""
        state, about = read_state(self.path)
        with reading(self.path, "training state"):
            for name, then in settings.items():
                if (now := self.settings[name]) != then:
                    change = f"{name} was {then}, and is now {now}"
                    raise InputError(f"cannot resume {self.path.parent}: {change}")
            moments = {}
            for i, (name, x) in enumerate(self.tensors.items()):
                x.detach().copy_(state[name])
                if f"{name}/step" in state:
                    moments[i] = {kind: state[f"{name}/{kind}"].clone() for kind in MOMENTS}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        return about["step"]


def read_state(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    state, about = read_tensors(path)
    with reading(path, "training state"):
        settings = about["settings"]
        if about["format"] < 2:
            old = {name: settings.pop(f"--{name}") for name in ("tile", "overlap", "enlarge")}
            tiling = Tiling.from_json(old | {"paper": settings["--paper"]})
            settings["the tiling"] = tiling.to_json()
        if about["format"] < 3:  # such a run goes on as it began
            settings["--classes"] = {name: name for name in settings["the class list"]}
            settings |= {"the cut-off": BY_PLACE, "the warm-up": 1, "keeping the best": False}
    return state, about


def stored_about(out: Path) -> dict[str, Any]:
    """All but the tensors of the run in `out`, if it has a checkpoint."""
    return read_state(out / STATE)[1] if (out / STATE).exists() else {}


def stored_flags(out: Path, given: dict[str, Any]) -> dict[str, Any]:
    """The flags that the run in `out` had, less those that a given flag takes the place of."""
    if not (about := stored_about(out)):
        return {}
    with reading(out / STATE, "training state"):
        settings = about["settings"]
        flags = {name[2:].replace("-", "_"): settings[name] for name in settings if name[0] == "-"}
        del flags["weights"]  # only their fingerprint
        if "epochs" not in given or "paper" in given:
            flags["max_steps"] = settings["the number of steps"]
        flags |= {name: x for name, x in about.get("flags", {}).items() if name not in DATA_FLAGS}
    return flags | data_flags(out, given)


def inherited_flags(tuned: Path, given: dict[str, Any]) -> dict[str, Any]:
    """What a run that starts from a tuned file takes from it, and from the run that wrote it."""
    _, t, _ = read_tuned(path := tuned_file(tuned))
    flags = {"method": t.method, "heads": t.heads, "points": t.points, "rank": t.rank}
    return flags | {"weights": None} | data_flags(path.parent, given)


def data_flags(out: Path, given: dict[str, Any]) -> dict[str, Path]:
    """Where the run in `out` had its data, unless that is given anew."""
    if given.keys() & {"data", "annotations"}:
        return {}
    flags = stored_about(out).get("flags", {})
    paths = {name: Path(flags[name]) for name in DATA_FLAGS if name in flags}
    if not paths and not (out / "scenes").exists():  # the demo writes its own
        advice = "repeat its --data" + " and --weights" * ("tuned" not in given)
        raise InputError(f"{out} does not say where its data is: {advice}")
    return paths
