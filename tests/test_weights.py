"""Loading weights from every source, and refusing the wrong ones."""

import functools
import ntpath
import os
import shutil
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import CLASSES, ROOT, stand_in_state, train, wake
from reference.synthetic_weights import to_hub_layout

import mpi
from mpi.errors import InputError
from mpi.files import read_tensors, write_tensors
from mpi.tuning import fingerprint
from mpi.weights.sources import NANO, RELEASED, read_weights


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
        mock.patch("mpi.weights.base.read_weights", return_value=(state, {})),
        pytest.raises(InputError, match=f"tensor {name} "),
    ):
        mpi.load(path)


def test_a_name_goes_to_the_hub_and_both_layouts_are_the_same_weights(stand_in):
    folder = stand_in("t", "hub")
    with mock.patch(
        "mpi.weights.sources.hf_hub_download", return_value=folder / "model.safetensors"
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


def test_an_unreachable_hub_says_why_and_how_to_use_a_local_copy():
    error = OSError("not in the local cache")
    error.__cause__ = OSError("403 Forbidden\nand more")
    with (
        mock.patch("mpi.weights.sources.hf_hub_download", side_effect=error),
        pytest.raises(InputError, match=r"^cannot get .*\(403 Forbidden\).* --weights FOLDER$"),
    ):
        mpi.load("tiny")


def test_a_url_is_downloaded_once(stand_in, tmp_path, monkeypatch):
    path = stand_in("t", "mmdet")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("mpi.weights.sources.hf_hub_download", lambda _, file: path.with_name(file))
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


@pytest.mark.parametrize("zipped", [True, False])
def test_both_of_torchs_formats_are_read_whole_or_not_at_all(tmp_path, zipped):
    shared, path = torch.randn(6, 4), tmp_path / "a.pth"
    state = {"all": shared, "part": shared[2:].T, "half": shared.bfloat16(), "n": torch.tensor(7)}
    state |= {str(kind): shared.to(kind) for kind in (torch.double, torch.int32, torch.bool)}
    state["parameter"] = torch.nn.Parameter(shared + 1)
    meta = {"best": np.float64(0.5), "log": np.arange(3)}
    torch.save({"meta": meta, "state_dict": state}, path, _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(read_weights(path)[0], state, rtol=0, atol=0)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="a.pth"):
        read_weights(path)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("flag", ["weights", "tuned"])
def test_pickled_code_is_not_run(tmp_path, flag, zipped):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    checkpoint = {"state_dict": {}, "meta": Payload()}
    torch.save(checkpoint, tmp_path / "weights.pth", _use_new_zipfile_serialization=zipped)
    (tmp_path / "vocab.txt").write_text("[UNK]")
    with pytest.raises(InputError, match="weights.pth"):
        mpi.load(**{flag: tmp_path / "weights.pth"})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["cut.safetensors", "cut.pth"])
def test_a_truncated_file_is_named(tmp_path, name):
    torch.save(read_tensors(NANO), tmp_path / "whole.pth")
    whole = tmp_path / "whole.pth" if name.endswith(".pth") else NANO
    (tmp_path / name).write_bytes(whole.read_bytes()[:1_000_000])
    with pytest.raises(InputError, match=f"^cannot read .*{name}[^\n]*$"):
        mpi.load(tmp_path / name)


def test_a_tuned_file_restores_its_setting(run):
    model = mpi.load(tuned=run)
    assert model.tuning.classes == CLASSES
    assert (model.tuning.base, model.tuning.tiling.tile) == ("nano", (64, 64))
    tensors, about = read_weights(run / "tuned.safetensors")
    assert about["format"] == 4
    assert sum(x.numel() for x in tensors.values()) == 33_720
    with pytest.raises(InputError, match="pass a tuned file as --tuned"):
        mpi.load(run)


def test_other_base_weights_are_refused(run, tmp_path):
    tensors, about = read_weights(NANO)
    tensors["decoder.norm.bias"] = tensors["decoder.norm.bias"] + 0.01
    write_tensors(tmp_path / "other.safetensors", tensors, about)
    with pytest.raises(InputError, match="tuned on nano, and .*other.safetensors holds other"):
        mpi.load(tmp_path / "other.safetensors", run)


def test_a_run_can_move_with_its_base(scenes, tmp_path):
    (tmp_path / "here").mkdir()
    base = shutil.copy(NANO, tmp_path / "here")
    train(data=scenes, weights=base, max_steps=1, batch_size=1, out=tmp_path / "here/run")
    (tmp_path / "here").rename(tmp_path / "there")
    assert mpi.load(tuned=tmp_path / "there/run").mhp


