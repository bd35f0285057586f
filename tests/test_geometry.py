"""What tuning chooses to show the model, and what large inputs cost."""

import json
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import evaluate, read_json, train_only, write_coco
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import box_convert

import mpi
from mpi.data.batches import Batches
from mpi.data.coco import read_coco
from mpi.data.images import prefetch
from mpi.data.scenes import write_scenes
from mpi.data.tiles import Tiling, fit
from mpi.gdino.heads import Detections
from mpi.results.detection import Seen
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
    assert tiling == replace(fit(data, NANO), photo=224) and tiling.tile == (64, 64)
    assert "18 tile(s) of 128x128 px, the finest at scale 2" in capsys.readouterr().out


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
    assert mpi.load(tuned=tmp_path).tuning.tiling == Tiling((64, 64), NANO, 16, photo=224)


def test_an_absurd_overlap_is_refused_with_its_count(tmp_path):
    Image.new("RGB", (1920, 1080)).save(tmp_path / "a.png")
    flags = {"images": tmp_path / "a.png", "weights": "nano", "classes": "car", "tile": 800}
    with pytest.raises(SystemExit, match="--overlap 799 makes 315,001 tiles"):
        evaluate(**flags, overlap=799, out=tmp_path / "out")


def resized(source, folder, factor):
    """The validation split, with its photos and boxes at another size."""
    coco = read_json(source / "val.json")
    folder.mkdir()
    for x in coco["images"]:
        x["width"], x["height"] = size = round(factor * x["width"]), round(factor * x["height"])
        Image.open(next(source.rglob(x["file_name"]))).resize(size).save(folder / x["file_name"])
    for row in coco["annotations"]:
        row["bbox"], row["area"] = [factor * x for x in row["bbox"]], None
    (folder / "val.json").write_text(json.dumps(coco))
    return folder


def test_a_smaller_photo_scores_as_if_enlarged_by_hand(run, tmp_path):
    scenes = write_scenes(tmp_path / "scenes", {"val": 12}, (12, 28))
    half = resized(scenes, tmp_path / "half", 0.5)

    def score(data, **flags):
        out = tmp_path / f"{data.name}-{flags.get('enlarge')}"
        evaluate(data=data, tuned=run, out=out, **flags)
        return read_json(out / "metrics.json")["coco_mAP"]

    by_hand, by_default = score(resized(half, tmp_path / "by-hand", 2)), score(half)
    assert by_default == pytest.approx(by_hand, abs=3)
    assert min(score(half, enlarge=4), by_default) > score(half, enlarge=1) + 10


def test_only_the_inputs_shape_is_fixed(run, scenes, tmp_path):
    def tile(**flags):
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        train_only(tuned=flags.pop("tuned", run), max_steps=1, batch_size=1, out=out, **flags)
        tiling = mpi.load(tuned=out).tuning.tiling
        assert tiling.shown == NANO
        return tiling.tile[0]

    assert tile(enlarge=4) == 32
    assert tile(tuned=tmp_path / "0") == 32  # the same photos keep their scale
    assert tile(data=write_scenes(tmp_path / "large", {"train": 5}, (30, 44))) == 128
    assert tile(tile=100) == 100
    with pytest.raises(SystemExit, match="input is 128x128 px: give --enlarge without --tile"):
        tile(tile=100, enlarge=2)
    with pytest.raises(SystemExit, match="change --enlarge"):
        tile(enlarge=20)


@pytest.mark.parametrize("side", [1000, 3500, 11_000])
def test_a_tiles_share_of_the_decoding_does_not_grow_with_the_photo(tmp_path, side):
    places = range(0, side - 50, 300)
    boxes = [(0, x, y, 20, 20) for x in places for y in places]
    data = read_coco(write_coco(tmp_path / "a.json", [boxes] * 3, (side, side), pictures=False))
    batches = Batches(data, Tiling((800, 800), NANO, 150), 8)
    with (
        mock.patch("mpi.data.images.read_image", return_value=Image.new("RGB", (1, 1))) as read,
        mock.patch.object(Tiling, "crop", return_value=np.zeros((128, 128, 3))),
    ):
        tiles = sum(len(batch.pixels) for batch in batches.load(range(batches.per_epoch)))
    assert tiles == len(batches.tiles) and read.call_count * side**2 / tiles < 5e6


def test_large_photos_are_not_all_decoded_at_once():
    def ahead(sizes):
        next(prefetch(str, sizes := iter(sizes), workers=8, weigh=int))
        return 100 - len(list(sizes))

    assert ahead([31] * 100) == 2 and ahead([1] * 99 + [31]) > 8


def test_photos_without_objects_are_trained_on(tmp_path):
    data = read_coco(write_coco(tmp_path / "a.json", [[(0, 9, 9, 20, 20)]] * 4 + [[]] * 3))
    tiles = Batches(data, Tiling((64, 64), NANO, 16), 8).tiles
    assert {photo.id for photo, _ in tiles} == set(range(7))


@pytest.mark.parametrize(
    ("options", "boxes", "message"),
    [
        ({"classes": [f"c{i}" for i in range(3000)]}, 3000, "fill the prompt's 256 tokens"),
        ({}, 10_000, "over 2000 boxes in one tile: raise --enlarge"),
    ],
)
def test_what_is_past_a_limit_is_refused_before_training(tmp_path, options, boxes, message):
    rows = [(i * len(options), i % 100, i // 100, 3, 3) for i in range(boxes)]
    write_coco(tmp_path / "data/a.json", [rows[:: 1 + 9 * len(options)]] * 2, **options)
    with pytest.raises(SystemExit, match=message):
        train_only(data=tmp_path / "data", weights="nano", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_labelled_photo_past_the_limit_is_refused_before_any_work(tmp_path):
    file = write_coco(tmp_path / "a.json", [[(0, 9, 9, 20, 20)]] * 2)
    (tmp_path / "a-1.png").write_bytes(b"P5 30000 20000 255 ")
    with pytest.raises(SystemExit, match="a-1.png is over the limit"):
        evaluate(data=file.parent, weights="nano", out=tmp_path / "out")


@given(st.integers(0, 999))
def test_merging_in_strips_changes_almost_nothing(seed):
    torch.manual_seed(seed)
    tiling = Tiling((64, 64), NANO, 16)
    windows, sides = tiling.windows(300, 200), torch.tensor([1, 1, 0.4, 0.4])
    found = [[torch.rand(30, 4) * sides, torch.rand(30, 3)] for _ in windows]
    seen = Seen(0, (300, 200), tiling, windows, found)
    for merge in (seen.pairs, lambda: seen.objects([0.3] * 3)):
        whole = {*merge().scores.tolist()}
        with mock.patch("mpi.results.detection.STRIP", 100):
            in_strips = merge().scores.tolist()
        assert in_strips == sorted(in_strips, reverse=True)
        assert len(whole ^ {*in_strips}) <= len(whole) / 100


def test_a_zoom_costs_a_thumbnail(tmp_path):
    found = Detections(torch.tensor([[0.0, 0, 5000, 5000]]), torch.ones(1), torch.tensor([0]))
    draw_detections(Image.new("RGB", (5000, 5000)), {"": found}, ["a"], tmp_path / "a.png")
    assert max(Image.open(tmp_path / "a.png").size) < 1600
