"""A whole detector from its file: one of ours, or a released one."""

import hashlib
from dataclasses import asdict
from typing import Any

from torch import nn
from transformers.initialization import no_init_weights

from mpi.errors import InputError, reading
from mpi.gdino.config import Config
from mpi.methods.tunable import Tunable
from mpi.system.limits import check_fields
from mpi.weights.released import convert, released_config, take_all
from mpi.weights.sources import bert_vocabulary, find, lasting_name, read_weights


def load_base(weights: str) -> Tunable:
    path = find(weights)
    state, about = read_weights(path)
    if about and "config" not in about:
        raise InputError(f"{path} is not a whole detector: pass a tuned file as --tuned")
    with reading(path, "Grounding DINO weights"):
        config = checked(Config(**about["config"])) if about else released_config(state)
        vocabulary = dict(about["vocabulary"]) if about else bert_vocabulary(path.parent)

    with no_init_weights():
        model = Tunable(config, vocabulary, lasting_name(weights))
    wanted = model.state_dict()
    with reading(path, "Grounding DINO weights"):
        state = take_all(state, wanted) if about else convert(state, wanted, config)
    model.load_state_dict(state, assign=True)
    return model.requires_grad_(False).eval()


def checked(c: Config) -> Config:
    check_fields(c)
    heads = [(c.width, 2 * c.heads), (c.swin_width, c.swin_heads), (c.bert_width, c.bert_heads)]
    if len(c.swin_depths) != 4 or c.heads % 2 or any(width % n for width, n in heads):
        raise ValueError("its sizes do not fit together")
    return c


def describe(config: Config, vocabulary: dict[str, int]) -> dict[str, Any]:
    """What a whole detector's file needs beside its tensors."""
    return {"config": asdict(config), "vocabulary": dict(sorted(vocabulary.items()))}


def fingerprint(model: nn.Module) -> str:
    """Equal for equal base weights in any layout, so it skips the table that the hub's lack."""
    digest = hashlib.sha256()
    for name, x in sorted(model.state_dict().items()):
        if name != "label_embed.weight":
            digest.update(x.cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]
