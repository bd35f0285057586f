"""Multi-Point Positional Insertion tuning, on a Grounding DINO written to be read.

The ideas are in gdino/, loss/, mhp.py and detector.py. The rest can be skipped.
"""

from mpi.mhp import POINTS, MHPEncoder
from mpi.results.detection import detect
from mpi.tuning import adapt
from mpi.weights.tuned import load, save

__all__ = ["POINTS", "MHPEncoder", "adapt", "detect", "load", "save"]
