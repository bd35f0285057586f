"""What a run leaves for its user: a table of scores, result files and pictures."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from mpi import devices
from mpi.boxes import Detections
from mpi.data.coco import Dataset
from mpi.data.images import read_image
from mpi.evaluation import detect_split, write_results
from mpi.files import write_json
from mpi.gdino.model import GroundingDINO
from mpi.metrics import score, table
from mpi.pictures import draw_detections, draw_loss
from mpi.tuning import Tuning
from mpi.weights import load

EXAMPLES = 3


def compare(
    model: GroundingDINO, tuning: Tuning, val: Dataset, args: Namespace, out: Path, trainable: int
) -> None:
    """The base model beside the tuned one, on the same tiles with the same prompt."""
    base = load(args.weights).to(model.device)
    base.tuning = tuning
    found = {
        title: detect_split(detector, val, tuning.tiling, args, title)
        for title, detector in [("zero-shot", base), ("tuned", model.requires_grad_(False))]
    }
    if devices.RANK == 0:
        scores = print_scores(val, found, args.paper)
        write_json(
            out / "metrics.json",
            scores["tuned"] | {"zero_shot": scores["zero-shot"], "trainable_parameters": trainable},
        )
        write_examples(out, val, found, threshold=0.3)
        draw_loss(out / "log.jsonl", out / "loss.png")
        print(f"results are in {out}")


def print_scores(data: Dataset, found: dict[str, list[Detections]], paper: bool) -> dict[str, Any]:
    scores = {title: score(data, detections, paper) for title, detections in found.items()}
    protocol = "SODA-D's protocol" if paper else "the default protocol"
    print(f"\n{data.name}, {len(data.photos)} images, {protocol}\n{table(scores)}")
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
