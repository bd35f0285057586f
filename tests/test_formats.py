"""Files that earlier releases wrote: they open, give the same detections, and resume.

Each state is that of step 2 of 4, and each tuned file that of the same run's end.
"""

import shutil

import pytest
import torch
from helpers import ROOT, close, losses, read_json, train_only

import mpi
from mpi.data.images import read_image
from mpi.results.detection import find_pairs
from mpi.system.files import read_tensors

FORMAT_1 = ROOT / "tests/format_1"
SCENES, IMAGE = FORMAT_1 / "scenes", FORMAT_1 / "scenes/images/val-1.png"
# Between them these hold every method but MPI, on an untrained base that is 8 wide.
METHODS = ["bias+coop+vpt+adapter+lora", "coop-dec+vpt-dec+hashed-lora", "full"]


def pairs(run, threshold):
    model = mpi.load(tuned=run)
    return next(find_pairs(model, [read_image(IMAGE)], None, model.tuning.tiling, threshold))


def test_format_1_tuned_files_give_the_detections_they_gave():
    found = pairs(FORMAT_1, threshold=0.4)
    then = [row for row in read_json(FORMAT_1 / "detections.json") if row["score"] >= 0.4]
    assert then and found.labels.tolist() == [row["category_id"] - 1 for row in then]
    assert found.scores.tolist() == pytest.approx([row["score"] for row in then], abs=1e-3)


def test_format_1_training_state_resumes(tmp_path):
    shutil.copy(FORMAT_1 / "state.safetensors", tmp_path)
    with pytest.raises(SystemExit, match="repeat its --data and --weights"):
        train_only("--resume", out=tmp_path)
    train_only("--resume", data=SCENES, weights="nano", out=tmp_path)
    now, then = (read_tensors(folder / "tuned.safetensors")[0] for folder in (tmp_path, FORMAT_1))
    torch.testing.assert_close(now, then, atol=1e-3, rtol=0)


@pytest.mark.parametrize("method", METHODS)
def test_format_1_of_every_other_method(method, tmp_path):
    shutil.unpack_archive(FORMAT_1 / "methods.zip", tmp_path)
    run, base = tmp_path / method, tmp_path / "base.safetensors"
    found, then = pairs(run, threshold=0), read_json(run / "found.json")
    close(found.scores[:10], then["scores"], 1e-5)
    close(found.boxes[:10], then["boxes"], 1e-2)

    logged = losses(run)
    train_only("--resume", data=SCENES, weights=base, method=method, out=run)
    assert losses(run) == pytest.approx(logged, rel=1e-4)


def test_format_2_opens_and_resumes(tmp_path):
    shutil.unpack_archive(ROOT / "tests/format_2.zip", tmp_path)
    found, then = pairs(tmp_path, threshold=0.3), read_json(tmp_path / "found.json")
    close(found.scores, then["scores"], 1e-4)
    close(found.boxes, then["boxes"], 1e-2)

    logged = losses(tmp_path)
    train_only("--resume", data=SCENES, out=tmp_path)
    assert losses(tmp_path) == pytest.approx(logged, rel=1e-4)
