"""Every tuning method. A new one is one more entry in METHODS."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from mpi.errors import refuse
from mpi.methods import baselines
from mpi.mhp import encoder_for

SHORT, LONG = 150, 43_000  # steps: the demo's, and about those of the paper's 12 epochs of SODA-D


class Method(NamedTuple):
    rate: float  # the best for a short run on nano, which is 64 wide: see docs/results.md
    add: Callable[[Any], None] | None = None  # gives the frozen model new, trainable parts
    unfreeze: str | None = None  # a regular expression that finds the names of parameters to train
    wide_rate: float | None = None  # for the released models, in place of a guess from `rate`
    encoder: Callable[[Any], Any] | None = None  # makes, for a model, the network that makes its p


# Table I's counts show that prompt tuning trains these too.
HEADS = r"^selection\.head|^decoder\.heads|^label_embed"
METHODS = {
    "mpi": Method(2e-2, encoder=encoder_for),
    "mpi-grid": Method(2e-2, encoder=baselines.GridEncoder),
    "bias": Method(8e-2, encoder=baselines.Bias),
    "coop": Method(5e-3, baselines.add_coop, unfreeze=HEADS),
    "coop-dec": Method(1.25e-3, baselines.add_coop, unfreeze=f"{HEADS}|^decoder"),
    "vpt": Method(5e-3, baselines.add_vpt, unfreeze=HEADS),
    "vpt-dec": Method(1.25e-3, baselines.add_vpt, unfreeze=f"{HEADS}|^decoder"),
    "adapter": Method(2e-2, baselines.add_adapters),
    "lora": Method(2e-2, baselines.add_lora),
    "hashed-lora": Method(2e-2, baselines.add_hashed_lora),
    "full": Method(1.25e-3, unfreeze=".", wide_rate=1e-4),  # the paper's: more could wreck BERT
}
ONLY_FOR = {"heads": "mpi", "points": "mpi|bias", "rank": "lora"}  # the methods that a flag serves


def method_name(text: str) -> str:
    """Checked, and in one order, so that lora+mpi and mpi+lora are the same run."""
    chosen = {name.strip() for name in text.lower().split("+")}
    refuse(chosen - {*METHODS}, f"{text} is none of {', '.join(METHODS)}, or several joined by +")
    refuse({"full"} < chosen, "full already trains everything, so it combines with nothing")
    for rivals in [{"mpi", "mpi-grid", "bias"} & chosen, {"lora", "hashed-lora"} & chosen]:
        refuse(len(rivals) > 1, f"{' and '.join(sorted(rivals))} go in the same places: choose one")
    return "+".join(name for name in METHODS if name in chosen)


def methods_in(text: str) -> list[Method]:
    return [METHODS[name] for name in method_name(text).split("+")]


def default_rate(method: str, width: int, steps: int = SHORT) -> float:
    """A straight line, on log scales, from the best rate for a short run to the paper's for its
    long one. Adam moves a layer's output in proportion to its width, so a wide model needs less."""
    short = min(width > 64 and m.wide_rate or m.rate * 64 / width for m in methods_in(method))
    long = 1e-4 * 256 / width
    along = min(1, max(0, math.log(steps / SHORT, LONG / SHORT)))
    return short ** (1 - along) * long**along
