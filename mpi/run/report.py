"""What a run tells its user: what it will train on, and then scores, result files and pictures."""

from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np
import torch

from mpi.data.batches import Batches
from mpi.data.images import read_image
from mpi.detector import Detector
from mpi.devices import once, precision_on, say
from mpi.files import write_json
from mpi.results.metrics import BANDS, COLUMNS, Scored, errors
from mpi.results.pictures import draw_batch, draw_detections
from mpi.results.rows import write_results
from mpi.run.step import Plan
from mpi.settings import Settings
from mpi.weights.tuned import read_header, tuned_file


@once
def introduce(model: Detector, batches: Batches, plan: Plan) -> None:
    data, s, device = batches.data, plan.settings, model.device
    prompt, (labels, sides) = model.prompt(), data.objects()
    say("   boxes  median px  class: its words in the prompt")
    for label, name in enumerate(data.classes):
        own = np.sqrt(sides[labels == label].prod(1))
        median = f"{np.median(own):.0f}" if len(own) else "n/a"
        words = model.tokenizer.decode(prompt.ids[prompt.class_tokens[label] > 0])
        say(f"{len(own):>8}{median:>11}  {name}: {words}")

    trainable = sum(x.numel() for x in model.trained().values())
    first, *_ = windows = batches.tiling.windows(*(size := mode(x.size for x in data.photos)))
    scale = first.shown[0] / first.width
    tiles = "a {}x{} image is {} tile(s) of {}x{} px".format(*size, len(windows), *first.shown)
    median = f"the median object is {scale * np.median(np.sqrt(sides.prod(1))):.0f} px"
    say(f"{tiles}, the finest at scale {scale:.3g}, where {median}")
    say(f"{trainable:,} trainable of {sum(x.numel() for x in model.parameters()):,} parameters")
    say(f"{len(batches.tiles)} tiles from {len(data.photos)} images; into {s.out}")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    say(f"on {name} in {precision_on(device, s.precision)}, with --micro-batch {plan.micro_batch}")
    if s.scoring and not model.tuning.step:
        draw_batch(next(batches.load(range(1))), data.classes, s.out / "batch.png")


def describe_step(run: Path) -> str:
    t = read_header(path := tuned_file(run))["tuning"]
    chosen = f", chosen as the best on {t.chosen_on}, so its score there is a little optimistic"
    advice = ", as no step beat the start (if the loss in loss.png climbs, lower --lr)"
    return f"{path} holds step {t.step}{(chosen if t.step else advice) if t.chosen_on else ''}"


def score_lines(runs: dict[str, dict[str, Any]], paper: bool = False) -> list[str]:
    """A column for each run, with the last one's losses marked. A class's name ends its line, where
    no length or script can bend the columns."""

    def cells(values: list[Any], form: str = ".1f") -> str:
        return "".join(f"{'n/a' if x is None else format(x, form):>11}" for x in values)

    def mark(values: list[float | None]) -> str:
        return "  worse" * (round(values[-1] or 0, 1) < round(values[0] or 0, 1))

    scores, titles = list(runs.values()), cells(list(runs), "")
    lines = [f"{'':<11}{'area, px^2':>11}{titles}"]
    for name in sorted(COLUMNS, key=lambda name: paper == ("coco" in name)):  # all sizes first
        low, high = BANDS[COLUMNS[name][0]]
        band = f"{low}-{high}" if high < np.inf else f"over {low}" if low else "all"
        values = [s[name] for s in scores]
        lines.append(f"{name:<11}{band:>11}{cells(values)}{mark(values)}")

    lines += [] if paper else ["coco_mAP scores every detection, and pycocotools only 100 an image"]
    lines += ["", f"Each class's AP at all sizes, and what {list(runs)[-1]} reports, at IoU 0.5"]
    lines.append(titles + cells(["boxes", "precision", "recall", "threshold"], ""))
    for name, x in scores[-1]["detected"].items():
        values = [s["per_class_all_sizes"][name] for s in scores]
        counted = cells([x["boxes"]], "") + cells([x["precision"], x["recall"]])
        lines.append(f"{cells(values)}{counted}{x['threshold']:>11g}  {name}{mark(values)}")
    return lines


@once
def write_report(s: Settings, runs: dict[str, Scored], more: dict[str, Any], tuned: Any) -> None:
    """The last run's files, and the three photos where it errs most, drawn beside the first's."""
    first, last = list(runs)[0], list(runs)[-1]
    data, ranked, reported, _, scores = runs[last]
    say("", f"{data.name}, {len(data.photos)} images, {s.protocol.name}")
    say(*score_lines({title: run.scores for title, run in runs.items()}, s.paper))
    if not s.detections:
        ids = [photo.id for photo in data.photos], [data.ids.get(x, x) for x in data.classes]
        write_results(s.out / "detections.json", ranked, *ids)
        wrong = [errors(*pair) for pair in zip(data.photos, reported, strict=True)]
        for number, i in enumerate(np.argsort([-len(x) - n for x, n in wrong], stable=True)[:3], 1):
            photo, path = data.photos[i], s.out / f"detections-{number}.png"
            panels = {title: runs[title].reported[i] for title in (first, last)}
            draw_detections(read_image(photo.path), panels, data.classes, path, photo)
    write_json(s.out / "metrics.json", scores | more)  # last, as the sign of a finished run
    say(describe_step(tuned) if tuned else "", f"results are in {s.out}")
