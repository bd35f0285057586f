"""The flags of train.py and eval.py. Nothing here needs torch, so mistakes are answered at once."""

import io
import math
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from mpi.errors import InputError

METHODS = ["mpi", "bias", "coop", "coop-dec", "vpt", "vpt-dec", "adapter", "lora", "hashed-lora"]
METHODS += ["full"]
PAPER = {"lr": 1e-4, "batch_size": 16, "epochs": 12, "tile": 800, "overlap": 150, "enlarge": 1.5}


class Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")


def whole(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text} is not a whole number")
    return int(text)


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ArgumentTypeError(f"{text} is not above 0")
    return float(text)


def count(text: str) -> int:
    positive(text)
    return whole(text)


def names(text: str) -> list[str]:
    listed = list(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))
    if not listed:
        raise ArgumentTypeError("give at least one name")
    return listed


def method(text: str) -> str:
    """In one order, so that lora+mpi and mpi+lora are the same run."""
    chosen = {name.strip() for name in text.lower().split("+")}
    if not chosen <= set(METHODS):
        raise ArgumentTypeError(f"{text} is none of {', '.join(METHODS)}, or several joined by +")
    if "full" in chosen and len(chosen) > 1:
        raise ArgumentTypeError("full already trains everything, so it combines with nothing")
    for one, other in [("mpi", "bias"), ("lora", "hashed-lora")]:
        if {one, other} <= chosen:
            raise ArgumentTypeError(f"{one} and {other} go in the same places: choose one")
    return "+".join(sorted(chosen, key=METHODS.index))


def shared_flags(description: str) -> Parser:
    parser = Parser(description=description, allow_abbrev=False)
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group().add_argument
    source("--data", type=Path, metavar="DIR", help="a COCO-format export; its splits are found")
    source("--annotations", type=Path, metavar="FILE", help="one COCO file, with --images")
    add("--weights", help="tiny (default), base, large, nano, or a path, URL or hub id")
    add("--tile", type=count, metavar="PX", help="a tile's side (default 800; 128 for nano)")
    add("--overlap", type=whole, metavar="PX", help="between tiles (default 150; 32 for nano)")
    add("--enlarge", type=positive, metavar="FACTOR", help="resize each tile by this (default 1)")
    add("--paper", action="store_true", help="the paper's recipe and SODA-D's protocol")
    add("--precision", choices=["fp32", "bf16"], help="default: bf16 on a GPU that has it")
    add("--micro-batch", type=count, metavar="TILES", help="tiles per forward pass; sets memory")
    add("--workers", type=count, default=8, help="threads that read images (default 8)")
    add("--out", type=Path, metavar="DIR", help="default: a new folder under runs/")
    return parser


def parse(parser: Parser, argv: list[str] | None) -> Namespace:
    args = parser.parse_args(argv)
    for name, value in PAPER.items():
        if args.paper and name in args:
            if getattr(args, name) not in (None, value):
                parser.error(f"--paper sets --{name.replace('_', '-')} to {value}")
            setattr(args, name, value)
    return args


def train_flags(argv: list[str] | None) -> Namespace:
    parser = shared_flags("Tune Grounding DINO. With no data, run the demo on generated streets.")
    add = parser.add_argument
    add("--images", type=Path, metavar="DIR", help="the folder that file names start from")
    add("--val-annotations", type=Path, metavar="FILE", help="default: hold out a fifth")
    add("--method", type=method, default="mpi", help=f"{', '.join(METHODS)}, or as mpi+lora")
    add("--heads", type=count, default=12, metavar="M", help="tiny MLPs (default 12)")
    add("--points", type=names, default="input,enhancer,decoder", help="these groups, or names")
    add("--rank", type=count, help="of lora (default 3), or hashed-lora (12); a third for nano")
    add("--epochs", type=count, help="default 12")
    add("--max-steps", type=count, help="train for this many steps, in place of --epochs")
    add("--batch-size", type=count, metavar="TILES", help="per step (default 16)")
    add("--lr", type=positive, help="the first step's rate (default: by method and model)")
    add("--seed", type=whole, default=0)
    add("--resume", action="store_true", help="continue the run in --out; repeat its flags")
    args = parse(parser, argv)

    if bool(args.annotations) != bool(args.images) or (args.val_annotations and not args.images):
        parser.error("--annotations and --images go together, and --val-annotations needs both")
    if args.rank and "lora" not in args.method:
        parser.error("--rank is for --method lora or hashed-lora")
    args.demo = not (args.data or args.annotations)
    args.weights = args.weights or ("nano" if args.demo else "tiny")
    args.batch_size = args.batch_size or (8 if args.demo else 16)
    args.epochs = args.epochs or (3 if args.demo else 12)
    return args


def eval_flags(argv: list[str] | None) -> Namespace:
    parser = shared_flags("Score a detector on labelled images, or detect and draw on any images.")
    add = parser.add_argument
    add("--images", type=Path, nargs="+", metavar="PATH", help="image files or folders")
    add("--split", choices=["train", "val", "test"], default="val", help="of --data (default val)")
    add("--tuned", type=Path, metavar="RUN", help="a tuned file or its folder (default: zero-shot)")
    add("--classes", type=names, help='what to find in unlabelled images: "car,traffic light"')
    add("--threshold", type=positive, default=0.3, help="least score to draw (default 0.3)")
    add("--detections", type=Path, metavar="FILE", help="score these COCO results, with no model")
    add("--subset", type=count, metavar="N", help="score only N images, chosen by --seed")
    add("--seed", type=whole, default=0, help="of --subset, and of a zero-shot held-out split")
    args = parse(parser, argv)

    args.labelled = bool(args.data or args.annotations)
    if args.labelled and args.classes:
        parser.error("--classes is for unlabelled images; labels bring their own classes")
    if args.annotations and not args.detections and len(args.images or []) != 1:
        parser.error("--annotations needs one folder as --images, or --detections")
    if args.data and args.images:
        parser.error("--data finds its own images; --images goes with --annotations")
    if not args.labelled and (
        args.detections or not (args.images and (args.classes or args.tuned))
    ):
        parser.error("give --data or --annotations, or --images with --classes or --tuned")
    if args.detections and (args.tuned or args.weights):
        parser.error("--detections scores a file, so it takes no --weights or --tuned")
    return args


def run_command(command: Callable[[Namespace], None], args: Namespace) -> None:
    """Whatever the user can mend ends in one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # not every console can show every class name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command(args)
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted")
    except (RuntimeError, MemoryError) as error:
        if "memory" not in repr(error).lower():
            raise
        sys.exit("error: out of memory: lower --micro-batch, and if that is 1, --enlarge or --tile")
