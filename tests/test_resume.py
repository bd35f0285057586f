"""No run is lost, and none is overwritten."""

import errno
import json
import math
import multiprocessing
import os
import random
import shutil
import signal
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch
from helpers import (
    at_step,
    log_of,
    losses,
    read_json,
    stopped_after,
    train,
    train_only,
    write_coco,
)
from safetensors.torch import load_file

import mpi
from mpi.data.batches import Batches
from mpi.data.splits import read_split
from mpi.methods.table import METHODS
from mpi.run import run as runs
from mpi.run.folder import with_folder
from mpi.run.step import Plan
from mpi.settings import TrainSettings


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


def outcome(out):
    log = [entry | {"seconds": 0} for entry in log_of(out)]
    last = {
        name: hash(x.numpy().tobytes()) for name, x in load_file(out / "state.safetensors").items()
    }
    return (out / "tuned.safetensors").read_bytes(), last, log, read_json(out / "metrics.json")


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
    with stopped_after(3, stop):
        train(**flags)
    assert mpi.load(tuned=flags["out"] / "state.safetensors").tuning.step == 3
    train("--resume", **flags)
    assert outcome(flags["out"]) == outcome(tmp_path / "whole")


def test_a_resumed_run_needs_no_flags_and_no_default_changes_under_it(flags, tmp_path, monkeypatch):
    flags |= {"method": "mpi+lora", "heads": 2, "points": "text", "rank": 2, "seed": 3, "tile": 96}
    train(**flags | {"out": tmp_path / "whole"})
    monkeypatch.chdir(flags["data"].parent)
    with stopped_after(3):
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


def train_saving_every_step(flags, training):
    runs.SAVE_EVERY = 0
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    with at_step(2, lambda norm: training.set() or norm):
        train("--resume", **flags)


def test_sigkill_at_20_random_moments(flags, tmp_path):
    flags |= {"max_steps": 100, "batch_size": 1, "heads": 1, "points": "decoder.5.image"}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["train", "torch._dynamo", "pytest"])

    def start(**changed):
        training = context.Event()
        process = context.Process(target=train_saving_every_step, args=(flags | changed, training))
        process.start()
        assert training.wait(120)
        return process

    saved = []
    for _ in range(20):
        process = start()
        time.sleep(random.uniform(0, 0.1))
        process.kill(), process.join()
        saved.append(mpi.load(tuned=flags["out"] / "state.safetensors").tuning.step)
    assert saved == sorted(set(saved)) and saved[-1] < 99  # every kill came while it trained
    for process in (start(), start(out=tmp_path / "whole")):
        process.join()
    assert outcome(flags["out"]) == outcome(tmp_path / "whole")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"lr": 0.5}, "--lr was .* now 0.5"),
        ({"heads": 3}, "--heads was 12"),
        ({"batch_size": 2}, "--batch-size was 3"),
        ({"seed": 1}, "--seed"),
        ({"tile": 96}, "--tile"),
        ({"overlap": 8}, "--overlap"),
        ({"method": "full"}, "--method"),
        ({"max_steps": 7}, "--max-steps was 6"),
        ({"epochs": 7}, "--epochs was 12"),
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


@pytest.mark.parametrize("resume", [[], ["--resume"]])
def test_a_folder_in_use_is_refused_even_while_it_is_empty(flags, resume):
    with (
        with_folder(TrainSettings(out=flags["out"])),
        pytest.raises(SystemExit, match="another run is using"),
    ):
        train(*resume, **flags)
    assert not flags["out"].exists()


def test_runs_that_start_together_get_different_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with with_folder(TrainSettings()) as first:
        late = [[], [first.out]]  # it looked before the first had made its folder
        with mock.patch("pathlib.Path.glob", side_effect=late), with_folder(TrainSettings()) as s:
            assert (first.out.name, s.out.name) == ("demo", "demo-2")


def test_steps_that_are_not_finite_are_skipped_and_counted(flags, capsys):
    with at_step(1, lambda loss: loss * torch.nan, count=4):
        train(**flags)
    assert "4 step(s) were skipped" in capsys.readouterr().out
    *skipped, fifth, sixth = losses(flags["out"])
    assert skipped == [None] * 4 and math.isfinite(fifth + sixth)
    assert load_file(flags["out"] / "state.safetensors")["mhp.mixer/step"] == 2


