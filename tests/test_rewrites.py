"""Each fast form against its plain form, in value and in gradient."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICES
from hypothesis import given
from hypothesis import strategies as st

from mpi.devices import autocast
from mpi.gdino.config import LARGE, Config
from mpi.gdino.deformable import sample
from mpi.gdino.enhancer import Fusion
from mpi.gdino.fast import sampling
from mpi.gdino.fast.fusion import fast_attend
from mpi.gdino.fast.kernels import AsConvolutions
from mpi.gdino.grid import Grid
from mpi.gdino.layers import FeedForward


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
    weights = [x for name, x in fusion.named_parameters() if "norm" not in name]
    assert_same(fast_attend(fusion, *inputs), fusion.attend(*inputs), [*inputs, *weights])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("most", [100, 2**18], ids=["in runs", "at once"])
@given(st.integers(1, 3), st.integers(1, 90), st.integers(1, 90), st.sampled_from([1, 6, 1000]))
def test_bag(device, most, B, height, width, spread):
    """This also fails if the one private operator that we call changes."""
    grid = Grid((height, width), [8, 16, 32], device)
    value = torch.randn(B, sum(grid.counts), 8, device=device, requires_grad=True)
    weights = torch.rand(B, 7, 2, 3, 4, device=device, requires_grad=True)
    reference = torch.rand(B, 7, 2, device=device)
    cells = (spread * torch.randn(B, 7, 2, 3, 4, 2, device=device)).floor()
    xy = cells + 0.51 + 0.98 * torch.rand_like(cells)  # the slope jumps at cells' centres
    offsets = (xy - reference[:, :, None, None, None] * grid.sizes[:, None]).requires_grad_()
    with mock.patch.multiple(sampling, CPU_SAMPLES=most, GPU_SAMPLES=most):
        ours = sampling.fast_sample(value, grid, reference, offsets, weights)
    theirs = sample(value, grid, reference, offsets, weights)
    assert_same([ours], [theirs], [value, offsets, weights])


@given(st.integers(1, 3), st.integers(1, 1500))
def test_ffn(B, S):
    ffn, x = FeedForward(8, 16).double(), torch.randn(B, S, 8).double().requires_grad_()
    theirs = ffn.norm(x + ffn.down(F.relu(ffn.up(x))))
    assert_same([ffn(x)], [theirs], [x, *ffn.parameters()])


def test_no_bag_is_too_large_for_cudas_index():
    """Swin-L at 800 px, 16 tiles at once: shapes without values."""
    grid = Grid((800, 800), LARGE.strides, torch.device("cpu"))
    weights = torch.empty(16, sum(grid.counts), 8, 5, 4, device="meta")
    sizes = [run[-1].numel() for run in sampling.runs(grid.centres, weights, weights)]
    assert 32 * max(sizes) < 2**31 < 32 * sum(sizes) == 32 * weights.numel()


@given(st.integers(1, 3), st.integers(1, 700), st.sampled_from([8, 96, 130]), st.booleans())
def test_a_linear_layer_as_a_convolution(B, S, width, transposed):
    layer, x = torch.nn.Linear(width, 100), torch.randn(S, B, width, requires_grad=True)
    tokens = x.transpose(0, 1) if transposed else x
    with AsConvolutions():
        ours = layer(tokens)
    mix = torch.randn_like(ours) / S  # so that the weights' gradients are of the tolerance's scale
    assert_same([ours * mix], [layer(tokens) * mix], [x, *layer.parameters()])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_only_our_own_large_products_become_convolutions(nano, precision):
    """Not those of another thread meanwhile, of the caller afterwards, or in bf16."""
    other, x = torch.nn.Linear(96, 96), torch.randn(1024, 96)

    def route():
        return "convolution" if "Addmm" not in other(x).grad_fn.name() else "product"

    def within(*ignored):
        with ThreadPoolExecutor(1) as pool:
            seen.extend([route(), pool.submit(route).result()])

    seen = []
    nano.neck.register_forward_hook(within)
    with mock.patch("mpi.gdino.fast.kernels.AMD", True), autocast(nano.device, precision):
        nano(torch.randn(1, 3, 128, 128), nano.prompt(["car"]))
    assert seen == ["convolution" if precision == "fp32" else "product", "product"]
    assert route() == "product"
