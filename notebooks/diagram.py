"""The detector with its 26 insertion points. `python notebooks/diagram.py` redraws the README's."""

from collections.abc import Collection
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from mpi import POINTS

LANES = {"text": 1.0, "image": -1.0}
BLUE, ORANGE, GREY, GREEN = "#d6e6f7", "#fde5c8", "#e8e8e8", "#12803c"


def draw_model(axes: Axes, lit: Collection[str] = POINTS) -> None:
    """Text runs along the top and the image along the bottom. The `lit` points are green."""

    def box(x: float, y: float, w: float, h: float, name: str, colour: str) -> None:
        axes.add_patch(Rectangle((x - w / 2, y - h / 2), w, h, fc=colour, ec="0.45", zorder=2))
        axes.text(x, y, name, ha="center", va="center", size=8.5, rotation=90 * (w < 1))

    def point(x: float, y: float, name: str) -> None:
        fill, ink = (GREEN, "white") if name in lit else ("white", "0.5")
        axes.plot(x, y, "o", ms=14, mfc=fill, mec=GREEN if name in lit else "0.6", zorder=3)
        number = POINTS.index(name) + 1
        axes.text(x, y, number, ha="center", va="center_baseline", size=8, color=ink, weight="bold")

    def line(xs: list[float], ys: list[float]) -> None:
        axes.plot(xs, ys, color="0.45", linewidth=1, zorder=1)

    for (side, y), name, colour in zip(
        LANES.items(), ["BERT", "Swin"], [BLUE, ORANGE], strict=True
    ):
        line([0, 24.3], [y, y])
        axes.text(0, 1.5 * y, side, ha="center", va="center", size=9)
        box(0, y, 1.2, 0.6, name, colour)
        point(1.15, y, name.lower())
        for layer in range(6):
            x = 2.05 + 2.55 * layer
            box(x + 0.55, y, 0.42, 0.8, "attend", colour)
            point(x + 1.23, y, f"enhancer.{layer}.{side}")
            box(x + 1.9, y, 0.42, 0.8, "FFN", colour)
            x = 18.55 + 1.15 * layer
            line([x, x], [y, 0])
            point(x, 0.68 * y, f"decoder.{layer}.{side}")
    for layer in range(6):
        box(2.05 + 2.55 * layer, 0, 0.42, 2.8, "fusion", GREY)
        axes.text(3 + 2.55 * layer, 1.62, f"enhancer.{layer}", ha="center", size=9)
        box(18.55 + 1.15 * layer, 0, 0.7, 0.7, "", GREY)
        axes.text(18.55 + 1.15 * layer, 0, layer, ha="center", va="center", size=9)
    box(17.5, 0, 0.5, 2.8, "query selection", GREY)
    axes.text(21.4, 1.62, "decoder.0 to decoder.5", ha="center", size=9)
    line([17.5, 24.9], [0, 0])
    axes.text(25, 0, "boxes", va="center", size=9)
    axes.set(xlim=(-0.8, 26.2), ylim=(-1.75, 1.95))
    axes.set_axis_off()


def draw_chain(axes: Axes, y: float, steps: str) -> None:
    """Boxes from left to right, from "a > b > c". One that starts with * is trained, and green."""
    for x, step in enumerate(steps.split(" > ")):
        name, on = step.lstrip("*"), step.startswith("*")
        paper = {"boxstyle": "round", "fc": GREEN if on else GREY, "ec": "0.45"}
        ink = "white" if on else "black"
        axes.text(x, y, name, ha="center", va="center", size=9, color=ink, bbox=paper, zorder=3)
        if x:
            axes.plot([x - 1, x], [y, y], color="0.45", linewidth=1)
            axes.plot(x - 0.5, y, ">", color="0.45", ms=4)
    axes.set(xlim=(-0.5, 5.5), ylim=(-0.5, 1.5))
    axes.set_axis_off()


if __name__ == "__main__":
    figure = Figure(figsize=(11, 2.4), layout="constrained")
    draw_model(figure.add_subplot())
    figure.savefig(Path(__file__).parent.parent / "docs/points.png", dpi=150)
