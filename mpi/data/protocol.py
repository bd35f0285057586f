"""The rules of tiling, training and scoring: ours, or under --paper those of SODA-D's authors."""

import math
from typing import NamedTuple


class Protocol(NamedTuple):
    name: str
    whole_objects: bool  # coarser passes find large objects, and a box cut by a tile is dropped
    crowds: bool  # whatever is ignored is painted over in training, and excuses detections in it
    hide_in_scoring: bool  # regions of no class are painted over in scoring too
    blank: tuple[int, int, int]  # the colour of padding and of what is painted over
    annotated_only: bool  # tiles and images with no annotation are skipped
    empty_tiles: float  # trained on, for each tile with an object
    keep_from: float  # scoring takes each tile's 100 best, and all that score this much
    most_per_class: int | None  # detections scored for each image and class


OURS = Protocol(
    name="the default protocol",
    whole_objects=True,
    crowds=True,
    hide_in_scoring=False,
    blank=(124, 116, 104),  # the mean pixel, which the model reads as 0
    annotated_only=False,
    empty_tiles=1 / 8,
    keep_from=0.2,
    most_per_class=None,
)
SODA_D = Protocol(
    name="SODA-D's protocol",
    whole_objects=False,
    crowds=False,
    hide_in_scoring=True,
    blank=(0, 0, 0),
    annotated_only=True,
    empty_tiles=0,
    keep_from=math.inf,
    most_per_class=100,
)


def protocol_for(paper: bool) -> Protocol:
    return SODA_D if paper else OURS
