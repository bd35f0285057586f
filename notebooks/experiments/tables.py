"""The paper's Tables I to IV, for any data and weights, as JSON, Markdown and a plot.

    python -m notebooks.experiments.tables I II III --data DIR --out runs/tables

Flags that are not listed here go to train.py. Run the command again to resume it.
"""

import json
import statistics
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import mpi
import train
from mpi import devices
from mpi.data.export import find_files
from mpi.data.splits import read_split
from mpi.errors import InputError, NotFinite, one_line_errors
from mpi.files import read_tensors, write_json
from mpi.methods.table import method_name
from mpi.run.flags import train_settings
from mpi.run.folder import with_folder
from mpi.run.scoring import score_model
from mpi.settings import Settings
from notebooks.experiments.table_files import write_table

ZERO_SHOT, ENLARGED = "zero-shot", "enlarge-only"  # the second has the tiles that tuning would use
TABLES: dict[str, Any] = {  # a row is a method and its flags, with the mAP that the paper gives it
    "I": {
        ZERO_SHOT: 14.0,
        ENLARGED: None,
        "coop-dec": 25.8,
        "vpt-dec": 25.4,
        "coop": 18.8,
        "vpt": 18.2,
        "adapter": 22.8,
        "mpi": 25.7,
        "full": 32.7,
    },
    "II": {
        "mpi": 26.5,
        "mpi --points enhancer,decoder": 26.3,
        "mpi --points input,decoder": 24.6,
        "mpi --points input,enhancer": 26.5,
    },
    "III": {"mpi --heads 24": 26.7, "mpi": 26.5, "mpi --heads 6": 26.2, "mpi --heads 3": 25.6},
    "IV": {
        f"{name} --weights {swin}": mAP
        for swin, scores in [
            ("tiny", [14.3, 26.4, 19.4, 26.5]),
            ("base", [15.1, 27.2, 21.2, 26.8]),
            ("large", [17.6, 30.1, 18.3, 30.5]),
        ]
        for name, mAP in zip([ZERO_SHOT, "coop-dec", "coop", "mpi"], scores, strict=True)
    },
}


class Run:
    """One row at one rate and seed. Whatever is finished is read back from its folder."""

    def __init__(self, args: Namespace, row: str, rate: float | None, seed: int) -> None:
        name, *flags = row.split()
        self.name, self.tuned = name, name not in (ZERO_SHOT, ENLARGED)
        self.out = args.out / row.replace(" ", "") / f"lr-{rate or 'default'}-seed-{seed}"
        flags = [*args.flags, *flags, "--method", name if self.tuned else "mpi", "--resume"]
        flags += ["--data", str(args.data), "--seed", str(seed), "--out", str(self.out)]
        self.flags = flags + (["--lr", str(rate)] if rate else [])

    def scores(self, split: str | Path) -> dict[str, Any]:
        """On a split of the data, or on another COCO file."""
        if not (path := self.out / f"scores-{Path(split).stem}.json").exists():
            s, device = train_settings(self.flags), devices.start()
            if self.tuned:  # a table reports the last step; a finished run has none left to take
                with with_folder(s.model_copy(update={"scoring": False, "resume": True})):
                    train.train(s.model_copy(update={"scoring": False}), device)
            model = mpi.load(s.weights, self.out if self.tuned else None).to(device)
            if self.name == ENLARGED:  # MPI before its first step changes nothing but the tiles
                tiles = s.model_dump(include={"tile", "overlap", "enlarge", "paper"})
                mpi.adapt(model, read_split(s.data, "train", s), **tiles)
            if isinstance(split, Path):
                other = Settings(annotations=split, images=[split.parent / "images"])
                data = read_split(split, "val", other, model.tuning)
            else:
                data = read_split(s.data, split, s, model.tuning)
            clock = time.perf_counter()
            scores = score_model(model, data, s, f"{self.out} on {split}").scores
            seconds = (time.perf_counter() - clock) / len(data.photos)  # for each image
            self.out.mkdir(parents=True, exist_ok=True)
            write_json(path, scores | {"seconds": seconds})
        return json.loads(path.read_text())

    def cost(self) -> dict[str, Any]:
        if not self.tuned:
            return {"parameters": 0, "rate": None, "seconds": None}
        tensors = read_tensors(self.out / "tuned.safetensors")
        log = [json.loads(line) for line in (self.out / "log.jsonl").read_text().splitlines()]
        return {
            "parameters": sum(x.numel() for x in tensors.values()),
            "rate": json.loads((self.out / "settings.json").read_text())["lr"],
            "seconds": statistics.median(entry["seconds"] for entry in log),
        }


