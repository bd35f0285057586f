"""What a tuned file says about its tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

from mpi.data.classes import find
from mpi.data.coco import HoldOut
from mpi.data.tiles import Tiling
from mpi.errors import InputError
from mpi.gdino.prompt import listed
from mpi.system.limits import check_fields


@dataclass(frozen=True)
class Tuning:
    """p_i belongs to a flat index, which is another word under another class order and another
    place at another tile size. So both are kept, and detection always uses them."""

    method: str
    heads: int
    points: list[str]
    classes: list[str]
    words: list[str]  # of each class, as the model reads them
    tiling: Tiling
    seed: int  # with the cut-off, this says which images were held out: see data/splits.py
    cutoff: float
    base: str  # a name, hub id, URL or path
    fingerprint: str  # of the base weights
    rank: int = 0  # LoRA's
    step: int = 0  # of the run that wrote the file
    chosen_on: str = ""  # the validation file on which that step was best; none for the last step

    def __post_init__(self) -> None:
        check_fields(self)
        for name, words in self.wording.items():
            if words != name and words in self.classes:
                raise InputError(f"{words!r} is another class's name: give {name!r} other words")

    @property
    def wording(self) -> dict[str, str]:
        return dict(zip(self.classes, self.words, strict=True))

    @property
    def held_out(self) -> HoldOut:
        return HoldOut(self.seed, self.cutoff)

    def labels(self, classes: Sequence[str]) -> list[int]:
        """Where these classes stand among the tuned ones."""
        labels = []
        for asked in listed(classes):
            if not (name := find(asked, self.wording)):
                raise InputError(
                    f"class {asked!r} is not among the tuned ones ({', '.join(self.words)}): "
                    "leave out the tuned file to find it zero-shot, or tune on data that has it"
                )
            labels.append(self.classes.index(name))
        return labels
