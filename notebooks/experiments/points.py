"""What each insertion point is worth when it is tuned alone, on three seeds.

    python -m notebooks.experiments.points

The work is in runs/points, and the results, which notebooks 4 to 6 read, go into results/.
Run the command again to resume it.
"""

from pathlib import Path

import torch

import mpi
import train
from mpi.data.scenes import write_scenes
from mpi.files import write_json, write_tensors
from notebooks.course import RESULTS, SEEDS, SIZE, constant, mean_ap, streets

RECIPE = f"--weights nano --tile {SIZE} --max-steps 64 --batch-size 4 --resume"
ROWS = {name: f"--points {name}" for name in (*mpi.POINTS, "all")} | {"bias": "--method bias"}

if __name__ == "__main__":
    work, test = Path("runs/points"), streets(96)
    data = write_scenes(work / "scenes", {"train": 256, "val": 1}, width=SIZE)
    scores: dict = {"zero-shot": mean_ap(mpi.load("nano"), test)}
    learned = {}
    for row, flags in ROWS.items():
        scores[row] = {"whole": [], "constant": []}
        for seed in SEEDS:
            out = work / f"{row}-{seed}"
            argv = f"{RECIPE} {flags} --seed {seed} --data {data} --out {out}".split()
            train.main(argv, scoring=False)
            model = mpi.load(tuned=out)
            p = model.insertions((SIZE, SIZE), model.prompt())
            p = {name: x.to(torch.float16).float() for name, x in p.items()}  # as it is stored
            flat = {name: constant(x) for name, x in p.items()}
            scores[row]["whole"].append(mean_ap(model, test, p))
            scores[row]["constant"].append(mean_ap(model, test, flat))
            if row in p:
                learned[f"{row}/{seed}"] = p[row].half()
        print(row, scores[row], flush=True)
    write_json(RESULTS / "points.json", scores)
    write_tensors(RESULTS / "points.safetensors", learned, {})
