"""Files that earlier releases wrote: they open, give the same detections, and resume.

Each state is that of step 2 of 4, and each tuned file that of the same run's end.
"""

import shutil
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from helpers import ROOT, close, losses, read_json, train, train_only, write_coco

import mpi
from mpi.data.images import read_image
from mpi.data.splits import read_split
from mpi.data.tiles import Tiling
from mpi.files import read_about, read_tensors, write_tensors
from mpi.results.detection import predict
from mpi.settings import OURS, Settings

FORMAT_1 = ROOT / "tests/format_1"
SCENES, IMAGE = FORMAT_1 / "scenes", FORMAT_1 / "scenes/images/val-1.png"
# Between them these hold every method but MPI, on an untrained base that is 8 wide.
METHODS = ["bias+coop+vpt+adapter+lora", "coop-dec+vpt-dec+hashed-lora", "full"]


def under_their_rules(format):
    """Today's are others. With these, equal losses show that all of a stopped run was taken up."""
    if format == 1:
        return mock.patch("mpi.data.tiles.OURS", OURS._replace(moving_tiles=False, warm_up=False))
    windows = Tiling.windows

    def finest(*args):
        return [window for window in windows(*args) if not window.least]

    return mock.patch.object(Tiling, "windows", finest) if format == 3 else nullcontext()


def pairs(run, threshold):
    found = next(predict(mpi.load(tuned=run), [read_image(IMAGE)], None, Settings())).pairs()
    return found.take(found.scores >= threshold)


def test_format_1_tuned_files_give_the_detections_they_gave():
    found = pairs(FORMAT_1, threshold=0.4)
    then = [row for row in read_json(FORMAT_1 / "detections.json") if row["score"] >= 0.4]
    assert then and found.labels.tolist() == [row["category_id"] - 1 for row in then]
    assert found.scores.tolist() == pytest.approx([row["score"] for row in then], abs=1e-3)


def test_format_1_training_state_resumes(tmp_path):
    shutil.copy(FORMAT_1 / "state.safetensors", tmp_path)
    with pytest.raises(SystemExit, match="give --data"):
        train_only("--resume", out=tmp_path)
    with under_their_rules(1):
        train_only("--resume", data=SCENES, weights="nano", out=tmp_path)
    now, then = (read_tensors(folder / "tuned.safetensors") for folder in (tmp_path, FORMAT_1))
    torch.testing.assert_close(now, then, atol=1e-3, rtol=0)


@pytest.mark.parametrize("method", METHODS)
def test_format_1_of_every_other_method(method, tmp_path):
    shutil.unpack_archive(FORMAT_1 / "methods.zip", tmp_path)
    run, base = tmp_path / method, tmp_path / "base.safetensors"
    found, then = pairs(run, threshold=0), read_json(run / "found.json")
    close(found.scores[:10], then["scores"], 1e-5)
    close(found.boxes[:10], then["boxes"], 1e-2)

    logged = losses(run)
    with under_their_rules(1):
        train_only("--resume", data=SCENES, weights=base, method=method, out=run)
    assert losses(run) == pytest.approx(logged, rel=1e-4)


@pytest.mark.parametrize("format", [3, 4])
def test_later_formats_open_and_resume(tmp_path, format):
    shutil.unpack_archive(ROOT / f"tests/format_{format}.zip", tmp_path)
    found, then = pairs(tmp_path, threshold=0.3), read_json(tmp_path / "found.json")
    close(found.scores, then["scores"], 1e-4)
    close(found.boxes, then["boxes"], 1e-2)

    logged = losses(tmp_path)
    with under_their_rules(format):
        train("--resume", data=SCENES, out=tmp_path)
    assert losses(tmp_path) == pytest.approx(logged, rel=1e-4)


def test_old_runs_go_on_under_todays_rules(tmp_path):
    shutil.unpack_archive(ROOT / "tests/format_3.zip", tmp_path / "3")
    logged = losses(tmp_path / "3")
    train("--resume", data=SCENES, out=tmp_path / "3")
    assert losses(tmp_path / "3")[:2] == logged[:2] and len(losses(tmp_path / "3")) == 4
    assert mpi.load(tuned=tmp_path / "3").tuning.tiling.windows(224, 128)[-1].width >= 224

    train_only(tuned=FORMAT_1 / "tuned.safetensors", data=SCENES, max_steps=1, out=tmp_path / "1")
    assert mpi.load(tuned=tmp_path / "1").tuning.step == 1


def test_format_1_holds_out_by_place_and_does_not_call_that_held_out(scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    (data / "val.json").unlink()
    val = read_split(data, "val", tuned=mpi.load(tuned=FORMAT_1).tuning)
    assert [photo.id for photo in val.photos] == [7]  # as random.Random(0).sample(range(8), 1)
    assert "does not list the photos" in val.name and "held out" not in val.name


def test_format_1_keeps_its_prompt(tmp_path, nano):
    tensors, about = (read(FORMAT_1 / "tuned.safetensors") for read in (read_tensors, read_about))
    about["tuning"]["classes"] = ["TrafficLight"]
    write_tensors(tmp_path / "tuned.safetensors", tensors, about)
    ids = mpi.load(tuned=tmp_path).prompt(["traffic light"]).ids.tolist()
    assert (
        ids
        == nano.prompt(["trafficlight"]).ids.tolist()
        != nano.prompt(["TrafficLight"]).ids.tolist()
    )


def test_files_that_were_tuned_on_foreign_names_keep_their_words(tmp_path):
    tensors, about = (read(FORMAT_1 / "tuned.safetensors") for read in (read_tensors, read_about))
    about["tuning"]["classes"] = ["车辆"]
    write_tensors(tmp_path / "tuned.safetensors", tensors, about)
    write_coco(tmp_path / "data/a.json", [[(0, 9, 9, 20, 20)]] * 5, classes=["车辆"])
    train_only(tuned=tmp_path, data=tmp_path / "data", max_steps=1, out=tmp_path / "next")
    then, now = (mpi.load(tuned=x).prompt().ids for x in (tmp_path, tmp_path / "next"))
    assert torch.equal(then, now)


def test_old_models_keep_their_threshold(tmp_path):
    shutil.unpack_archive(ROOT / "tests/format_3.zip", tmp_path)
    for model in (mpi.load(tuned=FORMAT_1), mpi.load(tuned=tmp_path)):
        default, given = (mpi.detect(model, IMAGE, threshold=x).scores for x in (None, 0.3))
        assert len(default) and torch.equal(default, given)
