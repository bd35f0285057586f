"""One step's gradients, and what a run trains."""

from unittest import mock

import numpy as np
import pytest
import torch
from helpers import (
    CLASSES,
    first_step,
    joined,
    losses,
    relative_error,
    train,
    train_only,
    woken,
    write_coco,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import mpi
from mpi.files import read_tensors
from mpi.loss.matching import Target, match
from mpi.methods.table import METHODS, default_rate
from mpi.mhp import MHPEncoder
from mpi.run.scoring import conclude
from mpi.tuning import fingerprint


def data_of(folder, counts):
    """Flags for images of noise that are one tile each, with this many boxes."""
    rng = np.random.default_rng(0)
    boxes = [
        rng.uniform([0, 5, 5, 5, 5], [9, 100, 100, 15, 15], (n, 5)).astype(int) for n in counts
    ]
    file = write_coco(folder / "a.json", [own.tolist() for own in boxes], classes=CLASSES)
    for path in folder.glob("*.png"):
        Image.fromarray(rng.integers(256, size=(128, 128, 3), dtype=np.uint8)).save(path)
    return {"annotations": file, "val_annotations": file, "images": folder, "tile": 128}


@pytest.mark.parametrize("method", ["mpi", "full"])
@settings(max_examples=5)
@given(st.lists(st.integers(0, 12), min_size=2, max_size=3), st.integers(1, 2))
def test_accumulation_equals_the_whole_batch(tmp_path_factory, method, counts, micro_batch):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("parts")
    flags = data_of(folder / "data", [3, *counts]) | {"tuned": woken(folder / "a", method=method)}
    whole, split = (first_step(folder / str(n), micro_batch=n, **flags) for n in (4, micro_batch))
    assert split[0] == pytest.approx(whole[0], rel=1e-4)
    assert relative_error(joined(split[1]), joined(whole[1])) < 2e-3


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("counts", [[0, 3], [120]], ids=["empty", "crowded"])
@pytest.mark.parametrize("batch_size", [1, 2])
def test_any_batch_has_a_finite_loss_and_gradient(tmp_path, counts, precision, batch_size):
    flags = data_of(tmp_path / "data", counts) | {"tuned": woken(tmp_path / "a", heads=3)}
    flags |= {"precision": precision, "batch_size": batch_size, "max_steps": 2}
    _, gradient = first_step(tmp_path / "run", **flags)  # a skipped step's loss would be None
    assert all(0 < x < 1e4 for x in losses(tmp_path / "run")) and joined(gradient).norm() > 0


def test_matching_survives_saturated_logits_and_copies_once():
    logits = torch.tensor([[-100.0], [100.0]]).expand(7, 3, 2, 1)
    box = torch.tensor([[0.5, 0.5, 0.1, 0.1]])
    targets = [Target(torch.tensor([0]), box)] * 3
    copies = []
    with mock.patch.object(torch.Tensor, "cpu", lambda x: copies.append(x) or x):
        answers = match(logits, box.expand(7, 3, 2, 4), targets, torch.ones(1, 1))
    assert answers.tolist() == [[[-1, 0]] * 3] * 7 and len(copies) == 1


def test_frozen_weights_stay_and_shared_work_is_not_done_per_tile(scenes, tmp_path, nano):
    def spy(owner):
        return mock.patch.object(owner, "forward", autospec=True, side_effect=owner.forward)

    with (
        mock.patch("train.conclude", side_effect=conclude) as saved,
        spy(MHPEncoder) as mhp,
        spy(type(nano.bert)) as bert,
    ):
        train_only(
            data=scenes, weights="nano", max_steps=4, batch_size=4, micro_batch=1, out=tmp_path
        )
    after = saved.call_args.args[0].state_dict()
    assert all(torch.equal(x, after[name]) for name, x in nano.state_dict().items())
    assert mhp.call_count == 4 * 2  # before and after a step's tiles
    assert bert.call_count == 4 + 2  # and twice before step 1, for the plan and the introduction


def test_heads_and_points_set_what_is_trained(scenes, tmp_path):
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


def test_full_tuning_trains_every_part_and_serves_as_a_base(scenes, tmp_path, nano):
    train_only(data=scenes, weights="nano", method="full", max_steps=2, batch_size=2, out=tmp_path)
    tensors = read_tensors(tmp_path / "tuned.safetensors")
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
