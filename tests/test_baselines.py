"""Every method: what it counts, what it trains, and that it survives saving."""

import json
import re
import subprocess
import sys
import zlib
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import (
    CLASSES,
    DEVICES,
    ROOT,
    close,
    first_step,
    joined,
    relative_error,
    train_only,
    woken,
)
from hypothesis import given
from hypothesis import strategies as st
from transformers.initialization import no_init_weights

import mpi
from mpi.data.batches import Batches
from mpi.data.splits import read_split
from mpi.detector import Detector
from mpi.errors import InputError
from mpi.gdino.config import BASE, LARGE, TINY
from mpi.gdino.swin import Block
from mpi.loss.terms import loss_terms
from mpi.methods.baselines import VPT, CoOp
from mpi.methods.table import method_name
from mpi.run.scoring import conclude
from mpi.run.step import parts

TABLE_I = {"coop-dec": 12, "vpt-dec": 11.98, "coop": 1.01, "vpt": 0.99, "adapter": 0.79}
TABLE_I |= {"mpi": 0.5, "full": 172.97}
HEADS = r"selection\.head\.|decoder\.heads\.|label_embed\."
TRAINS = {
    "mpi": r"mhp\.",
    "mpi-grid": r"mhp\.",
    "bias": r"mhp\.vectors\.",
    "coop": rf"bert\.context|{HEADS}",
    "coop-dec": rf"bert\.context|{HEADS}|decoder\.",
    "vpt": rf"swin\..*prompts|{HEADS}",
    "vpt-dec": rf"swin\..*prompts|{HEADS}|decoder\.",
    "adapter": r"decoder\..*bottleneck",
    "lora": r"(enhancer|decoder)\..*\.[AB]$",
    "hashed-lora": r"pool$",
    "mpi+lora": r"mhp\.|(enhancer|decoder)\..*\.[AB]$",
}


def adapted(model, method):
    with mock.patch("mpi.tuning.fingerprint", return_value=""):  # an outline has no values
        mpi.adapt(model, CLASSES, method)
    return model


def count(model):
    return sum(x.numel() for x in model.trained().values())


def outline(config):
    """Shapes without values."""
    with torch.device("meta"), no_init_weights():
        return Detector(config, mpi.load("nano").tokenizer.get_vocab())


@pytest.mark.parametrize("method", TABLE_I)
def test_counts_match_table_i(method):
    assert count(adapted(outline(TINY), method)) == pytest.approx(TABLE_I[method] * 1e6, rel=0.015)


def test_lora_has_the_highest_rank_within_the_budget(nano):
    for model, budget in [(outline(TINY), 502_584), (nano, 33_720)]:
        used, rank = count(adapted(model, "lora")), model.tuning.rank
        assert used <= budget < used / rank * (rank + 1)


def test_hashed_lora_trains_as_much_as_mpi():
    assert count(adapted(outline(TINY), "hashed-lora")) == 502_584


@pytest.mark.parametrize("method", ["mpi", "mpi-grid", "bias", "adapter", "lora", "hashed-lora"])
def test_step_0_is_zero_shot(nano, method):
    pixels = torch.randn(2, 3, 128, 128)
    before = nano(pixels, nano.prompt(CLASSES))
    close(adapted(nano, method)(pixels, nano.prompt()).boxes, before.boxes, 1e-5)


@pytest.mark.parametrize("swin", [BASE, LARGE], ids=["B", "L"])
def test_every_method_fits_the_larger_backbones(nano, swin):
    """Their windows, heads and levels, at a small width."""
    sizes = {name: getattr(swin, name) for name in ("swin_heads", "window", "first_stage")}
    model = Detector(replace(nano.config, **sizes), nano.tokenizer.get_vocab())
    adapted(model, "bias+coop-dec+vpt+adapter+lora")
    out = model(torch.randn(1, 3, 100, 70), model.prompt())
    (out.logits.sum() + out.boxes.sum()).backward()
    assert all(x.grad.any() for name, x in model.trained().items() if name.endswith("prompts"))
    assert model.bert.context.grad.any() and all(x.grad.any() for x in model.mhp.parameters())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["bias+coop+vpt+adapter+lora", "hashed-lora"])
def test_a_step_in_bf16(scenes, tmp_path, method, device):
    with mock.patch("mpi.devices.start", return_value=torch.device(device)):
        flags = {"data": scenes, "method": method, "batch_size": 1, "precision": "bf16"}
        _, gradient = first_step(tmp_path, **flags)
    assert 0 < joined(gradient).norm() < torch.inf


@pytest.mark.parametrize("method", ["mpi", "bias+coop", "lora", "full"])
def test_sharing_the_words_and_p_changes_no_gradient(scenes, tmp_path, method):
    start = woken(tmp_path / "start", method=method)
    flags = {"data": scenes, "tuned": start, "batch_size": 2, "micro_batch": 1}
    _, shared = first_step(tmp_path / "run", **flags)

    model, data = mpi.load(tuned=start), read_split(scenes, "train")
    mpi.adapt(model, data, method)
    [batch] = Batches(data, model.tuning.tiling, 2).load(range(1))
    for pixels, targets, denoising in parts(batch, model, 1):
        prompt = model.prompt()
        out = model(pixels, prompt, denoising=denoising)
        loss_terms(out, targets, prompt.class_tokens, denoising, batch.targets).sum().backward()
    torch.nn.utils.clip_grad_norm_(model.trained().values(), 0.1)
    plain = {name: x.grad for name, x in model.trained().items()}
    assert relative_error(joined(shared), joined(plain)) < 1e-5


