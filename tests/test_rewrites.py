"""Each fast form against its textbook form, in value and in gradient."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICES
from hypothesis import given
from hypothesis import strategies as st
from textbook import textbook_fusion, textbook_sample
from torch.autograd.graph import saved_tensors_hooks

from mpi.gdino.config import Config
from mpi.gdino.enhancer import Fusion
from mpi.gdino.grid import Grid
from mpi.gdino.layers import FeedForward
from mpi.gdino.sampling import CACHED, sample


def assert_same(ours, theirs, inputs):
    mix = [torch.randn_like(x) for x in ours]
    gradients = [torch.autograd.grad(out, inputs, mix) for out in (ours, theirs)]
    torch.testing.assert_close(
        [*ours, *gradients[0]], [*theirs, *gradients[1]], atol=1e-4, rtol=1e-4
    )


@given(st.integers(1, 3), st.integers(1, 200), st.integers(1, 30))
def test_fusion(B, S, T):
    fusion = Fusion(Config(width=16, heads=4, hidden=48))
    torch.nn.init.normal_(fusion.image_gamma)
    torch.nn.init.normal_(fusion.text_gamma)
    inputs = torch.randn(B, S, 16, requires_grad=True), torch.randn(B, T, 16, requires_grad=True)
    assert_same(fusion(*inputs), textbook_fusion(fusion, *inputs), [*inputs, *fusion.parameters()])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cached", [0, CACHED], ids=["head by head", "all heads"])
@given(st.integers(1, 3), st.integers(1, 90), st.integers(1, 90), st.sampled_from([1, 6, 1000]))
def test_bag(device, cached, B, height, width, spread):
    grid = Grid((height, width), [8, 16, 32], device)
    value = torch.randn(B, sum(grid.counts), 8, device=device, requires_grad=True)
    weights = torch.rand(B, 7, 2, 3, 4, device=device, requires_grad=True)
    reference = torch.rand(B, 7, 2, device=device)
    cells = (spread * torch.randn(B, 7, 2, 3, 4, 2, device=device)).floor()
    xy = cells + 0.51 + 0.98 * torch.rand_like(cells)  # the slope jumps at cells' centres
    offsets = (xy - reference[:, :, None, None, None] * grid.sizes[:, None]).requires_grad_()
    with mock.patch("mpi.gdino.sampling.CACHED", cached):
        ours = sample(value, grid, reference, offsets, weights)
    theirs = textbook_sample(value, grid, reference, offsets, weights)
    assert_same([ours], [theirs], [value, offsets, weights])


@given(st.integers(1, 3), st.integers(1, 1500))
def test_ffn(B, S):
    ffn, x = FeedForward(8, 16).double(), torch.randn(B, S, 8).double().requires_grad_()
    theirs = ffn.norm(x + ffn.down(F.relu(ffn.up(x))))
    assert_same([ffn(x)], [theirs], [x, *ffn.parameters()])


def test_a_frozen_ffn_keeps_one_bit_of_each_hidden_value():
    def kept(hidden):
        ffn, sizes = FeedForward(8, hidden).requires_grad_(False), []
        with saved_tensors_hooks(lambda x: sizes.append(x.nbytes), lambda _: None):
            ffn(torch.randn(1, 1000, 8, requires_grad=True))
        return sum(sizes) - ffn.up.weight.nbytes - ffn.down.weight.nbytes

    assert kept(256) - kept(128) == 1000 * 128 // 8
