"""Time the whole call, from a JPEG to boxes, with Swin-T's stand-in weights.

    python tests/benchmark_photo.py [--sizes 1024x768 4000x3000]

A photo that fits 1333x800 is timed beside transformers' processor and model. A larger one is timed
beside SAHI (`pip install sahi`) around those, with our finest tiles at the photo's own scale.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import numpy as np
import torch
import transformers
from benchmark import alone, hardware, peak_memory
from helpers import CLASSES, write_stand_in
from peer import Peer
from PIL import Image

import mpi
from mpi import devices
from mpi.data.tiles import Tiling

TILING, THRESHOLD = Tiling((1333, 800), (1333, 800), 150, free=True), 0.3


def peer(folder, device):
    model = Peer(folder, "t").model.to(device)
    tokenizer = transformers.BertTokenizer.from_pretrained(folder)
    processor = transformers.GroundingDinoProcessor(
        transformers.GroundingDinoImageProcessor(), tokenizer
    )

    def detect(path):
        image = Image.open(path).convert("RGB")
        [tile, *others] = TILING.windows(*image.size)
        if others:
            return with_sahi(model, processor, image, tile)
        inputs = processor(images=image, text=[CLASSES], return_tensors="pt").to(device)
        return processor.post_process_grounded_object_detection(
            model(**inputs), inputs.input_ids, THRESHOLD, target_sizes=[image.size[::-1]]
        )

    return detect


def with_sahi(model, processor, image, tile):
    from sahi.models.huggingface import HuggingfaceDetectionModel
    from sahi.predict import get_sliced_prediction

    # At these limits the processor leaves a tile as it is, and shrinks SAHI's one whole view.
    short, long = sorted(tile.shown)
    processor.image_processor.size.shortest_edge = short
    processor.image_processor.size.longest_edge = long
    model.model_type = "grounding-dino"  # or SAHI would not give it the words
    wrapped = HuggingfaceDetectionModel(
        model=model,
        processor=processor,
        text_labels=CLASSES,
        confidence_threshold=THRESHOLD,
        device=str(model.device),
    )
    overlaps = TILING.overlap / tile.height, TILING.overlap / tile.width
    return get_sliced_prediction(image, wrapped, tile.height, tile.width, *overlaps)


@torch.no_grad()
def measure(side, folder, photos):
    """The median seconds for all but the first photo, which warms up, and the peak gigabytes."""
    transformers.logging.disable_progress_bar()
    device, seconds = devices.start(), []
    model = None if side == "peer" else mpi.load(folder).to(device)
    detect = (lambda x: mpi.detect(model, x, CLASSES, THRESHOLD)) if model else peer(folder, device)
    for photo in photos:
        start = time.perf_counter()
        with devices.autocast(device, None):
            detect(photo)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:]), peak_memory()


def write_photo(folder, size):
    noise = np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)
    Image.fromarray(noise).resize(size).save(path := folder / "{}x{}.jpg".format(*size))
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=["640x480", "1024x768", "4000x3000"])
    print(f"{hardware()}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    print("| | peer, s | ours, s | speed-up | peer, GB | ours, GB |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as temporary:
        folder = alone(write_stand_in, Path(temporary), "t", "hub")
        for text in parser.parse_args().sizes:
            size = tuple(map(int, text.split("x")))
            repeats = 3 if len(TILING.windows(*size)) == 1 else 1
            repeats *= 5 if torch.cuda.is_available() else 1
            photos = [write_photo(folder, (320, 240)), *[write_photo(folder, size)] * repeats]
            (s0, gb0), (s1, gb1) = (alone(measure, x, folder, photos) for x in ("peer", "ours"))
            cells = [f"{x:.3g}" for x in (s0, s1, s0 / s1, gb0, gb1)]
            print(f"| {text} | {' | '.join(cells)} |", flush=True)
