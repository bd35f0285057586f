"""A whole detector from its file: one of ours, or a released one."""

import os
import re
from pathlib import Path

import torch
from torch import Tensor
from transformers.initialization import no_init_weights

from mpi.detector import Detector
from mpi.errors import reading, refuse
from mpi.files import checked
from mpi.gdino.config import BASE, LARGE, TINY, Config
from mpi.weights.sources import bert_vocabulary, find, is_local, read_weights

LINES = Path(__file__).with_name("names.txt").read_text().splitlines()
NAMES = [line.split() for line in LINES if line and not line.startswith("#")]
# Index tables that the model computes itself, and a norm that transformers saves but never runs.
UNUSED = re.compile(r"(relative_position_index|position_ids|swin\.layernorm\.(weight|bias))$")


def load_base(weights: str) -> Detector:
    state, about = read_weights(path := find(weights))
    refuse(about and "config" not in about, f"{path} is no detector: pass a tuned file as --tuned")
    misfits = ValueError, LookupError, ArithmeticError, AssertionError, RuntimeError
    with reading(path, "Grounding DINO weights", misfits), no_init_weights():
        # A released model is T, B or L by the width of the norms in Swin's first stage.
        widths = [x.numel() for k, x in state.items() if re.search(r"\.0\.blocks\.\d.*norm", k)]
        c = max((TINY, BASE, LARGE), key=lambda c: widths.count(c.swin_width))
        c = checked(Config, about["config"]) if about else c
        # The original Grounding DINO has no class bias, and one box head for all decoder layers.
        original = about.get("original") if about else not re.search("class_|cls_", str([*state]))
        refuse(max(*c.swin_depths, c.bert_layers, c.window) > 32, "it would take for ever to build")
        model = Detector(c, dict(about["vocabulary"]) if about else bert_vocabulary(path.parent))
        wanted = model.state_dict()
        state = take_all(state, wanted) if about else convert(state, wanted, c, original)
    model.load_state_dict(state, assign=True)
    for head in [model.selection.head, *model.decoder.heads] if original else []:
        head.temperature = 1
    model.source = os.path.abspath(weights) if is_local(weights) else weights
    return model.requires_grad_(False).eval()


def released_name(name: str, hub: bool, c: Config) -> str:
    """What mmdetection or the hub calls one of our tensors, as names.txt says."""
    for ours, in_mmdet, in_hub in NAMES:
        if (theirs := in_hub if hub else in_mmdet) != "=":
            pattern = rf"\b{re.escape(ours)}\b".replace(r"\*", r"(\d+)")
            name = re.sub(pattern, theirs.replace("*", r"\1"), name)
    return name.replace(f"neck.convs.{len(c.strides) - 1}", "neck.extra_convs.0")


def convert(state: dict, wanted: dict, c: Config, original: object) -> dict[str, Tensor]:
    """Fill every name in `wanted`, using every tensor in `state`."""
    hub = any(name.startswith("model.") for name in state)
    # The hub's files keep the decoder's heads under either of two prefixes.
    prefix = re.compile(r"^model\.decoder\.(?=(bbox|class)_embed)")
    state = {prefix.sub("", name): x for name, x in state.items() if not UNUSED.search(name)}
    ours: dict[str, Tensor] = {}
    for name, like in wanted.items():
        theirs = released_name(name, hub, c)
        if name == "label_embed.weight":
            # The hub's files have no row of it, and one tuned in mmdetection has a row for each
            # class. Learned queries stand in for the rest.
            rows = len(state.get(theirs, []))
            own = like[:0] if hub else take(state, theirs, like.new_empty(rows, c.width))
            ours[name] = torch.cat([own, ours["query_embed.weight"][rows:]])[: len(like)]
        elif original and re.search(r"head(s\.\d)?\.bias", name):
            ours[name] = torch.zeros_like(like)
        elif original and theirs not in state and re.search(r"heads\.[1-5]", name):
            ours[name] = ours[re.sub(r"\d", "0", name, count=1)].clone()
        elif "{}" in theirs:
            parts = [theirs.format(part) for part in ("query", "key", "value")]
            ours[name] = torch.cat([take(state, part, like.chunk(3)[0]) for part in parts])
        else:
            ours[name] = take(state, theirs, like)
        if not hub and "merges" in name:  # from (channel, dy, dx) to (dx, dy, channel)
            ours[name] = ours[name].unflatten(-1, (-1, 2, 2)).transpose(-1, -3).flatten(-3)
    return ours | take_all(state, {})


def take(state: dict[str, Tensor], name: str, like: Tensor) -> Tensor:
    refuse(name not in state, f"tensor {name} is missing")
    x = torch.atleast_1d(state.pop(name))
    refuse(x.shape != like.shape, f"tensor {name} has shape {[*x.shape]}, not {[*like.shape]}")
    return x.float()


def take_all(state: dict[str, Tensor], wanted: dict[str, Tensor]) -> dict[str, Tensor]:
    refuse(extra := min(state.keys() - wanted, default=""), f"tensor {extra} is not in this model")
    return {name: take(state, name, like) for name, like in wanted.items()}
