"""The rules of tiling, training and scoring: ours, or under --paper those of SODA-D's authors."""

import math
from typing import NamedTuple


class Protocol(NamedTuple):
    name: str
    whole_objects: bool  # coarser passes find large objects, and a box cut by a tile is dropped
    growth: int  # each pass's windows are this many times as wide as the last's
    crowds: bool  # whatever is ignored is painted over in training, and excuses detections in it
    hide_in_scoring: bool  # regions of no class are painted over in scoring too
    blank: tuple[int, int, int]  # the colour of padding and of what is painted over
    annotated_only: bool  # tiles and images with no annotation are skipped
    empty_tiles: float  # trained on, for each tile with an object
    own_sizes: bool  # a tile teaches no speck, and teaches the pieces of large objects
    moving_tiles: bool  # training tiles move at random from epoch to epoch
    keep_from: float  # scoring takes each tile's 100 best, and all that score this much
    most_per_class: int | None  # detections scored for each image and class


OURS = Protocol(
    name="the default protocol",
    whole_objects=True,
    growth=2,
    crowds=True,
    hide_in_scoring=False,
    blank=(124, 116, 104),  # the mean pixel, which the model reads as 0
    annotated_only=False,
    empty_tiles=1 / 8,
    own_sizes=True,
    moving_tiles=True,
    keep_from=0.2,
    most_per_class=None,
)
SODA_D = Protocol(
    name="SODA-D's protocol",
    whole_objects=False,
    growth=1,
    crowds=False,
    hide_in_scoring=True,
    blank=(0, 0, 0),
    annotated_only=True,
    empty_tiles=0,
    own_sizes=False,
    moving_tiles=False,
    keep_from=math.inf,
    most_per_class=100,
)
# Files of format 1 keep their passes, and a stopped run goes on as it began.
FORMAT_1 = OURS._replace(name="format 1", growth=3, own_sizes=False, moving_tiles=False)
PROTOCOLS = {protocol.name: protocol for protocol in (OURS, SODA_D, FORMAT_1)}


def protocol_for(paper: bool) -> Protocol:
    return SODA_D if paper else OURS
