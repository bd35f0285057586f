"""One step's gradients, and what a run trains."""

from unittest import mock

import numpy as np
import pytest
import torch
from helpers import CLASSES, as_batch, backward, relative_error, train, train_only, wake
from hypothesis import given, settings
from hypothesis import strategies as st

import mpi
from mpi.loss import Target
from mpi.loss.matching import match
from mpi.methods.table import METHODS, default_rate
from mpi.mhp import MHPEncoder
from mpi.system.files import read_tensors
from mpi.weights.base import fingerprint


def batch_of(counts):
    boxes = [0.05 + torch.rand(n, 4) * torch.tensor([0.9, 0.9, 0.1, 0.1]) for n in counts]
    targets = [Target(torch.randint(9, [len(own)]), own) for own in boxes]
    pixels = np.random.default_rng(0).integers(256, size=(len(counts), 96, 96, 3), dtype=np.uint8)
    return as_batch(targets, pixels)


def gradients(model, batch, micro_batch, precision="fp32"):
    model.zero_grad()
    loss = backward(model, batch, micro_batch, precision)
    return loss, torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])


@pytest.mark.parametrize("full", [False, True])
@settings(max_examples=5)
@given(st.lists(st.integers(0, 12), min_size=3, max_size=4), st.integers(1, 2))
def test_accumulation_equals_the_whole_batch(full, counts, micro_batch):
    torch.manual_seed(0)
    model, batch = mpi.load("nano"), batch_of(counts)
    mpi.adapt(model, CLASSES, "full" if full else "mpi", heads=3)
    if not full:
        wake(model.mhp)
    whole, split = gradients(model, batch, 4), gradients(model, batch, micro_batch)
    assert relative_error(split[0], whole[0]) < 1e-4 and relative_error(split[1], whole[1]) < 2e-3


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("counts", [[0, 0], [0, 3], [120]], ids=["empty", "one empty", "crowded"])
def test_any_batch_has_a_finite_loss_and_gradient(nano, counts, precision):
    mpi.adapt(nano, CLASSES, heads=3)
    wake(nano.mhp)
    loss, gradient = gradients(nano, batch_of(counts), 2, precision)
    assert loss.dtype == torch.float32 and 0 < loss < 1e4 and 0 < gradient.norm() < torch.inf


def test_matching_survives_saturated_logits_and_copies_once():
    logits = torch.tensor([[-100.0], [100.0]]).expand(7, 3, 2, 1)
    box = torch.tensor([[0.5, 0.5, 0.1, 0.1]])
    targets = [Target(torch.tensor([0]), box)] * 3
    copies = []
    with mock.patch.object(torch.Tensor, "cpu", lambda x: copies.append(x) or x):
        answers = match(logits, box.expand(7, 3, 2, 4), targets, torch.ones(1, 1))
    assert answers.tolist() == [[[-1, 0]] * 3] * 7 and len(copies) == 1


def test_frozen_weights_stay_and_shared_work_is_not_done_per_tile(
    scenes, tmp_path, nano, no_pictures
):
    def spy(owner):
        return mock.patch.object(owner, "forward", autospec=True, side_effect=owner.forward)

    with (
        mock.patch("mpi.run.validation.save", side_effect=mpi.save) as saved,
        spy(MHPEncoder) as mhp,
        spy(type(nano.bert)) as bert,
    ):
        train_only(
            data=scenes, weights="nano", max_steps=4, batch_size=4, micro_batch=1, out=tmp_path
        )
    after = saved.call_args.args[0].state_dict()
    assert all(torch.equal(x, after[name]) for name, x in nano.state_dict().items())
    assert mhp.call_count == 4 * 2  # before and after a step's tiles
    assert bert.call_count == 4


def test_heads_and_points_set_what_is_trained(scenes, tmp_path, no_pictures):
    train(
        data=scenes,
        weights="nano",
        max_steps=1,
        batch_size=1,
        heads=3,
        points="input,decoder.0.text",
        out=tmp_path,
    )
    mhp = mpi.load(tuned=tmp_path).mhp
    assert mhp.points == ["bert", "swin", "decoder.0.text"] and mhp.mixer.shape == (3, 3)


def test_full_tuning_trains_every_part_and_serves_as_a_base(scenes, tmp_path, nano, no_pictures):
    train_only(data=scenes, weights="nano", method="full", max_steps=2, batch_size=2, out=tmp_path)
    tensors, _ = read_tensors(tmp_path / "tuned.safetensors")
    moved = {
        name.split(".")[0]
        for name, x in nano.state_dict().items()
        if (x - tensors[name]).abs().max() > 1e-5
    }
    assert moved == {name for name, _ in nano.named_children()}
    assert (
        fingerprint(mpi.load(tmp_path))
        == fingerprint(mpi.load("nano", tmp_path))
        != fingerprint(nano)
    )


@pytest.mark.parametrize("method", METHODS)
def test_the_default_rate_falls_with_the_length_to_the_papers(method):
    rates = [default_rate(method, 256, steps) for steps in (1, 150, 600, 2400, 43_000, 10**6)]
    assert all(later <= rate * (1 + 1e-9) for rate, later in zip(rates, rates[1:], strict=False))
    assert rates[-2:] == pytest.approx([1e-4, 1e-4])
    assert default_rate(method, 64, 150) == METHODS[method].rate
