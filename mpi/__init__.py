"""Multi-Point Positional Insertion tuning, on a Grounding DINO written to be read.

The ideas are in gdino/, mhp.py and loss/. The other folders can be skipped.
"""

from importlib import import_module
from typing import Any

HOMES = {
    "load": "weights.tuned",
    "adapt": "weights.tuned",
    "save": "weights.tuned",
    "detect": "results.detection",
    "MHPEncoder": "mhp",
    "POINTS": "mhp",
}
__all__ = list(HOMES)


def __getattr__(name: str) -> Any:
    """Import on first use: torch takes seconds to load, and --help should not wait for it."""
    if name not in HOMES:
        raise AttributeError(f"module 'mpi' has no attribute {name!r}")
    return getattr(import_module(f"mpi.{HOMES[name]}"), name)
