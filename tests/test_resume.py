"""No run is lost, and none is overwritten."""

import errno
import json
import multiprocessing
import os
import random
import shutil
import signal
import time
from unittest import mock

import pytest
import torch
from helpers import read_json, train

from mpi.methods.table import METHODS
from mpi.run import run as runs
from mpi.system.files import read_tensors

pytestmark = pytest.mark.usefixtures("no_pictures")


@pytest.fixture
def flags(scenes, tmp_path):
    """Those of the `run` fixture."""
    return {
        "data": scenes,
        "weights": "nano",
        "max_steps": 6,
        "batch_size": 3,
        "out": tmp_path / "out",
    }


def at_step(step, event):
    """Pass that step's loss through `event`."""
    add_up = runs.Run.add_up

    def wrapped(run, losses):
        add_up(run, list(map(event, losses)) if run.step == step else losses)

    return mock.patch.object(runs.Run, "add_up", wrapped)


def outcome(out):
    log = [
        json.loads(line) | {"seconds": 0} for line in (out / "log.jsonl").read_text().splitlines()
    ]
    return (out / "tuned.safetensors").read_bytes(), log, read_json(out / "metrics.json")


@pytest.mark.parametrize(
    ("stop", "method"),
    [
        (signal.SIGINT, "mpi"),
        (signal.SIGTERM, "full"),
        (signal.SIGINT, "bias+coop-dec+vpt+adapter+lora"),
        (signal.SIGTERM, "vpt-dec+coop+hashed-lora"),
    ],
)
def test_3_and_3_steps_equal_6_bit_for_bit(flags, tmp_path, stop, method):
    flags |= {"method": method, "lr": 1e-3}
    train(**flags | {"out": tmp_path / "whole"})
    with (
        at_step(3, lambda loss: signal.raise_signal(stop) or loss),
        pytest.raises(SystemExit, match="after step 3.*--resume"),
    ):
        train(**flags)
    assert read_tensors(flags["out"] / "state.safetensors")[1]["step"] == 3
    train("--resume", **flags)
    assert outcome(flags["out"]) == outcome(tmp_path / "whole")


def test_a_resumed_run_needs_no_flags_and_no_default_changes_under_it(flags, tmp_path, monkeypatch):
    flags |= {"method": "mpi+lora", "heads": 2, "points": "text", "rank": 2, "seed": 3, "tile": 96}
    train(**flags | {"out": tmp_path / "whole"})
    monkeypatch.chdir(flags["data"].parent)
    with (
        at_step(3, lambda loss: signal.raise_signal(signal.SIGINT) or loss),
        pytest.raises(SystemExit),
    ):
        train(**flags | {"data": flags["data"].name})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(METHODS, "mpi", METHODS["mpi"]._replace(rate=1e-6))
    train("--resume", out="out")
    assert outcome(flags["out"]) == outcome(tmp_path / "whole")


def test_a_run_resumes_on_data_that_has_moved(flags, run, tmp_path):
    shutil.copytree(run, flags["out"])
    data = shutil.copytree(flags["data"], tmp_path / "moved")
    files = {"annotations": data / "train.json", "val_annotations": data / "val.json"}
    train("--resume", out=flags["out"], images=data / "images", **files)
    assert outcome(flags["out"]) == outcome(run)


def train_saving_every_step(flags, ready):
    runs.SAVE_EVERY = 0
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    ready.set()
    train("--resume", **flags)


def test_sigkill_at_20_random_moments(flags, tmp_path):
    flags |= {"max_steps": 100, "batch_size": 1, "heads": 1, "points": "decoder.5.image"}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mpi.run.run", "mpi.run.step", "torch._dynamo", "pytest"])

    def attempt(seconds, **changed):
        ready = context.Event()
        process = context.Process(target=train_saving_every_step, args=(flags | changed, ready))
        process.start()
        assert ready.wait(120)
        time.sleep(seconds) if seconds else process.join()
        process.kill(), process.join()
        return process.exitcode

    assert {attempt(random.uniform(0.01, 0.6)) for _ in range(20)} <= {-signal.SIGKILL, 0}
    assert attempt(0) == attempt(0, out=tmp_path / "whole") == 0
    assert outcome(flags["out"]) == outcome(tmp_path / "whole")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"lr": 0.5}, "--lr was .* now 0.5"),
        ({"heads": 3}, "--heads was 12"),
        ({"batch_size": 2}, "--batch-size was 3"),
        ({"seed": 1}, "--seed"),
        ({"tile": 96}, "--tile"),
        ({"overlap": 8}, "the tiling was"),
        ({"method": "full"}, "--method"),
        ({"max_steps": 7}, "steps was 6"),
        ({"epochs": 7}, "steps was 6"),
    ],
)
def test_other_settings_are_refused(flags, run, change, named):
    shutil.copytree(run, flags["out"])
    with pytest.raises(SystemExit, match=named):
        train("--resume", out=flags["out"], **change)
    assert outcome(flags["out"]) == outcome(run)


def test_other_data_is_refused(flags, run, tmp_path):
    shutil.copytree(run, flags["out"])
    data = shutil.copytree(flags["data"], tmp_path / "data")
    coco = read_json(data / "train.json")
    coco["annotations"][0]["bbox"][0] += 1
    (data / "train.json").write_text(json.dumps(coco))
    with pytest.raises(SystemExit, match="the data was"):
        train("--resume", **flags | {"data": data})


def test_a_new_run_never_overwrites(flags, run, tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match="is not empty"):
        train(**flags | {"out": run})
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        train(data=flags["data"], weights="nano", max_steps=1, batch_size=1)
    assert sorted(os.listdir("runs")) == ["mpi", "mpi-2"]


def test_a_loss_that_is_not_finite(flags, run, monkeypatch):
    monkeypatch.setattr(runs, "SAVE_EVERY", 0)
    with at_step(4, lambda loss: loss * torch.nan), pytest.raises(SystemExit, match="step 4"):
        train(**flags)
    assert read_tensors(flags["out"] / "state.safetensors")[1]["step"] == 3
    train("--resume", **flags)
    assert outcome(flags["out"]) == outcome(run)


def test_a_diverging_run_stops_with_its_step(flags):
    with pytest.raises(SystemExit, match="not finite at step 2"):
        train(**flags, lr=1e30)


def test_a_full_disk(flags, run, monkeypatch):
    monkeypatch.setattr(runs, "SAVE_EVERY", 0)
    full = OSError(errno.ENOSPC, "No space left on device")
    with (
        mock.patch("os.fsync", side_effect=[None, None, None, full]),
        pytest.raises(SystemExit, match="step 3: .*No space left"),
    ):
        train(**flags)
    assert sorted(os.listdir(flags["out"])) == ["log.jsonl", "state.safetensors"]
    train("--resume", **flags)
    assert outcome(flags["out"]) == outcome(run)
