"""The flags of train.py and eval.py. Parsing needs no torch, so mistakes are answered at once."""

import math
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NoReturn

from mpi.run.help import HELP

PAPER = {"lr": 1e-4, "batch_size": 16, "epochs": 12, "tile": 800, "overlap": 150, "enlarge": 1.5}
DEMO: dict[str, Any] = {"weights": "nano", "batch_size": 8, "max_steps": 150}


def whole(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text} is not a whole number")
    return int(text)


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ArgumentTypeError(f"{text} is not above 0")
    return float(text)


def random_seed(text: str) -> int:
    if whole(text) >= 2**64:
        raise ArgumentTypeError(f"{text[:40]} is too large for a seed")
    return int(text)


def score(text: str) -> float:
    if positive(text) > 1:
        raise ArgumentTypeError(f"{text} is above 1: for 30%, give 0.3")
    return float(text)


def count(text: str) -> int:
    positive(text)
    return whole(text)


def names(text: str) -> list[str]:
    listed = list(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))
    if not listed:
        raise ArgumentTypeError("give at least one name")
    return listed


def worded(text: str) -> dict[str, str]:
    """ "Car,Van=truck" gives each name its words, or "" for its own."""
    pairs = [name.partition("=") for name in names(text)]
    return {name.strip(): words.strip() for name, _, words in pairs}


def flag(kind: Any, metavar: str | None, default: Any = None, **more: Any) -> Any:
    """A field that is also a flag. `kind` turns the flag's text into the field's value."""
    return field(default=default, metadata={"type": kind, "metavar": metavar, **more})


def switch() -> Any:
    return field(default=False, metadata={"action": "store_true"})


@dataclass(frozen=True)
class Flags:
    data: Path | None = flag(Path, "DIR")
    annotations: Path | None = flag(Path, "FILE")
    weights: str | None = flag(str, "NAME")
    tuned: Path | None = flag(Path, "RUN")
    classes: dict[str, str] | None = flag(worded, "NAMES")
    tile: int | None = flag(count, "PX")
    overlap: int | None = flag(whole, "PX")
    enlarge: float | None = flag(positive, "FACTOR")
    paper: bool = switch()
    precision: str | None = flag(str, None, choices=["fp32", "bf16"])
    micro_batch: int | None = flag(count, "TILES")
    workers: int = flag(count, "N", 8)
    seed: int = flag(random_seed, "N", 0)
    out: Path | None = flag(Path, "DIR")


@dataclass(frozen=True)
class TrainFlags(Flags):
    """Tune Grounding DINO. With no data, run the demo on generated streets."""

    images: Path | None = flag(Path, "DIR")
    val_annotations: Path | None = flag(Path, "FILE")
    val_images: Path | None = flag(Path, "DIR")
    method: str = flag(str, "NAME", "mpi")
    heads: int = flag(count, "M", 12)
    points: Sequence[str] = flag(names, "NAMES", ("all",))
    rank: int | None = flag(count, "R")
    epochs: int = flag(count, "N", 12)
    max_steps: int | None = flag(count, "N")
    batch_size: int = flag(count, "TILES", 16)
    lr: float | None = flag(positive, "RATE")
    resume: bool = switch()

    @property
    def name(self) -> str:
        """Of the run's folder, unless --out gives one."""
        return self.method if self.data or self.annotations else "demo"


@dataclass(frozen=True)
class EvalFlags(Flags):
    """Score a detector on labelled images, or detect and draw on any images."""

    images: Sequence[Path] = flag(Path, "PATH", (), nargs="+")
    split: str = flag(str, None, "val", choices=["train", "val", "test"])
    threshold: float = flag(score, "SCORE", 0.3)
    detections: Path | None = flag(Path, "FILE")
    subset: int | None = flag(count, "N")


class Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")


def parse(kind: type[Flags], argv: list[str] | None) -> tuple[dict[str, Any], Parser]:
    """Only the flags that were given, and those that --paper stands for."""
    parser = Parser(description=kind.__doc__, allow_abbrev=False, argument_default=SUPPRESS)
    for f in fields(kind):
        help = HELP.get(f"eval {f.name}" if kind is EvalFlags else f.name, HELP[f.name])
        parser.add_argument(f"--{f.name.replace('_', '-')}", help=help, **f.metadata)
    given = vars(parser.parse_args(argv))
    if "data" in given and "annotations" in given:
        parser.error("give --data or --annotations, not both")
    for name, value in PAPER.items():
        if "paper" in given and hasattr(kind, name) and given.setdefault(name, value) != value:
            parser.error(f"--paper sets --{name.replace('_', '-')} to {value}")
    return given, parser


def train_flags(argv: list[str] | None) -> TrainFlags:
    given, parser = parse(TrainFlags, argv)
    # These import torch, so they wait until the flags are known to be well formed.
    from mpi.methods.table import method_name
    from mpi.run.checkpoints import inherited_flags, stored_flags
    from mpi.system.files import default_folder

    if "method" in given:
        given["method"] = method_name(given["method"])
    inherited = inherited_flags(given["tuned"], given) if "tuned" in given else {}
    if "resume" in given and "out" not in given:
        given["out"] = default_folder(TrainFlags(**inherited | given).name)
    stored = inherited | (stored_flags(given["out"], given) if "resume" in given else {})
    f = TrainFlags(**stored | given)
    if bool(f.annotations) != bool(f.images) or (f.val_annotations and not f.images):
        parser.error("--annotations and --images go together, and --val-annotations needs both")
    if f.val_images and not f.val_annotations:
        parser.error("--val-images goes with --val-annotations")
    if "rank" in given and "lora" not in f.method:
        parser.error("--rank is for --method lora or hashed-lora")
    if f.name == "demo":
        f = replace(f, **DEMO | stored | given)
    if "epochs" in given and "max_steps" not in stored | given:  # the demo's own steps give way
        f = replace(f, max_steps=None)
    return f


def eval_flags(argv: list[str] | None) -> EvalFlags:
    given, parser = parse(EvalFlags, argv)
    f = EvalFlags(**given)
    labelled = f.data or f.annotations
    if f.annotations and not f.detections and len(f.images) != 1:
        parser.error("--annotations needs one folder as --images, or --detections")
    if f.data and f.images:
        parser.error("--data finds its own images; --images goes with --annotations")
    if not labelled and (f.detections or not (f.images and (f.classes or f.tuned))):
        parser.error("give --data or --annotations, or --images with --classes or --tuned")
    if f.detections and (f.tuned or f.weights):
        parser.error("--detections scores a file, so it takes no --weights or --tuned")
    return f
