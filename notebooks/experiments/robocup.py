"""Table I in miniature, on real photos: learn only the large objects, then tune on the small.

    python -m notebooks.experiments.robocup DIR

DIR holds images/, annotations/train.json and annotations/val.json. The work is in runs/robocup.
Run the command again to resume it.
"""

import json
import shutil
import sys
from pathlib import Path

import train
from mpi.files import write_json
from notebooks.experiments import tables

SMALL = 1024  # px², as in the paper's mAP
EVERY = 6  # validation photo is scored, because one takes hundreds of tiles
ROWS = [tables.ZERO_SHOT, tables.ENLARGED, "mpi", "mpi-grid", "bias", "lora", "hashed-lora", "full"]


def write_half(source: Path, folder: Path, small: bool) -> Path:
    """A copy in which training sees only the small objects, or only the large."""
    shutil.copytree(source / "images", folder / "images", dirs_exist_ok=True)
    val = json.loads((source / "annotations/val.json").read_bytes())
    ids = {image["id"] for image in val["images"][::EVERY]}
    boxes = [box for box in val["annotations"] if box["image_id"] in ids]
    write_json(folder / "val.json", val | {"images": val["images"][::EVERY], "annotations": boxes})
    coco = json.loads((source / "annotations/train.json").read_bytes())
    for box in coco["annotations"]:  # training paints over the ignored ones
        box["ignore"] = (box["area"] <= SMALL) != small
    write_json(folder / "train.json", coco)
    return folder


if __name__ == "__main__":
    source, work = Path(sys.argv[1]), Path("runs/robocup")
    large, small = (write_half(source, work / size, size == "small") for size in ("large", "small"))
    train.main(
        f"--data {large} --weights nano --method full --lr 1e-3 --batch-size 8 --tile 128 "
        f"--crowds ignore --max-steps 5000 --precision fp32 --out {work}/base --resume".split(),
        scoring=False,
    )
    tables.TABLES["I"] = {row: tables.TABLES["I"].get(row) for row in ROWS}
    tables.main(
        f"I --data {small} --split val --out {work} --seeds 3 --precision fp32 "
        f"--weights {work}/base --batch-size 8 --max-steps 300 --crowds ignore".split()
    )
