"""Loading weights from every source, and refusing the wrong ones."""

import functools
import os
import shutil
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from unittest import mock

import pytest
import torch
from helpers import CLASSES, ROOT, read_json, stand_in_state, train
from reference.synthetic_weights import to_hub_layout

import mpi
from mpi.errors import InputError
from mpi.files import read_tensors, write_tensors
from mpi.sources import NANO, RELEASED, read_weights
from mpi.weights import fingerprint

FORMAT_1 = ROOT / "tests/format_1"


@pytest.mark.parametrize("layout", ["mmdet", "hub"])
@pytest.mark.parametrize("fault", ["missing", "extra", "misshapen"])
def test_a_wrong_tensor_is_named(stand_in, layout, fault):
    path, state = stand_in("t", layout), dict(stand_in_state("t"))
    state = to_hub_layout(state, "t") if layout == "hub" else state
    name = next(
        name
        for name in state
        if name.endswith("3.fusion_layer.text_param" if layout == "hub" else "3.gamma_l")
    )
    if fault == "missing":
        del state[name]
    else:
        name += "_more" * (fault == "extra")
        state[name] = torch.zeros(7)
    with (
        mock.patch("mpi.weights.read_weights", return_value=(state, {})),
        pytest.raises(InputError, match=f"tensor {name} "),
    ):
        mpi.load(path)


def test_a_name_goes_to_the_hub_and_both_layouts_are_the_same_weights(stand_in):
    folder = stand_in("t", "hub")
    with mock.patch(
        "mpi.sources.hf_hub_download", return_value=folder / "model.safetensors"
    ) as hub:
        model = mpi.load("tiny")
    hub.assert_called_once_with(RELEASED["tiny"], "model.safetensors")
    assert not model.training and not any(x.requires_grad for x in model.parameters())
    assert fingerprint(model) == fingerprint(mpi.load(stand_in("t", "mmdet")))


def test_loading_draws_no_random_weights(stand_in):
    path, drawn = stand_in("t", "hub"), []

    def count(x, *args, **kwargs):
        drawn.append(x.numel())
        return x

    with mock.patch.multiple(torch.Tensor, uniform_=count, normal_=count):
        mpi.load(path)
    assert sum(drawn) < 100_000  # timm draws its small tables of position biases


def test_an_unreachable_hub_says_how_to_use_a_local_copy():
    with (
        mock.patch("mpi.sources.hf_hub_download", side_effect=OSError("no\nroute")),
        pytest.raises(InputError, match=r"^cannot get .* --weights FOLDER$"),
    ):
        mpi.load("tiny")


def test_a_url_is_downloaded_once(stand_in, tmp_path, monkeypatch):
    path = stand_in("t", "mmdet")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("mpi.sources.hf_hub_download", lambda _, file: path.with_name(file))
    handler = functools.partial(SimpleHTTPRequestHandler, directory=path.parent)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        mpi.load(url + path.name)
        with pytest.raises(InputError, match="absent.pth.*404"):
            mpi.load(url + "absent.pth")
        server.shutdown()
    assert fingerprint(mpi.load(url + path.name)) == fingerprint(mpi.load(path))
    shutil.rmtree(tmp_path)


def test_a_training_checkpoint_opens_without_mmengine():
    state, _ = read_weights(ROOT / "tests/reference/keys/tiny_mmengine_checkpoint.pth")
    assert len(state) == 3 and all(isinstance(x, torch.Tensor) for x in state.values())


@pytest.mark.parametrize("flag", ["weights", "tuned"])
def test_pickled_code_is_not_run(tmp_path, flag):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": {}, "meta": Payload()}, tmp_path / "weights.pth")
    with pytest.raises(InputError, match="weights.pth"):
        mpi.load(**{flag: tmp_path / "weights.pth"})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["cut.safetensors", "cut.pth"])
def test_a_truncated_file_is_named(tmp_path, name):
    torch.save(read_tensors(NANO)[0], tmp_path / "whole.pth")
    whole = tmp_path / "whole.pth" if name.endswith(".pth") else NANO
    (tmp_path / name).write_bytes(whole.read_bytes()[:1_000_000])
    with pytest.raises(InputError, match=f"^cannot read .*{name}[^\n]*$"):
        mpi.load(tmp_path / name)


def test_a_tuned_file_restores_its_setting(run):
    model = mpi.load(tuned=run)
    assert model.tuning.classes == CLASSES
    assert (model.tuning.base, model.tuning.tiling.tile) == ("nano", 128)
    tensors, about = read_tensors(run / "tuned.safetensors")
    assert about["format"] == 1
    assert sum(x.numel() for x in tensors.values()) == 33_720
    with pytest.raises(InputError, match="pass a tuned file as --tuned"):
        mpi.load(run)


def test_other_base_weights_are_refused(run, tmp_path):
    tensors, about = read_tensors(NANO)
    tensors["decoder.norm.bias"] = tensors["decoder.norm.bias"] + 0.01
    write_tensors(tmp_path / "other.safetensors", tensors, about)
    with pytest.raises(InputError, match="tuned on nano, and .*other.safetensors holds other"):
        mpi.load(tmp_path / "other.safetensors", run)


def test_a_run_can_move_with_its_base(scenes, tmp_path, no_pictures):
    (tmp_path / "here").mkdir()
    base = shutil.copy(NANO, tmp_path / "here")
    train(data=scenes, weights=base, max_steps=1, batch_size=1, out=tmp_path / "here/run")
    (tmp_path / "here").rename(tmp_path / "there")
    assert mpi.load(tuned=tmp_path / "there/run").mhp


def test_a_newer_format_is_refused(run, tmp_path):
    tensors, about = read_tensors(run / "tuned.safetensors")
    write_tensors(tmp_path / "tuned.safetensors", tensors, about | {"format": 99})
    with pytest.raises(InputError, match="format 99: upgrade"):
        mpi.load(tuned=tmp_path)


def test_format_1_tuned_files_give_the_detections_they_gave():
    found = mpi.detect(
        mpi.load(tuned=FORMAT_1), FORMAT_1 / "scenes/images/val-1.png", threshold=0.4
    )
    then = [row for row in read_json(FORMAT_1 / "detections.json") if row["score"] >= 0.4]
    assert then and found.labels.tolist() == [row["category_id"] - 1 for row in then]
    assert found.scores.tolist() == pytest.approx([row["score"] for row in then], abs=1e-3)


def test_format_1_training_state_resumes(tmp_path, no_pictures):
    """The state is that of step 2 of 4, and the tuned file that of the same run's end."""
    shutil.copy(FORMAT_1 / "state.safetensors", tmp_path)
    flags = {"weights": "nano", "heads": 2, "max_steps": 4, "batch_size": 2, "lr": 0.01}
    train("--resume", data=FORMAT_1 / "scenes", out=tmp_path, **flags)
    now, then = (read_tensors(folder / "tuned.safetensors")[0] for folder in (tmp_path, FORMAT_1))
    torch.testing.assert_close(now, then, atol=1e-3, rtol=0)
