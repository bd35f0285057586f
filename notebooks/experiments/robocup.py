"""Table I in miniature, on real photos: learn only the large objects, then tune on the small.

    python -m notebooks.experiments.robocup DIR

DIR holds images/, annotations/train.json and annotations/val.json. The work is in runs/robocup.
Run the command again to resume it.
"""

import json
import random
import shutil
import sys
from pathlib import Path

import numpy as np

import train
from mpi.data.batches import clip_boxes
from mpi.data.coco import read_coco
from mpi.data.images import read_image
from mpi.data.tiles import Window
from mpi.system.files import write_json
from notebooks.experiments import tables

SMALL = 1024  # px², as in the paper's mAP
CROP = 224  # px: two of nano's tiles


def write_half(source: Path, folder: Path, small: bool) -> Path:
    """A copy in which training sees only the small objects, or only the large."""
    shutil.copytree(source / "images", folder / "images", dirs_exist_ok=True)
    shutil.copy(source / "annotations/val.json", folder)
    coco = json.loads((source / "annotations/train.json").read_bytes())
    for box in coco["annotations"]:  # training paints over the ignored ones
        box["ignore"] = (box["area"] <= SMALL) != small
    write_json(folder / "train.json", coco)
    return folder


def write_crops(source: Path, folder: Path) -> Path:
    """Up to two crops of each validation photo, each with a small object at a random place."""
    data, rng = read_coco(source / "annotations/val.json", source / "images"), random.Random(0)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    images, boxes = [], []
    for photo in data.photos:
        small = photo.boxes[photo.areas <= SMALL].astype(int).tolist()
        for x0, y0, x1, y1 in rng.sample(small, min(2, len(small))):
            x, y = (
                rng.randint(max(0, end - CROP), min(start, length - CROP))
                for start, end, length in zip((x0, y0), (x1, y1), photo.size, strict=True)
            )
            id = len(images)
            images.append({"id": id, "file_name": f"{id}.png", "width": CROP, "height": CROP})
            crop = read_image(photo.path).crop((x, y, x + CROP, y + CROP))
            crop.save(folder / f"images/{id}.png", compress_level=1)
            [cut], _ = clip_boxes(photo, [Window(x, y, CROP, CROP)])
            for box, whole, label in zip(cut, photo.boxes, photo.labels.tolist(), strict=True):
                bbox = [*(box[:2] - (x, y)).tolist(), *(box[2:] - box[:2]).tolist()]
                if min(bbox[2:]) > 0:  # an object that the crop cuts is neither wanted nor false
                    row = {"image_id": id, "category_id": label, "bbox": bbox}
                    boxes.append(row | {"ignore": not np.allclose(box, whole, rtol=0, atol=1)})
    classes = [{"id": id, "name": name} for id, name in enumerate(data.classes)]
    write_json(
        folder / "crops.json", {"images": images, "annotations": boxes, "categories": classes}
    )
    return folder / "crops.json"


if __name__ == "__main__":
    source, work = Path(sys.argv[1]), Path("runs/robocup")
    large, small = (write_half(source, work / size, size == "small") for size in ("large", "small"))
    train.main(
        f"--data {large} --weights nano --method full --lr 1e-3 --batch-size 8 --tile 128 "
        f"--max-steps 5000 --out {work}/base --resume".split(),
        validate=False,
    )
    tables.main(
        f"I --data {small} --split val --also {write_crops(source, work / 'crops')} --out {work} "
        f"--weights {work}/base --batch-size 8 --max-steps 300 --add bias lora hashed-lora".split()
    )
