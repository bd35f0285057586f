"""What several test files and the benchmark share."""

import itertools
import json
import re
import signal
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from unittest import mock

import pytest
import torch
from PIL import Image
from reference.synthetic_weights import make_state_dict, to_hub_layout
from safetensors.torch import save_file
from transformers import GroundingDinoConfig, SwinConfig

import eval as eval_command
import mpi
import train as train_command
from mpi.data.splits import read_split
from mpi.files import read_tensors
from mpi.settings import EvalSettings

ROOT = Path(__file__).parent.parent
CLASSES = ["people", "rider", "bicycle", "motor", "vehicle"]
CLASSES += ["traffic-sign", "traffic-light", "traffic-camera", "warning-cone"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
# The ids that bert-base-uncased gives these tokens, so that no test needs the hub for them.
IDS = {
    "[PAD]": 0, "[UNK]": 100, "[CLS]": 101, "[SEP]": 102, "[MASK]": 103, "-": 1011, ".": 1012,
    "?": 1029, "people": 2111, "light": 2422, "sign": 3696, "traffic": 4026, "vehicle": 4316,
    "camera": 4950, "motor": 5013, "warning": 5432, "rider": 7945, "bicycle": 10165, "cone": 13171,
}  # fmt: skip


stand_in_state = lru_cache(1)(make_state_dict)


def original(variant):
    """transformers' defaults, with the sizes of Swin that its conversion script gives."""
    sizes = {"window_size": 7, "embed_dim": 96, "depths": (2, 2, 6, 2), "num_heads": (3, 6, 12, 24)}
    if variant == "b":
        sizes = {"window_size": 12, "embed_dim": 128, "depths": (2, 2, 18, 2), "image_size": 384}
        sizes["num_heads"] = (4, 8, 16, 32)
    swin = SwinConfig(**sizes, out_indices=[2, 3, 4])
    return json.loads(GroundingDinoConfig(backbone_config=swin).to_json_string(use_diff=False))


def write_stand_in(folder, variant, layout):
    """Full-size weights with made-up values, as the hub or mmdetection would save them.

    The layout "original" is that of the first Grounding DINO, on the hub."""
    folder.mkdir(parents=True, exist_ok=True)
    tokens = {id: token for token, id in IDS.items()}
    (folder / "vocab.txt").write_text("\n".join(tokens.get(i, f"word{i}") for i in range(30522)))
    state = stand_in_state(variant)
    if layout != "mmdet":
        state = to_hub_layout(state, variant)
        config = read_json(ROOT / f"tests/reference/keys/hub_config_swin_{variant}.json")
        if layout == "original":
            own = re.compile(r"class_embed|bbox_embed\.[1-5]\.layers")
            state, config = {k: x for k, x in state.items() if not own.search(k)}, original(variant)
        save_file(state, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        return folder
    checkpoint = {"meta": {}, "state_dict": state}
    torch.save(checkpoint, folder / "weights.pth", _use_new_zipfile_serialization=False)
    return folder / "weights.pth"


def close(ours, theirs, tolerance):
    torch.testing.assert_close(ours, torch.as_tensor(theirs), atol=tolerance, rtol=0)


def relative_error(ours, theirs):
    theirs = torch.as_tensor(theirs)
    return float((ours - theirs).norm() / theirs.norm())


@contextmanager
def selecting(indices=None):
    """Record the query selection's (scores, choice), and replace its choice by `indices`.

    Rank r gets learned query r, so two near-equal scores that trade places change two outputs.
    """
    topk, seen = torch.topk, []

    def choose(scores, k, dim=-1):
        own = topk(scores, k, dim)
        seen.append((scores.detach(), own.indices))
        chosen = own.indices if indices is None else torch.as_tensor(indices).long()
        return torch.return_types.topk((scores.gather(1, chosen), chosen))

    with mock.patch("torch.topk", choose):
        yield seen


def wake(mhp, scale=0.05):
    """Give a new MHP encoder, whose output is zero, something to say."""
    for head in mhp.heads:
        torch.nn.init.normal_(head[-1].weight, std=scale)
        torch.nn.init.normal_(head[-1].bias, std=scale)
    return mhp


def first_step(out, **flags):
    """The loss of train.py's first step, and its clipped gradient by name."""
    train_only(**{"weights": "nano", "max_steps": 1, "out": out} | flags)
    moments = read_tensors(out / "state.safetensors", moments=True)
    names = sorted(name for name in moments if name.endswith("/exp_avg"))
    return losses(out)[0], {name.split("/")[0]: 10 * moments[name] for name in names}


def joined(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def woken(folder, classes=CLASSES, method="mpi", **flags):
    """A tuned file of nano from which every trained tensor gets a gradient."""
    mpi.adapt(model := mpi.load("nano"), classes, method, **flags)
    if method == "mpi":
        wake(model.mhp)
    mpi.save(model, folder)
    return folder


@contextmanager
def at_step(step, event, count=1):
    """Pass the gradient's norm through `event`, at that step of the next run and at a few more."""
    clip, steps = torch.nn.utils.clip_grad_norm_, itertools.count(1)

    def clipped(*args):
        norm = clip(*args)
        return event(norm) if step <= next(steps) < step + count else norm

    with mock.patch("torch.nn.utils.clip_grad_norm_", clipped):
        yield


@contextmanager
def stopped_after(step, stop=signal.SIGINT, said=""):
    with (
        at_step(step, lambda norm: signal.raise_signal(stop) or norm),
        pytest.raises(SystemExit, match=f"stopped after step .*--resume.*{said}"),
    ):
        yield


def train(*flags, **named):
    """train.py in this process: train("--resume", max_steps=2)."""
    train_command.main(as_flags(*flags, **named))


def train_only(*flags, **named):
    """Keeping the last step, without the scoring and the pictures, which take longest."""
    train_command.main(as_flags(*flags, **named), scoring=False)


def log_of(run):
    return [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]


def losses(run):
    return [entry["loss"] for entry in log_of(run) if entry["step"]]


def evaluate(*flags, **named):
    eval_command.main(as_flags(*flags, **named))


def as_flags(*flags, **named):
    pairs = [(f"--{name.replace('_', '-')}", value) for name, value in named.items()]
    return [str(x) for x in [*flags, *(x for pair in pairs for x in pair)]]


def read_json(path):
    return json.loads(path.read_text())


def labelled(file, images=None, **flags):
    """A COCO file with its images, as eval.py reads them."""
    return read_split(
        file, "val", EvalSettings(annotations=file, images=[images or file.parent], **flags)
    )


def write_coco(path, boxes, size=(128, 128), classes=("car",), images=None, pictures=True):
    """`boxes` has a list for each image, of (class number, x, y, w, h[, other fields])."""
    images = images or path.parent
    for folder in (path.parent, images):
        folder.mkdir(parents=True, exist_ok=True)
    coco = {"categories": [{"id": i, "name": name} for i, name in enumerate(classes)]}
    coco |= {"images": [], "annotations": []}
    for id, rows in enumerate(boxes):
        name = f"{path.stem}-{id}.png"
        if pictures:
            Image.new("RGB", size, (id % 256, 90 + id // 256, 90)).save(images / name)
        coco["images"].append({"id": id, "file_name": name, "width": size[0], "height": size[1]})
        for label, x, y, w, h, *more in rows:
            row = {"image_id": id, "category_id": label, "bbox": [x, y, w, h]}
            coco["annotations"].append(row | dict(*more))
    path.write_text(json.dumps(coco))
    return path
