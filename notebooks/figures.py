"""The notebooks' drawing, kept here so that their cells show only the ideas."""

import math

import matplotlib.pyplot as plt
import torch.nn.functional as F
from course import CLASSES, SIZE
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from torch import Tensor
from torchvision.ops import box_convert, nms

from mpi.data.dataset import Photo
from mpi.data.images import read_image
from mpi.gdino.grid import Grid
from mpi.gdino.heads import Detections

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
    found = found.take(nms(found.boxes, found.scores, 0.7))  # one class for each object
    draw_scene(axes, photo, f"{title}: {len(found.scores)} boxes for {len(photo.boxes)} objects")
    draw_named(axes, found)


def draw_named(axes: Axes, found: Detections) -> None:
    draw_boxes(axes, found.boxes)
    places = []
    for (x, y, *_), label in zip(found.boxes.tolist(), found.labels, strict=True):
        while any(abs(x - a) < 22 and abs(y - b) < 4 for a, b in places):  # keep the names apart
            y -= 1
        places.append((x, y))
        name = CLASSES[label].split("-")[-1]
        paper = {"facecolor": "black", "alpha": 0.55, "pad": 0.6, "linewidth": 0}
        axes.text(min(x, SIZE - 18), max(y - 1.5, 4), name, color="white", size=8, bbox=paper)


def draw_over(axes: Axes, photo: Photo, x: Tensor, title: str) -> None:
    """Dim the scene where x is low. x is from 0 to 1, for each token of the finest level."""
    draw_scene(axes, photo, title)
    side = math.isqrt(len(x))
    shade = F.pad(0.7 * (1 - x.clamp(0, 1)).view(side, side, 1), (3, 0))  # black, with this alpha
    axes.imshow(shade, extent=(0, SIZE, SIZE, 0))


def draw_table(axes: Axes, x: Tensor, rows: list, columns: list, title: str = "", **style) -> None:
    """A small matrix, with its numbers written in."""
    axes.imshow(x.detach(), aspect="auto", alpha=0.55, **style)
    axes.set(title=title)
    axes.set_yticks(range(len(rows)), rows)
    axes.set_xticks(range(len(columns)), columns, rotation=90 * (len(columns) > 10))
    for i, row in enumerate(x.tolist()):
        for j, value in enumerate(row):
            axes.text(
                j, i, f"{value:.2f}", ha="center", va="center", size=7 if len(row) > 9 else 10
            )


def draw_levels(row: list[Axes], x: Tensor, grid: Grid, **style: object) -> None:
    """One value or colour for each image token, (S,) or (S, 3), as a picture for each level."""
    for level, (part, shape) in enumerate(zip(x.split(grid.counts), grid.shapes, strict=True)):
        row[level].imshow(part.unflatten(0, shape), **style)
        row[level].set(title=f"level {level}: {shape[0]} x {shape[1]}", xticks=[], yticks=[])
