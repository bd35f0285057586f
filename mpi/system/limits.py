"""The types and sizes that settings may have, so that no flag or file can ask for endless work."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any, get_args

from mpi.errors import OutOfLimits

USUAL = 1, 8192
LIMITS = {
    "seed": (0, 2**64 - 1),
    "step": (0, 2**64 - 1),
    "heads": (1, 256),
    "rank": (0, 256),
    "cutoff": (-1, 1),
    "tile": (16, 100_000),
    "overlap": (0, 100_000),
    "enlarge": (0, 256),
    "first_stage": (0, 3),
    "long_side": (0, 4096),
    "vocabulary": (1, 1_000_000),
    "swin_width": (1, 512),
    **dict.fromkeys(["swin_depths", "bert_layers", "window"], (1, 32)),
}
MOST = 4096  # items in a list, or letters in a text


def check_fields(record: Any) -> None:
    """Each field of a dataclass has its type, and is within its limits."""
    for field in fields(record):
        value = getattr(record, field.name)
        kind: Any = (get_args(field.type) or [field.type])[0]  # of a list's items
        if get_args(field.type) and not isinstance(value, list | tuple):
            raise TypeError(f"{field.name} is not a list")
        for x in value if get_args(field.type) else [value]:
            if not isinstance(x, (int, float) if kind is float else kind):
                raise TypeError(f"{field.name} is not of type {kind.__name__}")
            low, high = LIMITS.get(field.name, USUAL)
            if kind in (int, float) and not low <= x <= high:
                raise OutOfLimits(f"{field.name} is {x}, and must be from {low} to {high}")
            if any(isinstance(y, Sequence) and len(y) > MOST for y in (x, value)):
                raise OutOfLimits(f"{field.name} is longer than {MOST}")