def test_five_in_a_row_stop_the_run_and_leave_a_usable_file(flags, scenes):
    with pytest.raises(SystemExit, match="not finite at step 6, .* holds step 0.* lower --lr"):
        train(**flags, lr=1e30)
    assert len(mpi.detect(mpi.load(tuned=flags["out"]), scenes / "images/val-1.png").boxes)


@pytest.mark.parametrize("lr", [3, 1e30])
def test_a_ruined_run_leaves_the_zero_shot_model(flags, lr, capsys):
    train(**flags | {"max_steps": 3}, lr=lr)
    metrics = read_json(flags["out"] / "metrics.json")
    assert metrics["step"] == 0 and metrics["mAP"] == metrics["zero_shot"]["mAP"] > 10
    assert "no step beat the start" in capsys.readouterr().out


def test_a_stopped_run_holds_its_best_step_and_all_images_have_the_last_word(flags, capsys):
    flags |= {"max_steps": 8}
    with (
        mock.patch.object(
            Plan, "checks", property(lambda _: range(0, 9, 2), mock.Mock()), create=True
        ),
        mock.patch("train.validate", side_effect=[10, 50, 40, 20, 30]),
    ):
        with stopped_after(5, said="holds step 2, chosen as the best"):
            train(**flags)
        train("--resume", out=flags["out"])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    *others, tuned = (float(x) for x in next(x for x in lines if x[:1] == ["coco_mAP"])[2:5])
    assert read_json(flags["out"] / "metrics.json")["step"] in (2, 8) and tuned >= max(others)


def plan_of(scenes, run, val, **flags):
    model = mpi.load(tuned=run)
    tiling = replace(model.tuning.tiling, paper=flags.get("paper", False))
    batches = Batches(read_split(scenes, "train"), tiling, 8)
    return Plan(TrainSettings(**flags), model, batches, val), tiling


def test_paper_keeps_the_last_step_and_does_not_warm_up(flags, scenes, run, tmp_path):
    plan, _ = plan_of(scenes, run, read_split(scenes, "val"), paper=True, lr=1e-4, max_steps=99)
    assert plan.rate(1) == 1e-4
    data = write_coco(tmp_path / "data/a.json", [[(0, 9, 9, 20, 20)]] * 2).parent
    with mock.patch("train.validate", side_effect=[50, 10]):
        train("--paper", data=data, weights="nano", max_steps=1, out=flags["out"])
    assert mpi.load(tuned=flags["out"]).tuning.step == 1


@pytest.mark.parametrize(("steps", "photos"), [(150, 60), (3000, 60), (40_000, 5000)])
def test_the_checks_see_at_most_a_tenth_of_the_runs_work(run, scenes, steps, photos):
    val = read_split(scenes, "val")
    val.photos = val.photos[:1] * photos
    plan, tiling = plan_of(scenes, run, val, max_steps=steps)
    due, tiles = set(plan.checks), len(tiling.windows(224, 128))
    checked = len(due) * len(plan.subset.photos) * tiles
    assert {0, steps} < due and checked <= (1.5 * 8 * steps + 2 * photos * tiles) / 10


def test_images_that_go_away_stop_the_run_until_they_are_back(flags, run, tmp_path):
    data = shutil.copytree(flags["data"], tmp_path / "data")
    with (
        at_step(1, lambda norm: (data / "images").rename(data / "gone") and norm),
        pytest.raises(SystemExit, match="No such file.* --resume"),
    ):
        train(**flags | {"data": data, "workers": 1})
    (data / "gone").rename(data / "images")
    train("--resume", out=flags["out"])
    assert outcome(flags["out"]) == outcome(run)


def test_a_run_needs_no_other_run(run, tmp_path):
    first, flags = shutil.copytree(run, tmp_path / "first"), {"max_steps": 4, "batch_size": 2}
    train(tuned=first, out=tmp_path / "whole", **flags)
    with stopped_after(2):
        train(tuned=first, out=tmp_path / "stopped", **flags)
    shutil.rmtree(first)
    train("--resume", out=tmp_path / "stopped")
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "whole")


