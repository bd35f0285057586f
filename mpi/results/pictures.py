"""A training batch, the curves of a run, and detections with their smallest objects magnified."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont
from PIL import Image, ImageDraw, ImageFont
from torchvision.ops import box_convert

from mpi.data.batches import Batch
from mpi.errors import printable
from mpi.results.metrics import errors

FONT = ImageFont.truetype(findfont("DejaVu Sans"), 13)
WIDTH, ZOOMS = 1200, 6  # of a panel in px, and the magnified places under it
COLOURS = [f"hsl({137 * label % 360},100%,65%)" for label in range(256)]  # golden steps apart
CAPTIONS = 40  # in one view; more would hide the picture


def draw_curves(log: list[dict[str, Any]], score: str, path: Path) -> None:
    left = Figure(figsize=(6, 3.5), layout="constrained").add_subplot(xlabel="step")
    for axes, name, style in [(left, "loss", "C0-"), (left.twinx(), score, "C1o-")]:
        own = [entry for entry in log if entry.get(name) is not None]
        axes.plot([e["step"] for e in own], [e[name] for e in own], style, linewidth=0.8)
        axes.set_ylabel(name, color=style[:2])
    left.figure.savefig(path, dpi=120)  # type: ignore[union-attr]


def draw_batch(batch: Batch, classes: list[str], path: Path) -> None:
    """Up to eight tiles with their labels, as the model gets them."""
    sheet = Image.new("RGB", (4 * 410, 2 * 410), "white")
    for n, (i, pixels) in enumerate(list(batch.pixels.items())[:8]):
        (labels, boxes), tile = batch.targets[i], Image.fromarray(pixels)
        corners = box_convert(boxes, "cxcywh", "xyxy") * boxes.new_tensor(tile.size * 2)
        rows = zip(corners.tolist(), labels.tolist(), strict=True)
        marks = [(box, COLOURS[label], classes[label][:30]) for box, label in rows]
        sheet.paste(view(tile, [0, 0, *tile.size], marks, 400), (n % 4 * 410, n // 4 * 410))
    sheet.save(path)


def draw_detections(image: Any, panels: dict, classes: list, path: Path, truth: Any = None) -> None:
    """Detections by title, side by side. The last one's misses and smallest are magnified."""
    height, zoom = 1 + WIDTH * image.height // max(image.size), WIDTH // ZOOMS
    sheet, places = Image.new("RGB", ((WIDTH + 10) * len(panels), height + zoom + 30), "white"), []
    for column, (title, found) in reversed(list(enumerate(panels.items()))):
        left, rows = column * (WIDTH + 10), zip(*(x.tolist() for x in found), strict=True)
        marks = [(box, COLOURS[n], f"{classes[n][:30]} {score:.2f}") for box, score, n in rows]
        title, misses = f"{title}: {len(marks)} found", []
        smallest = sorted((box for box, _, _ in marks), key=lambda box: box[2] - box[0])
        if truth:
            missed, false = errors(truth, found)
            title += f" in {truth.path.name}, {false} of them false; {len(missed)} missed"
            misses = truth.boxes[missed].tolist()
            true = [(box, "white", "") for box in truth.boxes[~truth.ignored].tolist()]
            marks = true + [(box, "silver", "missed") for box in misses] + marks
        ImageDraw.Draw(sheet).text((left, 2), printable(title), "black", FONT)
        sheet.paste(view(image, [0, 0, *image.size], marks, WIDTH), (left, 20))
        for n, (x0, y0, x1, y1) in enumerate(places := places or (misses + smallest)[:ZOOMS]):
            x, y, reach = (x0 + x1) / 2, (y0 + y1) / 2, max(x1 - x0, y1 - y0, 10)
            close = view(image, [x - reach, y - reach, x + reach, y + reach], marks, zoom - 4)
            sheet.paste(close, (left + n * zoom, height + 25))
    sheet.save(path, compress_level=1)


def view(image: Image.Image, box: list[float], marks: list[tuple], side: int) -> Image.Image:
    """The part of the image in `box`, `side` px long, with each mark's box, colour and caption."""
    start = np.clip(box[:2], 0, np.subtract(image.size, 1))
    end = np.clip(box[2:], start + 1, image.size)
    scale = side / max(end - start)
    size = np.ceil(scale * (end - start)).astype(int).tolist()
    part = image.resize(size, box=(*start, *end), reducing_gap=2)
    pen, captions = ImageDraw.Draw(part), 0
    for corners, colour, caption in marks:
        x0, y0, x1, y1 = (scale * (corners - np.tile(start, 2))).tolist()
        pen.rectangle((x0, y0, x1, y1), outline=colour, width=2)
        if caption and 0 <= x0 < side and 0 <= y0 < side and (captions := captions + 1) <= CAPTIONS:
            at, text = (x0, max(0, y0 - 15)), printable(caption)
            pen.text(at, text, colour, FONT, stroke_width=2, stroke_fill="black")
    return part
