"""Does MPI learn position when there is some to learn? Only one region's objects are labelled.

    python -m notebooks.experiments.position

The work is in runs/position, and the results, which notebook 7 reads, go into results/.
Run the command again to resume it.
"""

import json
from pathlib import Path

import torch

import mpi
import train
from mpi.data.scenes import write_scenes
from mpi.files import write_json, write_tensors
from notebooks.course import REGIONS, RESULTS, SEEDS, SIZE, constant, labelled, mean_ap, streets
from notebooks.experiments.points import RECIPE


def write_region(folder: Path, region: str) -> Path:
    """The scenes of points.py, in which the objects outside the region are background."""
    write_scenes(folder, {"train": 256, "val": 1}, width=SIZE)
    coco = json.loads((folder / "train.json").read_bytes())
    x, y, w, h = torch.tensor([box["bbox"] for box in coco["annotations"]]).T
    inside = REGIONS[region](x + w / 2, y + h / 2)
    boxes = [box for box, kept in zip(coco["annotations"], inside, strict=True) if kept]
    write_json(folder / "train.json", coco | {"annotations": boxes})
    return folder


if __name__ == "__main__":
    scores: dict = {}
    learned = {}
    for region in REGIONS:
        data = write_region(Path("runs/position", region), region)
        test = labelled(streets(96), region)
        own = scores[region] = {"zero-shot": mean_ap(mpi.load("nano"), test), "constant": []}
        for method in ("bias", "mpi", "mpi-grid"):
            for seed in SEEDS:
                out = data / f"{method}-{seed}"
                flags = f"{RECIPE} --method {method} --seed {seed} --data {data} --out {out}"
                train.main(flags.split(), scoring=False)
                model = mpi.load(tuned=out)
                p = model.insertions((SIZE, SIZE), model.prompt())
                own.setdefault(method, []).append(mean_ap(model, test, p))
                if method == "mpi":
                    flat = {point: constant(x) for point, x in p.items()}
                    own["constant"].append(mean_ap(model, test, flat))
                if method != "bias":
                    learned[f"{region}/{method}/{seed}"] = p["enhancer.5.image"].half()
        print(region, own, flush=True)
    write_json(RESULTS / "position.json", scores)
    write_tensors(RESULTS / "position.safetensors", learned, {})
