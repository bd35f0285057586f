"""The assignment's checks. Each returns True, or raises an error that says what is wrong."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from course import CLASSES, SIZE, labelled, mean_ap, streets
from torch import Tensor, nn

import mpi
from mpi.data.batches import Batch, Batches
from mpi.data.tiles import Tiling
from mpi.detector import Detector
from mpi.gdino.layers import sinusoid
from mpi.loss.terms import loss_terms
from mpi.mhp import GROUPS
from mpi.run.step import parts

POINTS = mpi.POINTS[:26]
TEXT, IMAGE = sinusoid(torch.arange(28), 16), sinusoid(torch.arange(340), 16)


def batches(region: str, steps: int) -> Iterator[Batch]:
    data = labelled(streets(256, split="train"), region)
    return Batches(data, Tiling((SIZE, SIZE), (SIZE, SIZE), 32), 4).load(range(steps))


def shaken(encoder: nn.Module) -> nn.Module:
    """As if it had been trained, so that its output is not zero."""
    for x in encoder.parameters():
        nn.init.normal_(x, std=0.3)
    return encoder


def encoder_is_right(make: Callable[[], nn.Module]) -> bool:
    encoder = make()
    count = sum(x.numel() for x in encoder.parameters())
    assert count == 33_720, f"it has {count:,} parameters, and should have 33,720"
    p = encoder(TEXT, IMAGE)
    shapes = {point: (28 if point in GROUPS["text"] else 340, 64) for point in POINTS}
    assert {point: x.shape for point, x in p.items()} == shapes, "a p is missing or misshapen"
    assert not any(x.any() for x in p.values()), "p does not start at zero"
    sum(x.sum() for x in p.values()).backward()
    gradients = [x.grad for x in encoder.parameters() if x.grad is not None]
    assert any(x.any() for x in gradients), "every gradient is zero, so nothing can learn"

    p = shaken(encoder)(TEXT, IMAGE)
    sum(x.square().sum() for x in p.values()).backward()
    assert all(x.grad is not None for x in encoder.parameters()), "a layer is never used"
    blends = torch.stack([p[point][:28].flatten() for point in POINTS])
    assert torch.linalg.matrix_rank(blends, rtol=1e-4) == 12, "p should be blends of 12 heads"
    return True


def insertion_is_right(make: Callable[[], nn.Module], loss_of: Any, model: Detector) -> bool:
    [(pixels, targets, denoising)] = parts(next(batches("anywhere", 1)), model)
    encoder, prompt = shaken(make()), model.prompt(CLASSES)
    for code in (None, IMAGE.flip(0)):
        out = model(pixels, prompt, encoder(TEXT, IMAGE if code is None else code), denoising)
        wanted = loss_terms(out, targets, prompt.class_tokens, denoising, targets).sum()
        loss = loss_of(encoder, pixels, targets, denoising, code)
        assert loss.requires_grad, "the loss has no gradient for the encoder"
        assert torch.isclose(loss, wanted), "this is not the loss with all 26 p of the given code"
    assert not any(x.requires_grad for x in model.parameters()), "the detector must stay frozen"
    return True


def gains(
    wanted: float, tune: Any, model: Detector, region: str, code: Tensor | None = None
) -> bool:
    assert code is None or (code.shape == (340, 16) and code.std(0).any()), "give a (340, 16) code"
    torch.manual_seed(0)
    with torch.enable_grad():
        encoder = tune(batches(region, 64), code)
    test, p = labelled(streets(48), region), encoder(TEXT, IMAGE if code is None else code)
    gain = mean_ap(model, test, p) - mean_ap(mpi.load("nano"), test)
    assert gain >= wanted, f"it gains {gain:.1f} mAP, and needs {wanted}"
    return True
