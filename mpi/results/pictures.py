"""A training batch, the curves of a run, and detections with their smallest objects magnified."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image
from torchvision.ops import box_convert

from mpi.data.batches import Batch
from mpi.data.coco import Photo
from mpi.results.boxes import Detections, one_each
from mpi.results.metrics import errors

ZOOMS = 6
CAPTIONS = 40  # in one view; more would hide the picture
COLOURS = [colormaps["hsv"](0.382 * i % 1) for i in range(128)]  # golden steps keep hues apart
TRUE: dict[str, Any] = {"color": "white", "linestyle": ":", "linewidth": 1}
MISSED: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 2}
plain_text = rc_context({"text.parse_math": False})  # a name with $ in it is no formula


class Mark(NamedTuple):
    box: list[float]
    style: dict[str, Any]
    caption: str = ""


def coloured(label: int) -> dict[str, Any]:
    return {"color": COLOURS[label % len(COLOURS)], "linewidth": 1.5}


def draw_curves(entries: list[dict[str, Any]], score: str, path: Path) -> None:
    figure = Figure(figsize=(6, 3.5))
    figure.subplots_adjust(left=0.12, right=0.88, bottom=0.14, top=0.96)
    left = figure.add_subplot(xlabel="step")
    for axes, name, style in [(left, "loss", "C0-"), (left.twinx(), score, "C1o-")]:
        own = [entry for entry in entries if entry.get(name) is not None]
        axes.plot([e["step"] for e in own], [e[name] for e in own], style, linewidth=0.8)
        axes.set_ylabel(name, color=style[:2])
    figure.savefig(path, dpi=120)


@plain_text
def draw_batch(batch: Batch, classes: Sequence[str], path: Path) -> None:
    """Up to eight tiles with their labels, as the model gets them."""
    figure, (height, width) = Figure(figsize=(16, 8)), batch.size
    grid = figure.add_gridspec(2, 4, left=0, right=1, bottom=0, top=0.98, wspace=0.03, hspace=0.06)
    for i, (pixels, (labels, boxes)) in enumerate(
        zip(batch.pixels[:8], batch.targets, strict=False)
    ):
        corners = box_convert(boxes, "cxcywh", "xyxy") * torch.tensor([width, height] * 2)
        pairs = zip(corners.tolist(), labels.tolist(), strict=True)
        marks = [Mark(box, coloured(label), classes[label][:30]) for box, label in pairs]
        show(
            figure.add_subplot(grid[i]), Image.fromarray(pixels), (0, 0, width, height), marks, 800
        )
    figure.savefig(path, dpi=100)


@plain_text
def draw_detections(
    image: Image.Image,
    panels: dict[str, Detections],
    classes: Sequence[str],
    threshold: float,
    path: Path,
    truth: Photo | None = None,
) -> None:
    """Panels side by side. Under each, the places of the last one's misses and smallest objects."""
    height = 9 * min(max(image.height / image.width, 0.15), 1.2)
    figure = Figure(figsize=(9 * len(panels), height + 2.3), layout="constrained")
    [columns] = figure.subfigures(1, len(panels), squeeze=False)
    zooms: list[Mark] = []
    for column, (title, found) in list(zip(columns, panels.items(), strict=True))[::-1]:
        found = one_each(found.take(found.scores >= threshold))
        rows = zip(*(x.tolist() for x in found), strict=True)
        marks = [Mark(box, coloured(label), f"{score:.2f}") for box, score, label in rows]
        key = {classes[label]: coloured(label) for label in found.labels.unique().tolist()}
        title, misses, true = f"{title}: {len(marks)} found", [], []
        if truth:
            missed, false = errors(truth, found, threshold)
            true = [Mark(box, TRUE) for box in truth.boxes[~truth.ignored].tolist()]
            misses = [Mark(box, MISSED) for box in truth.boxes[missed].tolist()]
            title += f" in {truth.path.name}, {false} of them false; {len(missed)} missed"
            key |= {"(true box)": TRUE, "(missed)": MISSED}
        zooms = zooms or [*misses, *sorted(marks, key=lambda mark: extent(mark.box))][:ZOOMS]

        cells = column.add_gridspec(2, ZOOMS, height_ratios=[height, 1.5])
        axes, marks = column.add_subplot(cells[0, :], title=title), true + misses + marks
        show(axes, image, (0, 0, *image.size), marks, side=1600)
        handles = [Rectangle((0, 0), 1, 1, fill=False, **style) for style in key.values()]
        names = [f" {name[:30]}" for name in key]  # a leading _ would hide it
        column.legend(handles, names, loc="outside lower center", ncols=5, facecolor="0.6")
        for i, (box, _, _) in enumerate(zooms):
            x, y = round((box[0] + box[2]) / 2), round((box[1] + box[3]) / 2)
            reach = round(max(extent(box), 10))
            view = (x - reach, y - reach, x + reach, y + reach)
            show(column.add_subplot(cells[1, i]), image, view, marks, side=200)
    figure.savefig(path, dpi=100)


def extent(box: Sequence[float]) -> float:
    return max(box[2] - box[0], box[3] - box[1])


def show(axes: Axes, image: Image.Image, view: Sequence[int], marks: list[Mark], side: int) -> None:
    """The part of the image in `view`, shrunk to at most `side` pixels."""
    left, top = max(0, min(view[0], image.width - 1)), max(0, min(view[1], image.height - 1))
    right, bottom = min(view[2], image.width), min(view[3], image.height)
    scale = min(1, side / max(right - left, bottom - top))
    size = math.ceil(scale * (right - left)), math.ceil(scale * (bottom - top))
    pixels = image.resize(size, box=(left, top, right, bottom), reducing_gap=2)
    axes.imshow(pixels, extent=(left, right, bottom, top))
    captions = 0
    for (x0, y0, x1, y1), style, caption in marks:
        if x0 < right and left < x1 and y0 < bottom and top < y1:
            axes.add_artist(Rectangle((x0, y0), x1 - x0, y1 - y0, fill=False, **style))
            if caption and (captions := captions + 1) <= CAPTIONS:
                paper = {"color": style["color"], "pad": 0.5, "alpha": 0.7}
                axes.text(x0, y0, caption, size=7, va="bottom", bbox=paper, clip_on=True)
    axes.set_axis_off()
