"""The MHP encoder and its 26 points."""

import math

import pytest
import torch
from helpers import CLASSES, ROOT, close, relative_error, selecting, wake
from peer import Peer
from reference.synthetic_weights import make_batch

import mpi
from mpi.errors import InputError
from mpi.gdino.layers import sinusoid
from mpi.mhp import select_points
from mpi.weights.sources import find


@pytest.mark.parametrize(
    ("heads", "count"), [(3, 125_646), (6, 251_292), (12, 502_584), (24, 1_005_168)]
)
def test_parameter_counts_match_table_iii(heads, count):
    assert sum(x.numel() for x in mpi.MHPEncoder(heads=heads).parameters()) == count


def test_points_and_groups():
    assert len(set(mpi.POINTS)) == 26
    assert [len(select_points([g])) for g in ("input", "enhancer", "decoder")] == [2, 12, 12]
    assert select_points(["decoder.5.image", "input", "bert"]) == [
        "bert",
        "swin",
        "decoder.5.image",
    ]
    with pytest.raises(InputError, match="unknown point 'enhancer.6.text'"):
        select_points(["enhancer.6.text"])


def test_six_marked_lines_make_the_points():
    source = "".join(path.read_text() for path in (ROOT / "mpi/gdino").glob("*.py"))
    assert source.count("  # MPI\n") == 6


def test_encoder_follows_the_equations():
    mhp = wake(mpi.MHPEncoder(heads=3, width=32))
    p = mhp(5, 2100)
    for name, position in [("bert", 4), ("enhancer.2.image", 0), ("decoder.5.image", 2099)]:
        angles = [position / 10_000 ** (2 * k / 8) for k in range(4)]
        e = torch.tensor([f(angle) for angle in angles for f in (math.sin, math.cos)])
        row = mhp.mixer[mpi.POINTS.index(name)]
        close(
            p[name][position], sum(a * mlp(e) for a, mlp in zip(row, mhp.heads, strict=True)), 1e-4
        )
    assert {len(x) for x in p.values()} == {5, 2100}


def test_far_positions_differ_under_bf16():
    with torch.autocast("cpu", torch.bfloat16):
        a, b = sinusoid(torch.tensor([79_998, 79_999]), 64)
    assert (a - b).abs().max() > 0.5


def test_step_0_is_zero_shot(nano):
    pixels, prompt = torch.randn(2, 3, 96, 128), nano.prompt(CLASSES)
    before = nano(pixels, prompt)
    nano.mhp = mpi.MHPEncoder(width=64)
    assert all(map(torch.equal, before, nano(pixels, prompt), strict=True))


@pytest.mark.parametrize("point", mpi.POINTS)
def test_each_point_changes_the_output_and_gets_gradient(nano, point):
    pixels, prompt = torch.randn(1, 3, 96, 96), nano.prompt(CLASSES)
    before = nano(pixels, prompt)
    nano.mhp = wake(mpi.MHPEncoder(3, [point], width=64), 0.5)
    after = nano(pixels, prompt)
    assert (after.logits[-1] - before.logits[-1]).abs().max() > 1e-3
    after.logits[-1].sum().backward()
    assert all(x.grad.abs().max() > 0 for x in nano.mhp.parameters())


def test_no_result_depends_on_batch_mates(nano):
    nano.mhp = wake(mpi.MHPEncoder(width=64))
    pixels, prompt = torch.randn(3, 3, 100, 150), nano.prompt(CLASSES)
    with selecting() as seen:
        together = nano(pixels, prompt)
    with selecting(seen[0][1][1:2]):
        alone = nano(pixels[1:2], prompt)
    close(alone.logits, together.logits[:, 1:2], 1e-4)
    close(alone.boxes, together.boxes[:, 1:2], 2e-5)


def released_tiny():
    try:
        return find("tiny").parent
    except InputError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("weights", ["stand-in", "released"])
def test_outputs_and_gradients_equal_transformers_with_hooks(stand_in, weights):
    folder = stand_in("t", "hub") if weights == "stand-in" else released_tiny()
    model, peer = mpi.load(folder), Peer(folder, "t")
    model.mhp = wake(mpi.MHPEncoder())
    pixels, prompt = make_batch([(224, 256)], [3])[0], model.prompt(CLASSES)
    p = model.insertions((224, 256), prompt)
    with selecting() as seen:
        ours = model(pixels, prompt, p)
    with selecting(seen[0][1]):
        theirs = peer(pixels, prompt, p)
    close(ours.logits, theirs.logits, 1e-4)
    close(ours.boxes, theirs.boxes, 2e-5)
    close(ours.proposal_boxes, theirs.proposal_boxes, 2e-5)

    # transformers detaches the boxes between layers, so only the first layer's have our gradient.
    mix = torch.randn_like(ours.logits)
    wanted = [*p.values(), *model.mhp.parameters()]
    gradients = [
        torch.autograd.grad(
            (mix * out.logits).sum() + out.boxes[0].sum(), wanted, retain_graph=True
        )
        for out in (ours, theirs)
    ]
    assert max(map(relative_error, *gradients, strict=True)) < 2e-3