def test_coop_keeps_the_classes_apart(nano):
    before = nano.prompt(["people", "rider"]).text
    nano.bert = CoOp(nano.bert)
    one, other = (nano.prompt(["people", name]).text for name in ("rider", "motor"))
    close(one[:3], other[:3], 1e-6)  # [CLS] people .
    assert one.shape == before.shape and not torch.allclose(one[1], before[1], atol=1e-3)


@given(st.integers(1, 2), st.integers(1, 12), st.integers(1, 12), st.booleans())
def test_vpt_without_prompts_is_swin(B, h, w, odd):
    block, x = Block(8, 2, 4, odd), torch.randn(B, h, w, 8)
    torch.nn.init.normal_(block.attn.relative_position_bias_table)
    before = block(x)
    block.attn = VPT(block.attn, tokens=0)
    close(block(x), before, 1e-5)


@pytest.mark.parametrize("config", [TINY, LARGE], ids=["4 levels", "5 levels"])
def test_the_grid_code_has_no_more_parameters_at_full_size(config):
    model = adapted(outline(config), "mpi-grid")
    assert count(model) == 502_584 and model.mhp.e.shape[1] == 64


def test_the_grid_code_is_the_same_along_a_column(nano):
    e = adapted(nano, "mpi-grid").mhp.e[:256].view(16, 16, 16)  # the finest level: y, x, channel
    assert (e[..., :6] == e[:1, :, :6]).all() and (e[..., 6:12] == e[:, :1, 6:12]).all()
    assert len(e.flatten(0, 1).unique(dim=0)) == 256 and e[3, 5, 12:].tolist() == [1, 0, 0, 0]


def test_bias_is_one_vector_for_each_level(nano):
    for x in adapted(nano, "bias").mhp.parameters():
        torch.nn.init.normal_(x)
    p = nano.insertions((64, 128), nano.prompt())["enhancer.3.image"]
    assert p.unique_consecutive(dim=0, return_counts=True)[1].tolist() == [128, 32, 8, 2]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, scenes):
    """For each method: the folder of a short run, and the model that it left in memory."""
    folder, models = tmp_path_factory.mktemp("methods"), {}
    with mock.patch("train.conclude", side_effect=conclude) as saved:
        for method in TRAINS:
            flags = {"data": scenes, "weights": "nano", "max_steps": 2, "batch_size": 2}
            train_only(**flags, method=method, lr=1e-3, out=folder / method)
            models[method] = saved.call_args.args[0]
    return folder, models


@pytest.mark.parametrize("method", TRAINS)
def test_a_method_trains_only_what_it_says(runs, nano, method):
    before, after = (dict(m.named_parameters()) for m in (adapted(nano, method), runs[1][method]))
    said = {name for name in after if re.match(TRAINS[method], name)}
    assert said == runs[1][method].trained().keys()
    assert all(torch.equal(x, before[name]) for name, x in after.items() if name not in said)
    for part in TRAINS[method].replace("(enhancer|decoder)", "enhancer").split("|"):
        own = [x for name, x in runs[1][method].trained().items() if re.match(part, name)]
        assert any(x.grad.any() for x in own), part


def test_every_method_reloads_in_a_new_process(runs, scenes):
    (folder, models), image = runs, scenes / "images/val-1.png"
    program = (
        "import sys, mpi\nfor run in sys.argv[2:]:\n"
        "    print(mpi.detect(mpi.load(tuned=run), sys.argv[1]).scores.tolist())"
    )
    command = [sys.executable, "-c", program, image, *(folder / method for method in models)]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert len(set(lines)) == len(models)
    for line, model in zip(lines, models.values(), strict=True):
        close(mpi.detect(model, image).scores, json.loads(line), 1e-4)


def test_method_names(capsys):
    with pytest.raises(SystemExit):
        train_only("--help")
    said = "".join(capsys.readouterr().out.split())
    assert all(name in said for name in TRAINS)
    assert method_name("LoRA + mpi") == "mpi+lora"
    for text, why in {"mpi+full": "already", "mpi+bias": "choose one", "mpi+": "none of"}.items():
        with pytest.raises(InputError, match=why):
            method_name(text)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "mpi", "points": "swin"},
        {"method": "mpi", "heads": 1},
        *({"method": method} for method in [*TRAINS, "full"]),
    ],
    ids=str,
)
def test_no_step_has_an_outer_product_bmm(scenes, tmp_path, options):
    """On CUDA torch gives one to Triton, which needs a C compiler and Python's headers."""
    with torch.profiler.profile(record_shapes=True) as profile:
        first_step(tmp_path, data=scenes, classes="people", batch_size=1, **options)
    events = profile.profiler.kineto_results.events()
    inner = [event.shapes()[0][2] for event in events if event.name() == "aten::bmm"]
    assert min(inner) > 1


def signature(model):
    """One number that depends on each trained tensor's name, shape and place in the model."""
    for name, x in model.trained().items():
        values = np.random.RandomState(zlib.crc32(name.encode())).randn(*x.shape)
        x.data = 0.1 * torch.tensor(values).float()
    pixels = torch.tensor(np.random.RandomState(0).randn(1, 3, 32, 32)).float()
    return model(pixels, model.prompt()).logits.std().item()


@pytest.mark.parametrize(
    ("method", "then"), {"bias+coop+vpt+adapter+lora": 1.693777, "hashed-lora": 1.612048}.items()
)
def test_format_1_tensors_mean_what_they_meant(nano, method, then):
    assert signature(adapted(nano, method)) == pytest.approx(then, rel=1e-4)
