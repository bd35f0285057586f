"""The notebooks' drawing, kept here so that their cells show only the ideas."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from course import CLASSES, HERE, SIZE, Points
from diagram import GREEN, draw_model
from IPython.display import Markdown, display
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from torch import Tensor
from torchvision.ops import box_convert

import mpi
from mpi.data.coco import Photo
from mpi.data.images import read_image
from mpi.gdino.grid import Grid
from mpi.mhp import GROUPS
from mpi.results.boxes import Detections

plt.rcParams.update({"figure.constrained_layout.use": True, "image.interpolation": "nearest"})


def panels(count: int, width: float = 10, height: float | None = None) -> list[Axes]:
    size = width, height or width / count + 0.3
    return list(plt.subplots(1, count, figsize=size, squeeze=False)[1][0])


def draw_scene(axes: Axes, photo: Photo, title: str = "") -> None:
    axes.imshow(read_image(photo.path), extent=(0, SIZE, SIZE, 0))
    axes.set(title=title, xticks=[], yticks=[], xlim=(0, SIZE), ylim=(SIZE, 0))


def corners(boxes: Tensor) -> Tensor:
    """From the model's (cx, cy, w, h) in fractions, to (x0, y0, x1, y1) in pixels."""
    return SIZE * box_convert(boxes.detach(), "cxcywh", "xyxy")


def draw_boxes(axes: Axes, boxes: Tensor, colour: str = "yellow", **style: object) -> None:
    for x0, y0, x1, y1 in boxes.reshape(-1, 4).tolist():
        axes.add_artist(Rectangle((x0, y0), x1 - x0, y1 - y0, fill=False, ec=colour, **style))


def zoom(axes: Axes, box: Tensor, reach: float = 14) -> None:
    x, y = ((box[:2] + box[2:]) / 2).clip(reach, SIZE - reach).tolist()
    axes.set(xlim=(x - reach, x + reach), ylim=(y + reach, y - reach))


def draw_found(axes: Axes, photo: Photo, found: Detections, title: str) -> None:
    found = found.take(found.scores >= 0.3)
    draw_scene(axes, photo, f"{title}: {len(found.scores)} boxes for {len(photo.boxes)} objects")
    draw_boxes(axes, found.boxes)
    places = []
    for (x, y, *_), label in zip(found.boxes.tolist(), found.labels, strict=True):
        while any(abs(x - a) < 22 and abs(y - b) < 4 for a, b in places):  # keep the names apart
            y -= 1
        places.append((x, y))
        name = CLASSES[label].split("-")[-1]
        paper = {"facecolor": "black", "alpha": 0.55, "pad": 0.6, "linewidth": 0}
        axes.text(min(x, SIZE - 18), max(y - 1.5, 4), name, color="white", size=8, bbox=paper)


def draw_table(axes: Axes, x: Tensor, rows: list, columns: list, title: str = "", **style) -> None:
    """A small matrix, with its numbers written in."""
    axes.imshow(x.detach(), aspect="auto", alpha=0.55, **style)
    axes.set(title=title)
    axes.set_yticks(range(len(rows)), rows)
    axes.set_xticks(range(len(columns)), columns)
    for i, row in enumerate(x.tolist()):
        for j, value in enumerate(row):
            axes.text(j, i, f"{value:.2f}", ha="center", va="center")


def draw_levels(row: list[Axes], x: Tensor, grid: Grid, **style: object) -> None:
    """One value or colour for each image token, (S,) or (S, 3), as a picture for each level."""
    for level, (part, shape) in enumerate(zip(x.split(grid.counts), grid.shapes, strict=True)):
        row[level].imshow(part.unflatten(0, shape), **style)
        row[level].set(title=f"level {level}: {shape[0]} x {shape[1]}", xticks=[], yticks=[])


def colours(p: Tensor) -> Tensor:
    """(S, width) to (S, 3): red, green and blue are the three directions in which p varies most."""
    p = p - p.mean(0)
    directions = torch.linalg.svd(p, full_matrices=False).Vh[:3]
    x = p @ (directions * directions.sum(1, keepdim=True).sign()).T
    return (0.5 + x / (4 * x[:, 0].std())).clamp(0, 1)


def show_points(points: Points, *names: str) -> None:
    """For a text point and an image point: their place, source line, measurements and p_i."""
    grid = Grid((SIZE, SIZE), points.model.config.strides, torch.device("cpu"))
    figure = plt.figure(figsize=(11, 7))
    top, middle, bottom = figure.subfigures(3, height_ratios=[2.3, 2.4, 2.3])
    draw_model(top.subplots(), names)
    report = []
    for name in names:
        probe, title = points.probes[name], f"{mpi.POINTS.index(name) + 1}. {name}"
        p, line = probe.p, probe.line
        if name in GROUPS["text"]:
            axes, limit = middle.subplots(), p.abs().max()
            middle.colorbar(axes.imshow(p.T, aspect="auto", cmap="RdBu", vmin=-limit, vmax=limit))
            axes.set_xticks(range(len(p)), points.words, rotation=60, ha="right", size=9)
            axes.set(ylabel="channel", title=f"{title}: p by word")
            flat, same = p.mean(0), "word"
        else:
            draw_levels(bottom.subplots(1, len(grid.counts)), colours(p), grid)
            bottom.suptitle(f"{title}: p by level, where like colours are like vectors")
            flat = torch.cat([x.mean(0).expand_as(x) for x in p.split(grid.counts)])
            same = "place in a level"
        report.append(
            f"**{title}** is added in "
            f"`{Path(line.filename).resolve().relative_to(HERE.resolve().parent).as_posix()}`:\n"
            f"```python\n{line.code_context[0].strip()}\n```\n"
            f"| h | p | Size of p over h | Same for every {same} | mAP with only it "
            "| mAP without it |\n|---|---|---|---|---|---|\n"
            f"| (B, {len(p)}, {p.shape[1]}) | {tuple(p.shape)} "
            f"| {(p.square().mean() / probe.h.square().mean()).sqrt():.2f} "
            f"| {flat.square().mean() / p.square().mean():.0%} "
            f"| {points.only(name):.1f} ({points.only(name) - points.only():+.1f}) "
            f"| {points.without(name):.1f} ({points.without(name) - points.without():+.1f}) |\n"
        )
    display(Markdown("\n".join(report)))


def chart_points(points: Points) -> None:
    """All 26: what each adds alone, and what is lost without it."""
    _, rows = plt.subplots(2, figsize=(11, 5.5), sharex=True)
    gains = [points.only(name) - points.only() for name in mpi.POINTS]
    losses = [points.without(name) - points.without() for name in mpi.POINTS]
    kinds = [GREEN if name in GROUPS["image"] else "C0" for name in mpi.POINTS]
    titles = ["With only this point, against zero-shot", "Without this point, against all 26"]
    for axes, values, title in zip(rows, [gains, losses], titles, strict=True):
        axes.bar(mpi.POINTS, values, color=kinds)
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set(title=f"{title} (blue: text, green: image)", ylabel="change in mAP")
    rows[1].tick_params("x", rotation=90)
