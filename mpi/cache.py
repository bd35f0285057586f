"""BERT and the MHP encoder see no image, so detection reuses their outputs until they change."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch

from mpi.gdino.layers import Insertions
from mpi.gdino.model import GroundingDINO
from mpi.gdino.prompt import Prompt

LAST = WeakKeyDictionary[GroundingDINO, tuple[object, Prompt, Insertions]]()


def shared_inputs(
    model: GroundingDINO, classes: Sequence[str] | None, size: int
) -> tuple[Prompt, Insertions]:
    autocast = torch.is_autocast_enabled(model.device.type)
    points = model.mhp and list(model.mhp.points)
    key = repr(classes), size, model.tuning, model.device, autocast, points, snapshot(model)
    if model not in LAST or LAST[model][0] != key:
        prompt = model.prompt(classes)
        LAST[model] = key, prompt, model.insertions((size, size), prompt)
    return LAST[model][1:]


def snapshot(model: GroundingDINO) -> object:
    """Small tensors by value. BERT's matrices are too large for that, but torch counts edits."""
    parts = (part for part in (model.bert, model.text_project, model.mhp) if part)
    tensors = [x for part in parts for x in part.parameters()]
    values = torch.cat([x.flatten() for x in tensors if x.numel() < 2**18])
    return values.cpu().numpy().tobytes(), [x.is_inference() or x._version for x in tensors]
