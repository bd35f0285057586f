"""The paper in miniature, on real photos: learn only the large objects, then tune MPI on the small.

    python -m notebooks.experiments.large_then_small DIR

DIR holds images/, annotations/train.json and annotations/val.json. The work is in
runs/large_then_small. Run the command again to resume it.
"""

import json
import sys
from pathlib import Path

import train

SMALL = 1024  # px², as in the paper's mAP

if __name__ == "__main__":
    data, work = Path(sys.argv[1]), Path("runs/large_then_small")
    work.mkdir(parents=True, exist_ok=True)
    stages = {
        "large": "--weights nano --method full --lr 1e-3 --max-steps 5000",
        "small": f"--weights {work}/large --method mpi --max-steps 1000",
    }
    for size, flags in stages.items():
        if (work / size / "metrics.json").exists():
            continue
        coco = json.loads((data / "annotations/train.json").read_bytes())
        for box in coco["annotations"]:  # training paints over the ignored ones
            box["ignore"] = (box["area"] <= SMALL) != (size == "small")
        (work / f"{size}.json").write_text(json.dumps(coco))
        train.main(
            f"{flags} --batch-size 8 --annotations {work}/{size}.json --out {work}/{size}".split()
            + ["--images", f"{data}/images", "--val-annotations", f"{data}/annotations/val.json"]
            + ["--resume"]
        )
