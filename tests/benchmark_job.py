"""Time the work around the model, on generated data of SODA-D's size.

python tests/benchmark_job.py [--scale 0.25]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import numpy as np
import torch
from benchmark import hardware, peak_gigabytes
from helpers import CLASSES, ROOT, labelled
from PIL import Image
from torchvision.ops import box_convert

from mpi.data.batches import Batches
from mpi.data.coco import read_coco
from mpi.data.tiles import Tiling
from mpi.results.detection import Seen
from mpi.results.metrics import score
from mpi.results.rows import write_results

SIZE = (3400, 2500)


def write_split(folder, split, images, boxes):
    """Every image is a link to one JPEG of about SODA-D's megabyte."""
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.random((boxes, 2)) * SIZE * 0.98, rng.uniform(6, 45, (boxes, 2))])
    for id in range(images):
        os.link(folder / "photo.jpg", folder / f"{split}{id}.jpg")
    coco = {
        "images": [
            {"id": id, "file_name": f"{split}{id}.jpg", "width": SIZE[0], "height": SIZE[1]}
            for id in range(images)
        ],
        "categories": [{"id": id, "name": name} for id, name in enumerate(CLASSES)],
        "annotations": [
            {"image_id": i % images, "category_id": int(rng.integers(9)), "bbox": box}
            for i, box in enumerate(rows.round(1).tolist())
        ],
    }
    (folder / f"{split}.json").write_text(json.dumps(coco))


def seconds_to_first_step(folder, weights):
    """From the command to its first checkpoint, which is written just before step 1."""
    start, out = time.perf_counter(), folder / "run"
    command = [sys.executable, ROOT / "train.py", "--data", folder, "--out", out]
    with subprocess.Popen([*command, "--weights", weights, "--tile", "800"]) as process:
        while not (out / "state.safetensors").exists():
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    return time.perf_counter() - start


def tiles_per_second(data, tiling, workers):
    data.photos = data.photos[:20]
    batches, start = Batches(data, tiling, 4, 0), time.perf_counter()
    return sum(len(b.pixels) for b in batches.load(range(20), workers)) / (
        time.perf_counter() - start
    )


def detect_at_random(photo, tiling):
    """100 boxes a tile, of which three lie on each true box that the tile holds."""
    tiles = []
    for w in tiling.windows(*SIZE):
        true = (torch.tensor(photo.boxes).float() - torch.tensor([w.x, w.y] * 2)) / w.width
        true = true[((true > 0) & (true < 1)).all(1)].repeat(3, 1)[:100]
        boxes = torch.rand(100, 4) * torch.tensor([1, 1, 0.04, 0.04]) + 0.005
        boxes[: len(true)] = box_convert(true, "xyxy", "cxcywh")
        tiles.append([boxes + 0.001 * torch.randn(100, 4), 0.2 * torch.rand(100, 9)])
    return Seen(0, SIZE, tiling, tiling.windows(*SIZE), tiles)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="of SODA-D's number of images")
    parser.add_argument("--weights", default="nano", help="for train.py")
    parser.add_argument("--paper", action="store_true", help="SODA-D's tiles, merging and scoring")
    args = parser.parse_args()
    tiling = Tiling((800, 800), (1200, 1200) if args.paper else (800, 800), 150, paper=args.paper)
    print(hardware())
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        noise = np.random.default_rng(0).integers(256, size=(200, 272, 3), dtype=np.uint8)
        Image.fromarray(noise).resize(SIZE).save(folder / "photo.jpg")
        for split, images in [("train", 12_000), ("val", 7_400)]:
            images = int(images * args.scale)
            write_split(folder, split, images, images * 280 // 12)
        print(f"\ntraining starts after {seconds_to_first_step(folder, args.weights):.1f} s")
        for workers in (1, 2):
            rate = tiles_per_second(labelled(folder / "val.json"), tiling, workers)
            print(f"{workers} workers cut {rate:.1f} tiles a second")

        data, found, merging = read_coco(folder / "val.json"), [], 0
        for photo in data.photos:
            seen, start = detect_at_random(photo, tiling), time.perf_counter()
            found.append(seen.pairs())
            merging += time.perf_counter() - start
        merged = time.perf_counter()
        score(data, found, tiling.protocol)
        scored = time.perf_counter()
        write_results(folder / "found.json", found, range(len(found)), list(data.ids.values()))
        print(f"{sum(len(d.scores) for d in found):,} boxes in {peak_gigabytes():.1f} GB:", end=" ")
        print(f"merged in {merging:.0f} s, scored in {scored - merged:.0f} s,", end=" ")
        print(f"written in {time.perf_counter() - scored:.0f} s")
