"""What notebooks 4 to 7 share: the scenes, the package's source, and the pictures of h and p."""

from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from course import CLASSES, GRID, RESULTS, pixels_of, stored, streets
from figures import corners, draw_boxes, draw_named, draw_scene, panels
from IPython.display import Markdown, display
from matplotlib.axes import Axes
from matplotlib.colors import SymLogNorm
from safetensors.torch import load_file
from torch import Tensor
from torchvision.ops import box_iou

import mpi
from mpi.data.images import normalise, read_image
from mpi.data.tiles import tiling_for
from mpi.gdino.grid import Grid
from mpi.gdino.heads import Detections, class_scores
from mpi.gdino.model import Output
from mpi.mhp import GROUPS
from mpi.settings import Settings

MODEL, SCENES = mpi.load("nano"), streets(24, (16, 44))
PIXELS, PROMPT = pixels_of(SCENES), MODEL.prompt(CLASSES)
WORDS = MODEL.tokenizer.convert_ids_to_tokens(PROMPT.ids)
H = MODEL.features(PIXELS, PROMPT)  # h at every point: (24 scenes, tokens, D)
LEARNED = {name: p.float() for name, p in load_file(RESULTS / "points.safetensors").items()}
POINTS = [name for name in stored("points") if f"{name}/0" in LEARNED]
SCALE = {"cmap": "RdBu_r", "norm": SymLogNorm(0.1, vmin=-3, vmax=3)}  # of p, in lengths of h


def line_of(point: str) -> tuple[Path, int]:
    """The file of the package that adds this point's p, and the line's number."""
    part, side = point.split(".")[0], point.split(".")[-1]
    for path in sorted((Path(mpi.__file__).parent / "gdino").glob("*.py")):
        for number, line in enumerate(path.read_text("utf-8").splitlines(), 1):
            if f'p["{point}"]' in line or (path.stem == part and f'name}}.{side}"]' in line):
                return path, number
    raise KeyError(f"no line of the package adds p at {point}")


def source(point: str, before: int = 3, after: int = 3) -> None:
    """Print the package's own lines around this point."""
    path, number = line_of(point)
    print(f"mpi/gdino/{path.name}")
    for n, line in enumerate(path.read_text("utf-8").splitlines(), 1):
        if number - before <= n <= number + after:
            print(f"{'>' if n == number else ' '}{n:4} {line.removeprefix(8 * ' ')}")


def overview() -> Markdown:
    rows = ["| | Point | Shape of p | First reader | Line |", "|---|---|---|---|---|"]
    for number, point in enumerate(POINTS, 1):
        part, layer, side = (point.split(".") * 3)[:3]
        page = {"enhancer": "5-enhancer", "decoder": "6-decoder"}.get(part, "4-input")
        reader = {
            "enhancer": f"the {side}'s FFN in layer {layer}",
            "decoder": f"layer {layer}'s attention to the {side}",
        }.get(part, "the first fusion")
        path, line = line_of(point)
        link = f"[`{point}`]({page}-points.ipynb#Point-{number}:-{point})"
        code = f"[{path.name}:{line}](../mpi/gdino/{path.name}#L{line})"
        rows.append(f"| {number} | {link} | {tuple(H[point].shape[1:])} | {reader} | {code} |")
    return Markdown("\n".join(rows))


def called(name: str, p: dict[str, Tensor]) -> tuple[Any, Any]:
    """The inputs and the output of this part of the model, when it runs on the first scene."""
    calls = []
    with MODEL.get_submodule(name).register_forward_hook(lambda _, *call: calls.append(call)):
        MODEL(PIXELS[:1], PROMPT, p)
    return calls[0]


def detections(out: Output) -> list[Detections]:
    """In each scene, the queries that score over 0.5, each with its best class."""
    scores, labels = class_scores(out.logits[-1], PROMPT.class_tokens).detach().max(2)
    every = map(Detections, corners(out.boxes[-1]), scores, labels, strict=True)
    return [found.take(found.scores > 0.5) for found in every]


def called_what(out: Output, name: str | None = None) -> dict[str, int]:
    """How often the true objects of this class, or of all, were given each name."""
    counts: dict[str, int] = {}
    for photo, found in zip(SCENES.photos, detections(out), strict=True):
        true = torch.tensor(photo.boxes)[[name in (None, CLASSES[n]) for n in photo.labels]]
        for on_it in box_iou(true, found.boxes) > 0.5:
            given = CLASSES[found.labels[on_it][0]] if on_it.any() else "nothing"
            counts[given] = counts.get(given, 0) + 1
    return counts


def compare(scene: int, outputs: dict[str, Output], proposals: bool = False) -> None:
    """One scene's detections under each title, and perhaps its 50 proposals in white."""
    for axes, (title, out) in zip(
        panels(len(outputs), 3.3 * len(outputs)), outputs.items(), strict=True
    ):
        draw_scene(axes, SCENES.photos[scene], title)
        draw_boxes(axes, corners(out.proposal_boxes[scene, : 50 * proposals]), "white", lw=0.5)
        draw_named(axes, detections(out)[scene])


