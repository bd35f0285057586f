"""The loss curve, and detections with their smallest objects magnified."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL.Image import Image

from mpi.results.boxes import Detections, one_each

ZOOMS = 6
COLOURS = [colormaps["hsv"](0.382 * i % 1) for i in range(128)]  # golden steps keep hues apart


def draw_loss(log: Path, path: Path) -> None:
    entries = [json.loads(line) for line in log.read_text().splitlines()]
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss")
    axes.plot([e["step"] for e in entries], [e["loss"] for e in entries], linewidth=0.8)
    figure.savefig(path, dpi=120)


def draw_detections(
    image: Image,
    panels: dict[str, Detections],
    classes: Sequence[str],
    threshold: float,
    path: Path,
) -> None:
    """Panels side by side. Under each, the places of the last panel's smallest objects."""
    panels = {title: one_each(d.take(d.scores >= threshold)) for title, d in panels.items()}
    boxes = list(panels.values())[-1].boxes
    smallest = boxes[(boxes[:, 2:] - boxes[:, :2]).prod(1).argsort()[:ZOOMS]].tolist()
    height = 9 * min(max(image.height / image.width, 0.15), 1.2)
    figure = Figure(figsize=(9 * len(panels), height + 2.3), layout="constrained")

    [columns] = figure.subfigures(1, len(panels), squeeze=False)
    for column, (title, found) in zip(columns, panels.items(), strict=True):
        cells = column.add_gridspec(2, ZOOMS, height_ratios=[height, 1.5])
        axes = column.add_subplot(cells[0, :])
        axes.set_title(f"{title}: {len(found.scores)} found", parse_math=False)
        show(axes, image, (0, 0, *image.size), found, side=1600)
        key = [Rectangle((0, 0), 1, 1, color=COLOURS[i]) for i in found.labels.unique()]
        names = [f" {classes[i]}" for i in found.labels.unique()]  # a leading _ would hide it
        legend = column.legend(key, names, loc="outside lower center", ncols=5, frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
        for i, (x0, y0, x1, y1) in enumerate(smallest):
            x, y = round((x0 + x1) / 2), round((y0 + y1) / 2)
            reach = round(max(x1 - x0, y1 - y0, 10))
            view = (x - reach, y - reach, x + reach, y + reach)
            show(column.add_subplot(cells[1, i]), image, view, found, side=200)
    figure.savefig(path, dpi=100)


def show(axes: Axes, image: Image, view: Sequence[int], found: Detections, side: int) -> None:
    """The part of the image in `view`, shrunk to at most `side` pixels."""
    left, top = max(0, min(view[0], image.width - 1)), max(0, min(view[1], image.height - 1))
    right, bottom = min(view[2], image.width), min(view[3], image.height)
    scale = min(1, side / max(right - left, bottom - top))
    size = math.ceil(scale * (right - left)), math.ceil(scale * (bottom - top))
    pixels = image.resize(size, box=(left, top, right, bottom), reducing_gap=2)
    axes.imshow(pixels, extent=(left, right, bottom, top))
    for (x0, y0, x1, y1), label in zip(found.boxes.tolist(), found.labels, strict=True):
        if x0 < right and left < x1 and y0 < bottom and top < y1:
            box = Rectangle((x0, y0), x1 - x0, y1 - y0, fill=False, color=COLOURS[label], lw=1.5)
            axes.add_artist(box)
    axes.set_axis_off()
