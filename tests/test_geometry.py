"""What tuning chooses to show the model, and what large inputs cost."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from helpers import evaluate, train_only, write_coco
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import box_convert

import mpi
from mpi.data.batches import Batches
from mpi.data.coco import read_coco
from mpi.data.geometry import describe, fit
from mpi.data.images import prefetch
from mpi.data.tiles import Tiling
from mpi.gdino.detections import Detections
from mpi.results.merging import Seen
from mpi.results.pictures import draw_detections

NANO, RELEASED = (128, 128), (1333, 800)


def data_of(folder, size, sides):
    file = write_coco(folder / "a.json", [[(0, 0, 0, side, side) for side in sides]], (8, 8))
    file.write_text(
        file.read_text().replace(
            '"width": 8, "height": 8', '"width": {}, "height": {}'.format(*size)
        )
    )
    return read_coco(file)


@pytest.mark.parametrize(
    ("trained", "size", "sides", "tiling"),
    [
        (NANO, (224, 128), [6, 10, 18], Tiling((64, 64), NANO, 16)),
        (NANO, (600, 800), [20, 20, 200], Tiling((85, 85), NANO, 21)),
        (NANO, (64, 64), [20], Tiling((64, 64), NANO, 16)),
        (RELEASED, (640, 512), [20, 40], Tiling((640, 512), (1000, 800), 128)),
        (RELEASED, (768, 1024), [90], Tiling((768, 1024), (800, 1067), 150)),
        (RELEASED, (1920, 1080), [60, 600], Tiling((1035, 615), (1035, 615), 150)),
    ],
)
def test_the_rule(tmp_path, trained, size, sides, tiling):
    assert fit(data_of(tmp_path, size, sides), trained) == tiling


@given(
    st.sampled_from([NANO, RELEASED]),
    st.tuples(st.integers(1, 3000), st.integers(1, 3000)),
    st.lists(st.integers(1, 300), min_size=1, max_size=5),
)
def test_any_data_gets_an_input_like_those_of_pretraining(tmp_path_factory, trained, size, sides):
    data = data_of(tmp_path_factory.mktemp("fit"), size, sides)
    tiling = fit(data, trained)
    fill = max(1, min(trained[0] / max(size), trained[1] / min(size)))
    assert 1 <= tiling.shown[0] / tiling.tile[0] <= 2.1 * fill
    assert max(tiling.shown) <= trained[0] and min(tiling.shown) <= trained[1]
    # Wherever the largest object lies, one window answers for it.
    w, h = (min(max(sides), side) for side in size)
    box = torch.tensor([[0, 0, w, h]]) + torch.tensor([size[0] - w, size[1] - h] * 2) * 0.37
    windows = tiling.windows(*size)
    in_each = [(box - torch.tensor(x[:2] * 2)) / torch.tensor(x[2:4] * 2) for x in windows]
    found = [[box_convert(x.clamp(0, 1), "xyxy", "cxcywh"), torch.ones(1, 1)] for x in in_each]
    placed, _ = Seen(0, size, tiling, windows, found).place(0.5)
    assert ((placed.boxes - box).abs().amax(1) < 0.01).any()


def test_a_run_says_and_stores_its_geometry(scenes, tmp_path, capsys):
    train_only(data=scenes, weights="nano", max_steps=1, batch_size=1, out=tmp_path)
    tiling, data = mpi.load(tuned=tmp_path).tuning.tiling, read_coco(scenes / "train.json")
    assert tiling == fit(data, NANO) and tiling.tile == (64, 64)
    assert describe(tiling, data) in capsys.readouterr().out


def test_a_model_of_any_shape_tunes_on_photos_that_are_not_square(nano, scenes, tmp_path):
    nano.config = replace(nano.config, long_side=224)
    with mock.patch("mpi.weights.tuned.load_base", return_value=nano):
        train_only(data=scenes, weights="nano", max_steps=2, batch_size=2, out=tmp_path)
    model = mpi.load(tuned=tmp_path)
    assert model.tuning.tiling.shown[0] > model.tuning.tiling.shown[1]
    assert len(mpi.detect(model, scenes / "images/val-1.png").scores)


def test_a_small_tile_may_be_enlarged(scenes, tmp_path):
    flags = {"data": scenes, "weights": "nano", "max_steps": 1, "batch_size": 1}
    train_only(**flags, tile=64, enlarge=2, out=tmp_path)
    assert mpi.load(tuned=tmp_path).tuning.tiling == Tiling((64, 64), NANO, 16)


def test_an_absurd_overlap_is_refused_with_its_count(tmp_path):
    Image.new("RGB", (1920, 1080)).save(tmp_path / "a.png")
    flags = {"images": tmp_path / "a.png", "weights": "nano", "classes": "car", "tile": 800}
    with pytest.raises(SystemExit, match="--overlap 799 makes 315,001 tiles"):
        evaluate(**flags, overlap=799, out=tmp_path / "out")


@pytest.mark.parametrize(("side", "workers"), [(3000, 8), (10_000, 1)])
def test_large_photos_get_fewer_workers(tmp_path, side, workers):
    batches = Batches(data_of(tmp_path, (side, side), [50]), Tiling((800, 800), (800, 800), 150), 1)
    with mock.patch("mpi.data.batches.prefetch", side_effect=prefetch) as started:
        batches.load(range(1), workers=8)
    assert started.call_args.args[2] == workers


def test_a_zoom_costs_a_thumbnail(tmp_path):
    found = Detections(torch.tensor([[0.0, 0, 5000, 5000]]), torch.ones(1), torch.tensor([0]))
    draw_detections(Image.new("RGB", (5000, 5000)), {"": found}, ["a"], 0.3, tmp_path / "a.png")
    assert max(Image.open(tmp_path / "a.png").size) < 1600
