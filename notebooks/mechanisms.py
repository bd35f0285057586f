"""What a point does when it is tuned alone: the figure and the table of notebooks 4 to 6.

Each point is shown by the first thing that it changes, computed as notebook 1 does by hand.
"""

import math
from functools import cache
from typing import Any

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from course import CLASSES, GRID, RESULTS, SEEDS, SIZE, pixels_of, stored, streets
from diagram import draw_inside
from figures import corners, draw_boxes, draw_over, draw_scene, zoom
from IPython.display import Markdown, display
from matplotlib.axes import Axes
from safetensors.torch import load_file
from torch import Tensor
from torchvision.ops import box_iou

import mpi
from mpi.gdino.heads import class_scores

MODEL, SCENES = mpi.load("nano"), streets(16)
PROMPT = MODEL.prompt(CLASSES)
NAMES = [name.split("-")[-1] for name in CLASSES]
WORDS = [MODEL.tokenizer.convert_ids_to_tokens(PROMPT.ids).index(name) for name in NAMES]
LEARNED = {name: p.float() for name, p in load_file(RESULTS / "points.safetensors").items()}
POINTS = [name for name in stored("points") if f"{name}/0" in LEARNED]
BEFORE, AFTER = "deepskyblue", "darkorange"

# Every object of the scenes: its scene, class, box, and the finest token under its centre
SCENE = torch.tensor([b for b, photo in enumerate(SCENES.photos) for _ in photo.labels])
LABEL = torch.cat([torch.tensor(photo.labels) for photo in SCENES.photos])
BOX = torch.cat([torch.tensor(photo.boxes).float() for photo in SCENES.photos])
TOKEN = ((BOX[:, :2] + BOX[:, 2:]) / 2 // 8).long() @ torch.tensor([1, GRID.shapes[0][1]])
EVERY, FOCUS = torch.arange(len(BOX)), 2  # the figures follow one object: a rider
PHOTO = SCENES.photos[SCENE[FOCUS]]


class Trace:
    """One forward pass over the scenes, with the inputs of every attention."""

    def __init__(self, p: dict[str, Tensor]) -> None:
        self.inputs: dict[str, Any] = {}
        hooks = [
            layer.register_forward_pre_hook(lambda _, x, name=name: self.inputs.update({name: x}))
            for name, layer in MODEL.named_modules()
            if name.endswith(("fusion", "text_attn", "image_attn"))
        ]
        self.out = MODEL(pixels_of(SCENES), PROMPT, p)
        for hook in hooks:
            hook.remove()
        # An object's query is the one that gives its class the best score, among those on it.
        scores = class_scores(self.out.logits[-1], PROMPT.class_tokens)[SCENE, :, LABEL]
        ious = self.ious(self.out.boxes[-1])
        self.query = (ious + 10 * scores * (ious > 0.3)).argmax(1)
        self.score = scores[EVERY, self.query]

    def ious(self, boxes: Tensor) -> Tensor:
        """(objects, Q), from boxes (B, Q, 4)."""
        return box_iou(BOX[:, None], corners(boxes)[SCENE])[:, 0]

    def box(self, layer: int = -1) -> Tensor:
        return corners(self.out.boxes[layer, SCENE, self.query])

    def iou(self, layer: int = -1) -> Tensor:
        return self.ious(self.out.boxes[layer])[EVERY, self.query]

    def false(self) -> Tensor:
        """(scenes,): the (query, class) pairs that score over 0.3 and are on no such object."""
        sure = class_scores(self.out.logits[-1], PROMPT.class_tokens) > 0.3
        objects, queries = torch.where(self.ious(self.out.boxes[-1]) >= 0.5)
        sure[SCENE[objects], queries, LABEL[objects]] = False
        return sure.sum((1, 2)).float()

    def attention(self, name: str) -> Tensor:
        """(objects, C): the share of each object's attention that goes to each class's tokens."""
        layer = MODEL.get_submodule(name)
        if name.endswith("fusion"):
            image, text = self.inputs[name]
            queries, heads = layer.image_query(layer.image_norm(image[SCENE, TOKEN])), layer.heads
            keys = layer.text_key(layer.text_norm(text))
        else:
            (query, text, _), heads = self.inputs[name], layer.num_heads
            W, bias = layer.in_proj_weight.chunk(3), layer.in_proj_bias.chunk(3)
            queries = F.linear(query[SCENE, self.query], W[0], bias[0])
            keys = F.linear(text, W[1], bias[1])
        products = (queries[:, None] * keys[SCENE]).unflatten(2, (heads, -1))
        weights = (products.sum(3) / math.sqrt(products.shape[3])).softmax(1).mean(2)
        return weights @ PROMPT.class_tokens.T

    def samples(self, name: str) -> tuple[Tensor, Tensor]:
        """Each object's sampling places in px, (objects, 64, 2), and weights that sum to 1."""
        layer, (query, reference, _, _) = MODEL.get_submodule(name), self.inputs[name]
        in_decoder = name.startswith("decoder")
        query = query[SCENE, self.query if in_decoder else TOKEN]
        reference = reference[SCENE, self.query] if in_decoder else reference[TOKEN]
        unit = reference[:, None, None, None, 2:] / 8 if in_decoder else 1 / GRID.sizes[:, None]
        offsets = (layer.offsets(query).view(-1, 4, 4, 4, 2) * unit).flatten(1, 3)
        weights = layer.weights(query).view(-1, 4, 16).softmax(2).flatten(1) / 4
        return SIZE * (reference[:, None, :2] + offsets), weights


@cache
def zero_shot() -> tuple[Trace, dict[str, Tensor]]:
    return Trace({}), MODEL.features(pixels_of(SCENES), PROMPT)


def draw_bars(axes: Axes, before: Tensor, after: Tensor, title: str) -> None:
    for shift, values, colour in [(-0.2, before, BEFORE), (0.2, after, AFTER)]:
        axes.barh(torch.arange(len(NAMES)) + shift, values, 0.4, color=colour)
    axes.set_yticks(range(len(NAMES)), NAMES)
    axes.get_yticklabels()[LABEL[FOCUS]].set_weight("bold")
    axes.set(title=title, ylim=(len(NAMES) - 0.5, -0.5))


def draw_close(axes: Axes, before: Tensor, after: Tensor, title: str, reach: float = 18) -> None:
    draw_scene(axes, PHOTO, title)
    draw_boxes(axes, BOX[FOCUS], "white", linestyle=":")
    draw_boxes(axes, before, BEFORE, linewidth=2)
    draw_boxes(axes, after, AFTER, linewidth=2)
    zoom(axes, BOX[FOCUS], reach)


def words(axes: Axes, traces: list[Trace], name: str) -> dict[str, list[Tensor]]:
    shares = [trace.attention(name) for trace in traces]
    draw_bars(axes, shares[0][FOCUS], shares[1][FOCUS], "its attention to each class")
    return {"Attention to the object's own class": [x[EVERY, LABEL] for x in shares]}


def scores(axes: Axes, traces: list[Trace]) -> dict[str, list[Tensor]]:
    every = [class_scores(x.out.logits[-1], PROMPT.class_tokens)[SCENE, x.query] for x in traces]
    draw_bars(axes, every[0][FOCUS], every[1][FOCUS], "its score for each class")
    wrong = [x.scatter(1, LABEL[:, None], 0).amax(1) for x in every]
    return {"Best score for a wrong class": wrong}


def places(axes: Axes, traces: list[Trace], name: str) -> dict[str, list[Tensor]]:
    samples = [trace.samples(name) for trace in traces]
    draw_close(axes, BOX[:0], BOX[:0], "where it samples", reach=24)
    for (xy, weights), colour in zip(samples, [BEFORE, AFTER], strict=False):
        axes.scatter(*xy[FOCUS].T, 1500 * weights[FOCUS], "none", edgecolors=colour)
    finest = [weights.view(-1, 4, 4, 4)[:, :, 0].sum((1, 2)) for _, weights in samples]
    return {"Weight on the finest level": finest}


def proposals(axes: Axes, traces: list[Trace]) -> dict[str, list[Tensor]]:
    boxes = [corners(trace.out.proposal_boxes[SCENE[FOCUS], :15]) for trace in traces]
    draw_scene(axes, PHOTO, "the 15 best proposals")
    draw_boxes(axes, boxes[0], BEFORE)
    draw_boxes(axes, boxes[1], AFTER)
    return {"IoU of the best proposal": [x.ious(x.out.proposal_boxes).amax(1) for x in traces]}


def moves(axes: Axes, traces: list[Trace], layer: int) -> dict[str, list[Tensor]]:
    draw_close(axes, *(x.box(layer)[FOCUS] for x in traces[:2]), f"its box after layer {layer}")
    return {f"IoU after layer {layer}": [trace.iou(layer) for trace in traces]}


def first_change(axes: Axes, traces: list[Trace], point: str) -> dict[str, list[Tensor]]:
    inputs = {"bert": "enhancer.-1.text", "swin": "enhancer.-1.image"}  # as if before layer 0
    part, layer, side = inputs.get(point, point).split(".")
    if part == "decoder" and side == "text":
        return words(axes, traces, f"decoder.layers.{layer}.text_attn")
    if part == "decoder":
        return moves(axes, traces, int(layer))
    if layer == "5":
        return scores(axes, traces) if side == "text" else proposals(axes, traces)
    if side == "text":
        return words(axes, traces, f"enhancer.{int(layer) + 1}.fusion")
    return places(axes, traces, f"enhancer.{int(layer) + 1}.image_attn")


def draw_features(axes: Axes, point: str) -> None:
    plain, features = zero_shot()
    h = F.normalize(features[point][SCENE[FOCUS]], dim=1)
    if len(h) == len(PROMPT.ids):
        axes.imshow(h[WORDS] @ h[WORDS].T, cmap="RdBu", vmin=-1, vmax=1)
        axes.set_xticks(range(len(NAMES)), NAMES, rotation=90, size=8)
        axes.set_yticks(range(len(NAMES)), NAMES, size=8)
        axes.set_title("h: how alike the words are")
    else:
        draw_over(axes, PHOTO, h[: GRID.counts[0]] @ h[TOKEN[FOCUS]], "h: tokens like the object's")
        draw_boxes(axes, BOX[FOCUS], "white", linestyle=":")
    if point.startswith("decoder") and point.endswith("image"):
        xy, weights = plain.samples(f"decoder.layers.{point.split('.')[1]}.image_attn")
        axes.scatter(*xy[FOCUS].T, 600 * weights[FOCUS], BEFORE)
        axes.set_title("h, and where it is read")
        zoom(axes, BOX[FOCUS], 20)


def show(point: str) -> None:
    """The figure shows seed 0, and the table has all three."""
    learned = [LEARNED[f"{point}/{seed}"] for seed in SEEDS]
    traces = [zero_shot()[0], *(Trace({point: p}) for p in learned)]
    _, axes = plt.subplot_mosaic("AAA;BCD", figsize=(10, 4.4), height_ratios=[1, 3], dpi=85)
    draw_inside(axes["A"], point)
    draw_features(axes["B"], point)
    rows = first_change(axes["C"], traces, point)
    before, after = traces[:2]
    title = f"in the end: score {before.score[FOCUS]:.2f} to {after.score[FOCUS]:.2f}"
    draw_close(axes["D"], before.box()[FOCUS], after.box()[FOCUS], title)
    plt.show()

    rows |= {"Final score for its class": [trace.score for trace in traces]}
    rows |= {"Final IoU": [trace.iou() for trace in traces]}
    rows |= {"False boxes in a scene": [trace.false() for trace in traces]}
    table = {name: [f"{x.mean():.2f}" for x in row] for name, row in rows.items()}
    results = stored("points")
    table["**mAP**"] = [f"{x:.1f}" for x in [results["zero-shot"], *results[point]["whole"]]]
    lines = [f"| {name} | {' | '.join(row)} |" for name, row in table.items()]
    head = f"| `{point}` | Zero-shot | Seed 0 | Seed 1 | Seed 2 |\n|---|---|---|---|---|\n"
    display(Markdown(head + "\n".join(lines)))


def chart() -> None:
    """What each point gains alone, beside what the paper loses without each group."""
    results = stored("points")
    _, (ours, paper) = plt.subplots(1, 2, figsize=(11, 4.6), width_ratios=[5, 1])
    for x, point in enumerate(POINTS):
        gains = {kind: torch.tensor(y) - results["zero-shot"] for kind, y in results[point].items()}
        on_text = point.endswith(("bert", "text"))
        ours.bar(x, gains["whole"].mean(), color="C0" if on_text else "C2", alpha=0.6)
        ours.plot([x] * len(SEEDS), gains["whole"], "k.")
        ours.plot(x, gains["constant"].mean(), "r_", ms=14)
    ours.set_xticks(range(len(POINTS)), POINTS, rotation=90)
    ours.set(title="nano, tuned at one point (blue: text, green: image)", ylabel="mAP gained")
    paper.bar(["input", "enhancer", "decoder"], [26.5 - x for x in (26.3, 24.6, 26.5)], color="0.5")
    paper.set(title="The paper's Table II", ylabel="mAP lost without the group")
    paper.tick_params("x", rotation=90)
