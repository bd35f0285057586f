"""The default learning rates' sweep: two epochs of nano, on scenes that are not the demo's.

    python -m notebooks.experiments.sweep_rates

The work is in runs/sweep. Run the command again to resume it.
"""

import json
from pathlib import Path

import train
from mpi.data.scenes import write_scenes

RATES = {"mpi": [1e-4, 3e-3, 1e-2, 2e-2, 3e-2, 1e-1], "full": [1e-4, 4e-4, 1.6e-3]}

if __name__ == "__main__":
    work, rows = Path("runs/sweep"), []
    scenes = write_scenes(work / "scenes", {"train": 600, "val": 150}, seed=1)
    for method, rates in RATES.items():
        for rate in rates:
            out = work / f"{method}-{rate}"
            if not (out / "metrics.json").exists():
                flags = f"--weights nano --method {method} --lr {rate} --batch-size 8 --epochs 2"
                train.main(f"{flags} --data {scenes} --out {out} --resume".split())
            scores = json.loads((out / "metrics.json").read_text())
            rows.append(f"{method} {rate}: {scores['zero_shot']['mAP']:.1f} to {scores['mAP']:.1f}")
    print("\n".join(rows))
