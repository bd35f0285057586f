"""What a tuned file says about its tensors."""

from dataclasses import dataclass

from mpi.data.tiles import Tiling


@dataclass(frozen=True)
class Tuning:
    """p_i belongs to a flat index, which is another word under another class order and another
    place at another tile size. So both are kept, and detection always uses them."""

    method: str
    heads: int
    points: list[str]
    classes: list[str]
    tiling: Tiling
    seed: int  # which also chose the held-out images, if the data had no validation split
    base: str  # a name, hub id, URL or path
    fingerprint: str  # of the base weights