def sweep(args: Namespace, row: str) -> dict[float, float]:
    """Validation mAP by rate: factors of 4, until the best has a worse one on each side."""
    tried: dict[float, float] = {}
    wanted = [5e-3, 2e-2]
    while new := [rate for rate in wanted if rate not in tried]:
        try:
            tried[new[0]] = Run(args, row, new[0], 0).scores("val")["mAP"] or 0.0
        except NotFinite:
            tried[new[0]] = 0.0
        if len(tried) > 1:
            best = max(tried, key=tried.__getitem__)  # the earliest of equals, so this ends
            wanted = [best / 4, best * 4]
    return dict(sorted(tried.items()))


def measure(args: Namespace, row: str) -> dict[str, Any]:
    name = row.split()[0]
    swept = row if row in args.add else name  # Tables II to IV take their rates from Table I
    tuned = name not in (ZERO_SHOT, ENLARGED)
    rates = sweep(args, swept) if args.sweep and tuned else {}
    rate = max(rates, key=rates.__getitem__, default=None)
    held_out = args.split == "val" and not find_files(args.data)["val"]  # other images by seed
    seeds = args.seeds if tuned or held_out else 1
    runs = [Run(args, row, rate, seed) for seed in range(seeds)]
    scores = {Path(s).stem: [run.scores(s) for run in runs] for s in [args.split, *args.also]}
    cost = min((run.cost() for run in runs), key=lambda cost: cost["seconds"] or 0)  # least busy
    return {"row": row, **cost, "sweep": rates, "scores": scores}


def write_tables(args: Namespace) -> None:
    settings, path = [str(args.data.resolve()), *args.flags], args.out / "settings.json"
    if path.exists() and (then := json.loads(path.read_text())) != settings:
        raise InputError(f"{args.out} holds runs of {' '.join(then)}: choose another --out")
    for table in args.tables:
        rows = TABLES[table] | dict.fromkeys(args.add if table == "I" else [])
        results = []
        for row, mAP in rows.items():
            results.append(measure(args, row) | {"paper": mAP})
            write_json(path, settings)  # only now, so that a mistyped flag can be mended
        write_table(results, args.out / f"table-{table}")


def row(text: str) -> str:
    name, *flags = text.split()
    return " ".join([method_name(name), *flags])


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("tables", nargs="+", choices=TABLES)
    add("--data", type=Path, required=True, metavar="DIR")
    add("--out", type=Path, default=Path("runs/tables"), metavar="DIR")
    add("--split", choices=["val", "test"], default="test", help="to report on (default test)")
    add("--also", type=Path, nargs="+", default=[], help="more COCO files, each beside its images/")
    add("--add", type=row, nargs="+", default=[], help='more rows for Table I: "lora --rank 8"')
    add("--seeds", type=int, choices=range(1, 100), metavar="N", default=1)
    add("--sweep", action="store_true", help="choose each method's rate on the validation split")
    args, flags = parser.parse_known_args(argv)
    if len({"val", "test", *(path.stem for path in args.also)}) != 2 + len(args.also):
        parser.error("the files of --also need names that differ, and are not val or test")
    with one_line_errors():
        write_tables(Namespace(**vars(args), flags=flags))


if __name__ == "__main__":
    main()
