"""What a model is tuned for, which a tuned file keeps beside its tensors."""

import hashlib
import re
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt

from mpi.data.dataset import Dataset, find, in_words, listed, readable
from mpi.data.splits import divide
from mpi.data.tiles import Tiling, tiling_for
from mpi.detector import Detector
from mpi.errors import InputError, refuse
from mpi.gdino.prompt import tokenize
from mpi.methods.table import ONLY_FOR, method_name
from mpi.mhp import select_points
from mpi.settings import Few, TrainSettings

Names = Annotated[list[Annotated[str, Field(max_length=4096)]], Field(max_length=4096)]


@dataclass
class Tuning:
    """p_i belongs to a flat index, which is another word under another class order and another
    place in an input of another shape. So both are kept, and detection always uses them."""

    method: str
    heads: Few
    points: Names
    rank: Few  # LoRA's
    classes: Names
    words: Names  # of each class, as the model reads them
    tiling: Tiling
    base: str  # a name, hub id, URL or path
    fingerprint: str  # of the base weights
    step: NonNegativeInt = 0  # of the run that wrote the file
    chosen_on: str = ""  # the images on which that step was best; none for the last step
    thresholds: list[float] = field(default_factory=list)  # of each class, once they are chosen
    trained: list[str] = field(default_factory=list)  # the photos' marks: see data/splits.py

    def __post_init__(self) -> None:
        for name, words in self.wording.items():
            taken = words != name and words in self.classes
            refuse(taken, f"{words!r} is another class's name: give {name!r} other words")

    @property
    def wording(self) -> dict[str, str]:
        return dict(zip(self.classes, self.words, strict=True))

    def label(self, asked: str) -> int:
        """Where this class stands among the tuned ones."""
        absent = f"class {asked!r} is not among the tuned ones ({', '.join(self.words)})"
        name = find(asked, self.wording) or ""
        refuse(not name, f"{absent}: leave out the tuned file to find it zero-shot")
        return self.classes.index(name)

    def held_out(self, data: Dataset) -> Any:
        """For each photo, whether the model was not trained on it."""
        return divide(data, self.trained)


def fingerprint(model: Detector) -> str:
    """Equal for equal base weights in any layout, so it skips the table that the hub's lack."""
    digest = hashlib.sha256()
    for name, x in sorted(model.state_dict().items()):
        if name != "label_embed.weight":
            digest.update(x.cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]


def tuning_for(model: Detector, data: Dataset, s: TrainSettings) -> Tuning:
    """A resumed run keeps its own. A tuned model may learn other data, by the same method."""
    old, chosen_on = model.tuning, "the validation images" * (s.scoring and s.protocol.keep_best)
    if s.resume:
        return replace(old, chosen_on=chosen_on)
    words = [x if old and x in old.words else readable(x) for x in data.wording.values()]
    tokenize(model.tokenizer, words)  # so that too many are refused before the run begins
    # LoRA's rank is the highest that trains no more than MPI does: 3 at full size, and 1 for nano.
    rank = max(1, model.config.width // 80) * (4 if "hashed-lora" in s.method else 1)
    tuning = Tuning(
        method=s.method,
        heads=s.heads,
        points=select_points(s.points),
        rank=s.rank or rank,
        classes=data.classes,
        words=words,
        tiling=tiling_for(model, s, data),
        base=old.base if old else model.source,
        fingerprint=old.fingerprint if old else fingerprint(model),
        chosen_on=chosen_on,
        trained=sorted(data.trained.union(old.trained if old else [])),
    )
    fixed = {"method": "", **ONLY_FOR, "words": "bias"}  # `bias` has a vector for each token
    for name, methods in fixed.items() if old else []:
        if re.search(methods, s.method) and (then := getattr(old, name)) != getattr(tuning, name):
            raise InputError(f"this model was tuned with {name} {then}, and must keep that")
    return tuning


def adapt(model: Detector, classes: Any, method: str = "mpi", **flags: Any) -> None:
    """In place: freeze the model, and add what the method trains. A tuned model goes on from where
    it is. `classes` is a list of names, or a data set. `flags` are train.py's, such as `heads`."""
    s = TrainSettings(method=method_name(method), scoring=False, **flags)
    if not isinstance(classes, Dataset):
        classes = Dataset("", {name: in_words(name) for name in listed(classes)})
    model.requires_grad_(False).insert(tuning_for(model, classes, s))
