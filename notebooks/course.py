"""What the notebooks share: scenes, the tuned model, and measurements at an insertion point."""

import inspect
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

import mpi
from mpi.data.coco import Dataset, read_coco
from mpi.data.images import normalise, read_image
from mpi.data.scenes import HEIGHT, SMALL, write_scenes
from mpi.data.sprites import SPRITES
from mpi.gdino.layers import Insertions
from mpi.methods.tunable import Probe, Tunable
from mpi.results.boxes import Detections, merge, pick
from mpi.results.detection import class_scores
from mpi.results.metrics import score

CLASSES = list(SPRITES)
SIZE = HEIGHT  # every scene here is one square tile
HERE, SCRATCH = Path(__file__).parent, tempfile.TemporaryDirectory()


@cache
def streets(count: int = 64, sides: tuple[int, int] = SMALL, split: str = "course") -> Dataset:
    """Generated scenes that no model here was trained on. Objects measure `sides`, in pixels."""
    folder = write_scenes(Path(SCRATCH.name, f"{count} {sides}"), {split: count}, sides, SIZE)
    return read_coco(folder / f"{split}.json", folder / "images")


def pixels_of(data: Dataset) -> Tensor:
    return normalise([read_image(photo.path) for photo in data.photos], torch.device("cpu"))


def load_tuned(weights: str) -> Tunable:
    """Tuned on the demo's streets at their own scale. Weights other than nano are tuned first."""
    if weights == "nano":
        return mpi.load(tuned=HERE / "tuned.safetensors")
    run = HERE / "runs" / Path(weights).name
    if not (run / "tuned.safetensors").exists():
        flags = [
            "--weights",
            weights,
            "--tile",
            str(SIZE),
            "--epochs",
            "3",
            "--out",
            str(run),
            "--resume",
        ]
        subprocess.run([sys.executable, HERE.parent / "train.py", *flags], check=True)
    return mpi.load(tuned=run)


@torch.no_grad()
def find(model: Tunable, data: Dataset, p: Insertions | None = None) -> list[Detections]:
    """Each scene's 100 best boxes, in pixels."""
    prompt, found = model.prompt(CLASSES), []
    for pixels in pixels_of(data).split(32):
        out = model(pixels, prompt, p)
        scores = class_scores(out.logits[-1], prompt.class_tokens)
        for scene in zip(out.boxes[-1], scores, strict=True):
            best = pick(*scene, threshold=1, at_least=100)
            found.append(merge([best._replace(boxes=SIZE * best.boxes)]))
    return found


def mean_ap(model: Tunable, data: Dataset, p: Insertions | None = None) -> float:
    """Over objects of every size."""
    return score(data, find(model, data, p))["coco_mAP"]


class LineProbe(Probe):
    """It also notes which line of the detector adds it."""

    def __radd__(self, h: Tensor) -> Tensor:
        self.line = inspect.stack()[1]
        return super().__radd__(h)


class Points:
    """A tuned model's 26 points: each one's probe, and the score with any of them."""

    def __init__(self, weights: str) -> None:
        self.model, self.data = load_tuned(weights), streets()
        prompt = self.model.prompt()
        self.words = self.model.tokenizer.convert_ids_to_tokens(prompt.ids)
        self.p = self.model.insertions((SIZE, SIZE), prompt)
        self.probes = {name: LineProbe(p) for name, p in self.p.items()}
        self.model(pixels_of(self.data)[:8], prompt, self.probes)
        self.scores: dict[frozenset[str], float] = {}

    def only(self, *names: str) -> float:
        """The mAP with every other p_i set to zero. Nothing is tuned again."""
        if (key := frozenset(names)) not in self.scores:
            p = {name: p * (name in names) for name, p in self.p.items()}
            self.scores[key] = mean_ap(self.model, self.data, p)
        return self.scores[key]

    def without(self, *names: str) -> float:
        return self.only(*(name for name in mpi.POINTS if name not in names))
