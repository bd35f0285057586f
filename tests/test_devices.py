"""bf16, and the GPU."""

from unittest import mock

import pytest
import torch
from helpers import CLASSES, DEVICES, close, needs_gpu, read_json, selecting, train, wake

import mpi
from mpi import devices
from mpi.data.images import normalise, read_image
from mpi.devices import start  # the real one: conftest replaces devices.start
from mpi.gdino.decoder import Denoising


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_places_a_6_px_box_in_the_far_corner(nano, scenes, device):
    nano.to(device)
    pixels = normalise([read_image(scenes / "images/val-1.png").resize((1200, 1200))], nano.device)
    start = torch.tensor([[[1194.0, 1194, 6, 6]]], device=device) / 1200
    query = Denoising(torch.zeros(1, 1, device=device).long(), start, None, 1)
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


@pytest.mark.parametrize(
    ("built", "available", "capability", "why"),
    [
        (False, False, None, "built without CUDA"),
        (True, False, None, "no GPU with a driver"),
        (True, True, (6, 1), "the GTX 1080 is too old"),
        (True, True, (8, 9), None),
    ],
)
def test_a_run_on_the_cpu_says_why(capsys, built, available, capability, why):
    cuda = {"is_available": available, "get_device_capability": capability, "set_device": None}
    cuda |= {"get_device_name": "GTX 1080", "get_arch_list": ["sm_75", "sm_120", "compute_120"]}
    with (
        mock.patch("torch.backends.cuda.is_built", return_value=built),
        mock.patch.multiple(
            "torch.cuda", **{k: mock.Mock(return_value=v) for k, v in cuda.items()}
        ),
    ):
        device = start()
    said = capsys.readouterr().out
    assert (device.type == "cpu" and why in said) if why else (device.type, said) == ("cuda", "")


def test_the_process_group_is_closed_at_exit(monkeypatch):
    monkeypatch.setattr(devices, "WORLD", 1)  # so that it is put back
    monkeypatch.setenv("WORLD_SIZE", "2")
    with mock.patch("torch.distributed.init_process_group"), mock.patch("atexit.register") as later:
        start()
    later.assert_called_once_with(torch.distributed.destroy_process_group)


def test_no_attention_may_use_cudnn(nano):
    attention, allowed = torch.nn.functional.scaled_dot_product_attention, []

    def spy(*args, **kwargs):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attention(*args, **kwargs)

    with mock.patch("torch.nn.functional.scaled_dot_product_attention", spy):
        nano.requires_grad_()(torch.randn(1, 3, 96, 96), nano.prompt(CLASSES))
    assert allowed == [False] * (2 + 6 + 6 + 12)  # BERT, Swin, the enhancer and the decoder
    assert torch.backends.cuda.cudnn_sdp_enabled()  # the user's other models are left alone
