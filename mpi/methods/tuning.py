"""What a tuned file says about its tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

from mpi.data.tiles import Tiling
from mpi.errors import InputError
from mpi.gdino.prompt import listed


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
    rank: int = 0  # LoRA's

    def labels(self, classes: Sequence[str]) -> list[int]:
        """Where these classes stand among the tuned ones."""
        for name in listed(classes):
            if name not in self.classes:
                raise InputError(
                    f"class {name!r} is not among the tuned ones ({', '.join(self.classes)}): "
                    "leave out the tuned file to find it zero-shot, or tune on data that has it"
                )
        return [self.classes.index(name) for name in classes]
