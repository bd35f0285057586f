"""From the command line to settings. A flag outranks a stored run, and that outranks a default."""

import re
from argparse import SUPPRESS, ArgumentParser
from pathlib import Path

from pydantic import ValidationError

from mpi.data.dataset import typed_classes
from mpi.errors import InputError, explain, reading, refuse
from mpi.methods.table import ONLY_FOR, method_name
from mpi.mhp import select_points
from mpi.run.folder import STATE, default_folder
from mpi.settings import EvalSettings, Settings, TrainSettings
from mpi.weights.tuned import read_header, tuned_file

PAPER = {"lr": 1e-4, "batch_size": 16, "epochs": 12, "tile": 800, "overlap": 150, "enlarge": 1.5}
DEMO = {"weights": "nano", "batch_size": 8, "max_steps": 150}
DATA = {"data", "annotations", "images", "val_annotations", "val_images"}
FREE = DATA | {"weights", "tuned", "device", "micro_batch", "workers"}  # to change on resuming
READERS: dict = {"classes": typed_classes, "method": method_name}
READERS["points"] = lambda text: select_points(list(typed_classes(f"{text},")))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse(kind: type[Settings], argv: list[str] | None) -> dict:
    """Only the flags that were given, and those that --paper stands for."""
    parser = ArgumentParser(usage=SUPPRESS, description=kind.__doc__, allow_abbrev=False)
    for name, field in kind.model_fields.items():
        how: dict = {"action": "store_true"} if field.annotation is bool else {}
        how |= {"nargs": "+"} if field.annotation == list[Path] else {}
        if text := (field.description or "").format(field.default):
            parser.add_argument(flag(name), help=text, default=SUPPRESS, **how)
    typed = vars(parser.parse_args(argv))
    typed |= {name: read(typed[name]) for name, read in READERS.items() if name in typed}
    try:
        given = kind(**typed).model_dump(exclude_unset=True)
    except ValidationError as error:
        raise InputError(flag(explain(error))) from None
    refuse("data" in given and len(given.keys() & DATA) > 1, "--data finds its own files")
    for name in PAPER.keys() & kind.model_fields.keys() if "paper" in given else []:
        value = given.setdefault(name, PAPER[name])
        refuse(value != PAPER[name], f"--paper sets {flag(name)} to {PAPER[name]}")
    return given


def stored_in(folder: Path, given: dict) -> dict:
    """The settings of the run in this folder, without its data if that is given anew."""
    with reading(folder / STATE, "training state"):
        stored = read_header(folder / STATE)["settings"] if (folder / STATE).exists() else {}
        stored = TrainSettings(**stored).model_dump(exclude_unset=True)
    if given.keys() & {"data", "annotations"}:
        return {name: x for name, x in stored.items() if name not in DATA}
    known = any(map(stored.get, DATA)) or (folder / "scenes").exists()  # the demo has its own
    refuse(not known, f"{folder} does not say where its data is: give --data")
    return stored


def new_run(given: dict) -> TrainSettings:
    """A tuned file brings its method, and the run that wrote it brings its data."""
    flags: dict = {}
    if "tuned" in given:
        path = tuned_file(given["tuned"])
        tuning, stored = read_header(path)["tuning"], stored_in(path.parent, given)
        flags = {name: getattr(tuning, name) for name in ("method", *ONLY_FOR)} | {"weights": None}
        flags |= {name: stored[name] for name in stored.keys() & DATA}
    if not any(map((flags | given).get, DATA)):
        flags = DEMO | flags | ({"max_steps": None} if "epochs" in given else {})
    return TrainSettings.model_validate(flags | given | {"resume": False})


def train_settings(argv: list[str] | None) -> TrainSettings:
    given = parse(TrainSettings, argv)
    out = "resume" in given and (given.get("out") or default_folder(new_run(given)))
    if out and (out / STATE).exists():
        stored = stored_in(out, given)
        for name in sorted(given.keys() & stored.keys() - FREE):
            change = f"{flag(name)} was {stored[name]}, and is now {given[name]}"
            refuse(ascii(given[name]) != ascii(stored[name]), f"cannot resume {out}: {change}")
        s = TrainSettings.model_validate(stored | given | {"out": out})
    else:
        refuse(out and not given.keys() & {*DATA, "tuned"}, f"{out} has no {STATE} to resume")
        s = new_run(given)
    refuse(len(s.images) != bool(s.annotations), "--annotations goes with one folder as --images")
    refuse(s.val_annotations and not s.annotations, "--val-annotations goes with --annotations")
    refuse(s.val_images and not s.val_annotations, "--val-images goes with --val-annotations")
    for name in ONLY_FOR.keys() & given:
        refuse(not re.search(ONLY_FOR[name], s.method), f"--{name} does nothing for {s.method}")
    return s


def eval_settings(argv: list[str] | None) -> EvalSettings:
    s = EvalSettings(**parse(EvalSettings, argv))
    pictured = s.detections or len(s.images) == 1
    refuse(s.annotations and not pictured, "--annotations needs one folder as --images")
    unlabelled = s.images and (s.classes or s.tuned) and not s.detections
    refuse(not s.labels and not unlabelled, "give --data, or --images with --classes or --tuned")
    refuse(s.detections and (s.tuned or s.weights), "--detections takes no --weights or --tuned")
    return s