def test_a_newer_format_is_refused(run, tmp_path):
    tensors, about = read_weights(run / "tuned.safetensors")
    write_tensors(tmp_path / "tuned.safetensors", tensors, about | {"format": 99})
    with pytest.raises(InputError, match="format 99: upgrade"):
        mpi.load(tuned=tmp_path)


@pytest.mark.parametrize("rows", [3, 300])
def test_a_checkpoint_tuned_in_mmdetection_has_a_label_for_each_class(stand_in, rows):
    table = torch.randn(rows, 256)
    state = stand_in_state("t") | {"dn_query_generator.label_embedding.weight": table}
    with mock.patch("mpi.weights.base.read_weights", return_value=(state, {})):
        ours = mpi.load(stand_in("t", "mmdet")).label_embed.weight
    assert ours.shape == (256, 256) and torch.equal(ours[:rows], table[:256])


def test_saving_to_another_drive_on_windows(tmp_path):
    model = mpi.load(shutil.copy(NANO, tmp_path))
    mpi.adapt(model, CLASSES)
    with mock.patch("os.path.relpath", lambda *_: ntpath.relpath("C:/weights", "D:/runs")):
        mpi.save(model, tmp_path / "run")
    assert mpi.load(tuned=tmp_path / "run").tuning == model.tuning


def test_saving_loses_nothing_that_a_users_loop_trained(nano, tmp_path):
    with pytest.raises(InputError, match="call mpi.adapt"):
        mpi.save(nano, tmp_path)
    mpi.adapt(nano, CLASSES)
    wake(nano.mhp).requires_grad_(False)
    nano.decoder.norm.bias.requires_grad_().data += 1
    mpi.save(nano, tmp_path / "first.safetensors")
    mpi.save(mpi.load(tuned=tmp_path / "first.safetensors"), tmp_path / "second")
    again = mpi.load(tuned=tmp_path / "second")
    torch.testing.assert_close(again.state_dict(), nano.state_dict(), rtol=0, atol=0)
    with pytest.raises(InputError, match="tuned with method mpi"):
        mpi.adapt(again, CLASSES, "lora")


def test_saving_never_replaces_the_base(tmp_path):
    shutil.copy(NANO, tmp_path / "tuned.safetensors")
    model = mpi.load(tmp_path)
    mpi.adapt(model, CLASSES)
    with pytest.raises(InputError, match="holds this model's base weights"):
        mpi.save(model, tmp_path)


def changed(run, folder, **change):
    tensors, about = read_weights(run / "tuned.safetensors")
    if "tile" in change:
        change = {"tiling": about["tuning"]["tiling"] | change}
    about["tuning"] |= change
    write_tensors(folder / "tuned.safetensors", tensors, about)
    return folder


@pytest.mark.parametrize(
    "change",
    [
        *({"heads": x} for x in ("many", 10**9, 0, 1.5)),
        *({"classes": x} for x in (None, "car", [1] * 9, ["a" * 10**6] * 9)),
        *({"tile": x} for x in ([1, 1], [64], ["64", "64"], [10**12] * 2)),
        {"tile": [64, 64], "shown": [float("nan")] * 2},
        {"tiling": 3},
        {"rank": 10**9},
        {"thresholds": ["high"]},
        {"words": ["one"]},
        {"points": [{}]},
    ],
    ids=lambda change: str(change)[:30],
)
def test_metadata_of_the_wrong_type_or_size_names_the_file(run, tmp_path, change):
    with pytest.raises(InputError, match="^cannot read .*tuned.safetensors[^\n]*$"):
        mpi.load(tuned=changed(run, tmp_path, **change))


@pytest.mark.parametrize(
    "change", [{"swin_depths": [10**9] * 4}, {"width": 10**9}, {"heads": 6}, {"window": "7"}]
)
def test_a_detector_of_absurd_sizes_names_the_file(tmp_path, change):
    about = read_weights(NANO)[1]
    write_tensors(tmp_path / "a.safetensors", {}, about | {"config": about["config"] | change})
    with pytest.raises(InputError, match="^cannot read .*a.safetensors(?!.*tensor )"):
        mpi.load(tmp_path / "a.safetensors")


def test_a_tuned_file_cannot_make_us_fetch_a_url(run, tmp_path, monkeypatch):
    url = "https://weights.invalid/base.safetensors"
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    with mock.patch("torch.hub.download_url_to_file", lambda _, to: shutil.copy(NANO, to)):
        with pytest.raises(InputError, match="weights.invalid.* --weights"):
            mpi.load(tuned=changed(run, tmp_path, base=url))
        assert not (tmp_path / "hub").exists()
        mpi.load(url, tmp_path)
    assert mpi.load(tuned=tmp_path).tuning.base == url  # it is cached now
