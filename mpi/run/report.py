"""What a run leaves for its user: a table of scores, result files and pictures."""

from pathlib import Path
from typing import Any

from PIL.Image import Image
from tqdm import tqdm

from mpi.data.coco import Dataset, Photo
from mpi.data.images import affordable, prefetch, read_image
from mpi.data.protocol import Protocol, protocol_for
from mpi.methods.tiling import tiling_for
from mpi.methods.tunable import Tunable
from mpi.results.boxes import Detections
from mpi.results.coco import write_results
from mpi.results.detection import find_pairs
from mpi.results.metrics import score, table
from mpi.results.pictures import draw_detections, draw_loss
from mpi.run.flags import Flags
from mpi.system import devices
from mpi.system.files import write_json
from mpi.weights.tuned import load

EXAMPLES = 3


def compare(model: Tunable, val: Dataset, flags: Flags, out: Path) -> None:
    """The base model beside the tuned one, on the same tiles with the same prompt."""
    base = load(model.source).to(model.device)
    base.tuning = model.tuning
    models = {"zero-shot": base, "tuned": model.requires_grad_(False)}
    found = {title: detect_split(models[title], val, flags, title) for title in models}
    if devices.RANK == 0:
        scores = print_scores(val, found, protocol_for(flags.paper))
        trainable = sum(x.numel() for x in model.trained().values())
        more = {"zero_shot": scores["zero-shot"], "trainable_parameters": trainable}
        write_json(out / "metrics.json", scores["tuned"] | more)
        write_examples(out, val, found, threshold=0.3)
        draw_loss(out / "log.jsonl", out / "loss.png")
        print(f"results are in {out}")


def detect_split(model: Tunable, data: Dataset, f: Flags, title: str) -> list[Detections]:
    """Detections for each photo, down to the low scores that average precision needs."""
    tiling = tiling_for(model, None, f.tile, f.overlap, f.enlarge, f.paper)
    protocol = tiling.protocol

    def read(photo: Photo) -> Image:
        image = read_image(photo.path)
        return tiling.hide_ignored(image, photo) if protocol.hide_in_scoring else image

    photos = devices.share(data.photos)
    images = prefetch(read, photos, affordable(f.workers, [photo.size for photo in photos]))
    results = find_pairs(model, images, data.classes, tiling, None, f.micro_batch, f.precision)
    found = list(tqdm(results, title, len(photos), unit="image", disable=devices.RANK > 0))
    for i, photo in enumerate(photos):
        if protocol.annotated_only and not len(photo.boxes):
            found[i] = found[i].take(found[i].scores < 0)
    return devices.join(found)


def print_scores(
    data: Dataset, found: dict[str, list[Detections]], protocol: Protocol
) -> dict[str, Any]:
    scores = {title: score(data, detections, protocol) for title, detections in found.items()}
    print(f"\n{data.name}, {len(data.photos)} images, {protocol.name}\n{table(scores)}")
    return scores


def write_examples(
    out: Path, data: Dataset, found: dict[str, list[Detections]], threshold: float
) -> None:
    """The last detector's results file, and every detector's picture of the first few photos."""
    ids = [photo.id for photo in data.photos]
    write_results(out / "detections.json", list(found.values())[-1], ids, data.category_ids)
    for i, photo in enumerate(data.photos[:EXAMPLES]):
        panels = {title: detections[i] for title, detections in found.items()}
        draw_detections(
            read_image(photo.path), panels, data.classes, threshold, out / f"detections-{i + 1}.png"
        )