def draw_tokens(axes: Axes, x: Tensor, grid: Grid | None, words: list[str], **style: Any) -> Any:
    """A value or colour for each token: the image's finest level, or else the words in order."""
    if grid:
        axes.set(xticks=[], yticks=[])
        return axes.imshow(x[: grid.counts[0]].unflatten(0, grid.shapes[0]), **style)
    axes.set_xticks(range(len(words)), words, rotation=90, size=7)
    axes.set(yticks=[], box_aspect=0.2)
    return axes.imshow(x[None], aspect="auto", **style)


def draw_h(axes: Axes, h: Tensor, grid: Grid | None, words: list[str]) -> None:
    """The three directions in which the tokens differ most become red, green and blue."""
    shown = h[: grid.counts[0]] if grid else h
    main = torch.linalg.svd(shown - shown.mean(0), full_matrices=False)[0][:, :3]
    draw_tokens(axes, (main - main.amin(0)) / (main.amax(0) - main.amin(0)), grid, words)
    axes.set_title("h: like tokens have like colours", size=10)


def draw_p(axes: Axes, p: Tensor, h: Tensor, grid: Grid | None, words: list[str]) -> None:
    """How far each token's p lies from their mean, in the direction where they differ most."""
    shown = (p[: grid.counts[0]] if grid else p) / h.norm(dim=-1).mean()
    left, lengths, _ = torch.linalg.svd(shown - shown.mean(0), full_matrices=False)
    picture = draw_tokens(axes, left[:, 0] * lengths[0], grid, words, **SCALE)
    plt.colorbar(picture, ticks=[-3, -1, -0.1, 0.1, 1, 3], format="%g", shrink=0.8)
    axes.set_title(f"p around its mean, of length {shown.mean(0).norm():.1f}", size=10)


def draw_point(tile: Any, h: Tensor, p: Tensor, grid: Grid | None, words: list[str]) -> None:
    size = {
        "figsize": (8.5, 2.5) if grid else (11, 2),
        "width_ratios": [1, 1, 1] if grid else [1, 2.5, 2.5],
    }
    _, (scene, left, right) = plt.subplots(1, 3, dpi=80, **size)
    scene.imshow(tile)
    scene.set_axis_off()
    draw_h(left, h, grid, words)
    draw_p(right, p, h, grid, words)
    plt.show()


def show(point: str) -> None:
    """h in a scene of small objects, the p that seed 0 learned, and the worth on three seeds."""
    small, results = streets(1), stored("points")
    h = MODEL.features(pixels_of(small), PROMPT, [point])[point][0]
    grid = GRID if point in GROUPS["image"] else None
    draw_point(read_image(small.photos[0].path), h, LEARNED[f"{point}/0"], grid, WORDS)
    gains = ", ".join(f"{x - results['zero-shot']:+.1f}" for x in results[point]["whole"])
    display(Markdown(f"Tuned alone, `{point}` is worth {gains} mAP on the three seeds."))


@torch.no_grad()
def show_point(model: Any, photo: Any, classes: Any, point: str, tile: int = 0) -> None:
    """Any point of any model, on this tile of the photo. The last tile, -1, holds all of it."""
    image, tiling, prompt = read_image(photo), tiling_for(model, Settings()), model.prompt(classes)
    crop = tiling.crop(image, tiling.windows(*image.size)[tile])
    pixels, size = normalise([crop], model.device), crop.shape[:2]
    h, p = model.features(pixels, prompt, [point])[point][0], model.insertions(size, prompt)
    source(point, 0, 0)
    print(f"h is {tuple(h.shape)}" + ", and this model adds no p here" * (point not in p))
    grid = Grid(size, model.config.strides, model.device) if point in GROUPS["image"] else None
    words = model.tokenizer.convert_ids_to_tokens(prompt.ids)
    draw_point(crop, h.cpu(), p.get(point, 0 * h).cpu(), grid, words)


def draw_change(changes: dict[str, Tensor], scene: int) -> None:
    """How far each image token of the finest level moved, in lengths of the token."""
    first, *others = panels(1 + len(changes), 2.9 * (1 + len(changes)))
    draw_scene(first, SCENES.photos[scene], "the scene")
    for axes, (title, change) in zip(others, changes.items(), strict=True):
        scale = {"cmap": "magma", "norm": SymLogNorm(1e-5, vmin=0, vmax=1)}
        picture = draw_tokens(axes, change[scene], GRID, [], **scale)
        axes.set_title(title, size=10)
    plt.colorbar(picture, ticks=[0, 1e-4, 0.01, 1], format="%g", shrink=0.8)


def chart() -> None:
    """What each point gains alone, beside what the paper loses without each group."""
    results = stored("points")
    _, (ours, paper) = plt.subplots(1, 2, figsize=(11, 4.6), width_ratios=[5, 1])
    for x, point in enumerate(POINTS):
        gains = np.array(results[point]["whole"]) - results["zero-shot"]
        ours.bar(x, gains.mean(), color="C0" if point in GROUPS["text"] else "C2", alpha=0.6)
        ours.plot([x] * len(gains), gains, "k.")
    ours.set_xticks(range(len(POINTS)), POINTS, rotation=90)
    ours.set(title="nano, tuned at one point (blue: text, green: image)", ylabel="mAP gained")
    paper.bar(["input", "enhancer", "decoder"], [26.5 - x for x in (26.3, 24.6, 26.5)], color="0.5")
    paper.set(title="The paper's Table II", ylabel="mAP lost without the group")
    paper.tick_params("x", rotation=90)
