"""bf16, and the GPU."""

from unittest import mock

import pytest
import torch
from helpers import CLASSES, DEVICES, close, needs_gpu, read_json, selecting, train, wake

import mpi
from mpi import devices
from mpi.data.images import normalise, read_image
from mpi.loss.denoising import Denoising


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_places_a_6_px_box_in_the_far_corner(nano, scenes, device):
    nano.to(device)
    pixels = normalise([read_image(scenes / "images/val-1.png").resize((1200, 1200))], nano.device)
    start = torch.tensor([[[1194.0, 1194, 6, 6]]], device=device) / 1200
    query = Denoising(torch.zeros(1, 1, device=device).long(), start, 1)
    boxes, choice = [], None
    for precision in ("fp32", "bf16"):
        with devices.autocast(nano.device, precision), selecting(choice) as seen:
            out = nano(pixels, nano.prompt(CLASSES), denoising=query)
        boxes.append(1200 * out.denoised_boxes[-1, 0, 0])
        choice = seen[0][1]
    assert boxes[0][:2].min() > 1180 and not torch.equal(*boxes)
    close(*boxes, 0.25)


@needs_gpu
def test_gpu_equals_cpu(nano):
    nano.mhp = wake(mpi.MHPEncoder(width=64))
    pixels = torch.randn(2, 3, 128, 128)
    with selecting() as seen:
        on_cpu = nano(pixels, nano.prompt(CLASSES))
    nano.cuda()
    with selecting(seen[0][1].cuda()), torch.backends.cudnn.flags(allow_tf32=False):
        on_gpu = nano(pixels.cuda(), nano.prompt(CLASSES))
    close(on_gpu.logits.cpu(), on_cpu.logits, 1e-3)
    close(on_gpu.boxes.cpu(), on_cpu.boxes, 1e-4)


@needs_gpu
@pytest.mark.parametrize("method", ["mpi", "full"])
def test_a_run_on_the_gpu(scenes, run, tmp_path, method):
    with mock.patch("mpi.devices.start", return_value=torch.device("cuda", 0)):
        train(data=scenes, weights="nano", method=method, max_steps=6, batch_size=3, out=tmp_path)
    ours, on_cpu = (read_json(folder / "metrics.json") for folder in (tmp_path, run))
    assert ours["zero_shot"]["mAP"] == pytest.approx(on_cpu["zero_shot"]["mAP"], abs=3)
    assert ours["mAP"] > 10
