"""What the notebooks share: scenes, scoring, the stored experiments, and the exercises' check."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mpi.data.dataset import Dataset
from mpi.data.images import normalise, read_image
from mpi.data.scenes import HEIGHT, SMALL, SPRITES, write_scenes
from mpi.data.splits import read_split
from mpi.detector import Detector
from mpi.gdino.grid import Grid
from mpi.gdino.heads import Detections
from mpi.gdino.layers import Insertions
from mpi.run.scoring import score_model
from mpi.settings import Settings

CLASSES = list(SPRITES)
SIZE = HEIGHT  # every scene here is one square tile
STRIDES = [8, 16, 32, 64]
GRID = Grid((SIZE, SIZE), STRIDES, torch.device("cpu"))
SEEDS = range(3)
HERE, SCRATCH = Path(__file__).parent, tempfile.TemporaryDirectory()
RESULTS = HERE / "experiments/results"
REGIONS = {  # whether a box with this centre, in pixels, is labelled
    "anywhere": lambda x, y: x >= 0,
    "rows": lambda x, y: y % 64 < 32,
    "column": lambda x, y: abs(x - SIZE / 2) < 24,
}


@cache
def streets(count: int = 64, sides: tuple[int, int] = SMALL, split: str = "course") -> Dataset:
    """Generated scenes that no model here was trained on. Objects measure `sides`, in pixels."""
    folder = write_scenes(Path(SCRATCH.name, f"{count} {sides}"), {split: count}, sides, SIZE)
    file = folder / f"{split}.json"
    return read_split(file, "val", Settings(annotations=file, images=[folder / "images"]))


def labelled(data: Dataset, region: str) -> Dataset:
    """The same scenes, in which the objects outside the region are background."""
    centres = ((photo.boxes[:, :2] + photo.boxes[:, 2:]).T / 2 for photo in data.photos)
    pairs = zip(data.photos, centres, strict=True)
    return replace(data, photos=[replace(x, table=x.table[REGIONS[region](*c)]) for x, c in pairs])


def pixels_of(data: Dataset) -> Tensor:
    return normalise([read_image(photo.path) for photo in data.photos], torch.device("cpu"))


def find(model: Detector, data: Dataset, p: Insertions | None = None) -> list[Detections]:
    """Each scene's 100 best boxes, in pixels, less those that repeat a better one."""
    return score_model(model, data, Settings(), "", p).ranked


def mean_ap(model: Detector, data: Dataset, p: Insertions | None = None) -> float:
    """Over objects of every size."""
    return score_model(model, data, Settings(), "", p).scores["coco_mAP"]


def constant(p: Tensor) -> Tensor:
    """p_i without position: each token gets the mean of its feature level, or of all the words."""
    parts = p.split(GRID.counts) if len(p) == sum(GRID.counts) else [p]
    return torch.cat([part.mean(0).expand_as(part) for part in parts])


def stored(name: str) -> Any:
    """The results of one of the scripts in experiments/."""
    return json.loads((RESULTS / f"{name}.json").read_text())


def check(is_right: Callable[[], Any], hint: str = "") -> None:
    """Say whether an exercise is solved, without stopping the notebook."""
    try:
        print("Correct." if is_right() else f"Not yet. {hint}")
    except AssertionError as error:
        print(f"Not yet: {error}. {hint}")
    except Exception as error:
        print(f"Not yet: {error!r}. {hint}")