def test_resuming_a_folder_with_no_checkpoint_starts_no_demo(tmp_path):
    (tmp_path / "settings.json").write_text("mine")
    with pytest.raises(SystemExit, match="has no state.safetensors to resume"):
        train("--resume", out=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_check_that_scored_nothing_chooses_nothing(flags, tmp_path):
    data = shutil.copytree(flags["data"], tmp_path / "data")
    for path in data.glob("images/val*"):
        path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(SystemExit, match="none of the 3 images can be decoded"):
        train(**flags | {"data": data}, lr=3)
    assert mpi.load(tuned=flags["out"]).tuning.step == 0


def test_the_sign_of_a_finished_run_is_written_last(run):
    times = {path.name: path.stat().st_mtime_ns for path in run.iterdir() if path.name != ".lock"}
    assert times.pop("metrics.json") >= max(times.values())


def test_a_second_ctrl_c_stops_a_check_at_once(flags):
    def long_check(*args):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        raise AssertionError("it went on")

    with mock.patch("train.validate", long_check), pytest.raises(SystemExit, match="interrupted"):
        train(**flags)


def test_a_tuned_file_is_trained_further_on_its_own_data(run, tmp_path):
    train(tuned=run, max_steps=2, batch_size=3, lr=1e-3, out=tmp_path)
    assert (
        read_json(tmp_path / "metrics.json")["before"]["mAP"]
        == read_json(run / "metrics.json")["mAP"]
    )
    first, second = (load_file(x / "state.safetensors")["mhp.mixer"] for x in (run, tmp_path))
    assert 0 < (first - second).abs().max() < 3e-3
    then = outcome(tmp_path)
    train("--resume", out=tmp_path)
    assert outcome(tmp_path) == then
    with pytest.raises(SystemExit, match="tuned with heads 12"):
        train(tuned=run, heads=3, out=tmp_path / "other")


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_tuned_file_is_trained_further_on_other_classes(flags, tmp_path, method):
    train_only(**flags | {"method": method, "max_steps": 1, "classes": "vehicle"})
    other = write_coco(tmp_path / "other/a.json", [[(0, 9, 9, 20, 20)]] * 5, classes=["drone"])
    train_only(tuned=flags["out"], data=other.parent, max_steps=1, out=tmp_path / "next")
    tuning = mpi.load("nano", tmp_path / "next").tuning
    assert (tuning.method, tuning.classes, tuning.tiling.tile) == (method, ["drone"], (85, 85))


@pytest.mark.parametrize("length", [0, 900], ids=["no header", "cut short"])
def test_damaged_images_are_left_out_and_may_be_mended(flags, scenes, tmp_path, capsys, length):
    data = shutil.copytree(scenes, tmp_path / "data")
    names = [f"images/{name}.png" for name in ("train-1", "train-2", "train-3", "val-2")]
    for name in names:
        (data / name).write_bytes((data / name).read_bytes()[:length])
    flags |= {"data": data, "batch_size": 8}
    train(**flags | {"out": tmp_path / "whole"})
    said = capsys.readouterr().out
    assert all(name in said for name in names) and "3 of 8 images" in said and "1 of 3" in said
    assert {row["image_id"] for row in read_json(tmp_path / "whole/detections.json")} == {1, 3}

    with stopped_after(1):
        train(**flags)
    shutil.copytree(scenes, data, dirs_exist_ok=True)
    capsys.readouterr()
    train("--resume", out=flags["out"])
    assert "left out" not in capsys.readouterr().out and len(losses(flags["out"])) == 6


def test_a_full_disk(flags, run, monkeypatch):
    monkeypatch.setattr(runs, "SAVE_EVERY", 0)

    def fill(loss):
        monkeypatch.setattr("os.fsync", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space")))
        return loss

    with at_step(3, fill), pytest.raises(SystemExit, match="No space.* --resume"):
        train(**flags)
    monkeypatch.setattr("os.fsync", lambda file: None)
    assert not list(flags["out"].glob("*.partial"))
    train("--resume", **flags)
    assert outcome(flags["out"]) == outcome(run)
