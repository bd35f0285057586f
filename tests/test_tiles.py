"""What training is shown, and SODA-D's tiling."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import ROOT, labelled, read_json, write_coco
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mpi.data.batches import Batches, choose_tiles, target_of
from mpi.data.coco import read_coco
from mpi.data.tiles import Tiling
from mpi.settings import OURS, SODA_D

EXPECTED = read_json(ROOT / "tests/reference/soda_eval/expected.json")
PAPER = Tiling((800, 800), (1200, 1200), 150, paper=True)
NANO = Tiling((128, 128), (128, 128), 32)


@pytest.mark.parametrize(("size", "origins"), EXPECTED["tile_origins"]["sizes"].items())
def test_official_origins(size, origins):
    assert [[w.x, w.y] for w in PAPER.windows(*map(int, size.split("x")))] == origins


def test_official_training_tiles(tmp_path):
    case = EXPECTED["tile_cut_example"]
    boxes = [(box["category_id"] - 1, *box["bbox"]) for box in case["boxes"]]
    file = write_coco(
        tmp_path / "a.json", [boxes], (case["width"], case["height"]), [*"abcdefghi", "ignore"]
    )
    tiles = choose_tiles(read_coco(file), PAPER, 0)
    for tile, theirs in zip(tiles, case["train"]["tiles_with_boxes"], strict=True):
        labels, boxes = target_of(*tile, False, SODA_D)
        kept = [box for box in theirs["boxes"] if not box["dropped"]]
        assert list(tile[1][:2]) == theirs["origin"]
        assert labels.tolist() == [box["category_id"] - 1 for box in kept]
        boxes[:, :2] -= boxes[:, 2:] / 2
        np.testing.assert_allclose(800 * boxes, [box["bbox"] for box in kept], atol=1e-3)


@given(
    st.integers(40, 500),
    st.integers(40, 500),
    st.sampled_from([1, 1.5]),
    st.sampled_from([(128, 128), (150, 90)]),
    st.integers(0, 99),
)
def test_targets_lie_on_their_objects(tmp_path_factory, width, height, enlarge, tile, seed):
    """Through moving, cutting, padding, resizing and mirroring."""
    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("tiles")
    w, h = rng.integers(10, [width, height]).tolist()
    x, y = rng.integers([width - w, height - h]).tolist()
    file = write_coco(folder / "a.json", [[(0, x, y, w, h)]], (width, height))
    image = Image.new("RGB", (width, height))
    image.paste("white", (x, y, x + w, y + h))
    image.save(folder / "a-0.png")

    tiling = Tiling(tile, tuple(round(enlarge * side) for side in tile), 32)
    [batch] = Batches(labelled(file), tiling, 99, seed).load(range(1), 1)
    assert any(len(target.labels) for target in batch.targets)
    for pixels, target in zip(batch.pixels.values(), batch.targets, strict=True):
        for cx, cy, w, h in (torch.tensor(tiling.shown * 2) * target.boxes).tolist():
            ys, xs = np.nonzero(pixels[..., 0] > 140)
            white = [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
            assert white == pytest.approx([cx - w / 2, cy - h / 2, cx + w / 2, cy + h / 2], abs=1.5)


@pytest.mark.parametrize(
    "region",
    [(0, 0, 0, 60, 60, {"iscrowd": 1}), (0, 0, 0, 60, 60, {"ignore": 1}), (1, 0, 0, 60, 60)],
)
def test_crowds_and_ignored_regions_are_not_taught_as_background(tmp_path, region):
    file = write_coco(
        tmp_path / "a.json", [[region, (0, 10, 10, 10, 10)]], classes=["car", "ignore"]
    )
    batches = Batches(labelled(file), NANO, 1, 0)
    [batch], [[(_, _, flipped)]] = batches.load(range(1)), batches.plan(range(1))
    pixels = batch.pixels[0][:, :: -1 if flipped else 1]
    assert len(batch.targets[0].labels) == 1
    assert tuple(pixels[40, 40]) == batches.tiling.protocol.blank
    assert tuple(pixels[15, 15]) == tuple(pixels[100, 100]) == (0, 90, 90)


def test_an_epoch_shows_each_tile_once_and_moves_it_a_little(scenes):
    batches = Batches(read_coco(scenes / "train.json"), NANO, 3, 0)
    batches.tiles = [(replace(x, id=i), window) for i, (x, window) in enumerate(batches.tiles)]
    n = batches.per_epoch
    epochs = [[tile for step in batches.plan(range(s, s + n)) for tile in step] for s in (0, n)]
    first, second = ([photo.id for photo, _, _ in epoch] for epoch in epochs)
    assert first != second and sorted(first) == sorted(second) == list(range(len(batches.tiles)))
    moves = [window.x - batches.tiles[photo.id][1].x for photo, window, _ in sum(epochs, [])]
    assert 0 < max(map(abs, moves)) <= 16
    assert all(0 <= window.x <= 224 - window.width for _, window, _ in sum(epochs, []))


def test_each_pass_teaches_what_it_answers_for(tmp_path):
    """One 100 px box among 5,000 specks, which would be 10,000 denoising queries in one tile."""
    specks = [(0, x, y, 4, 4) for x in range(200, 1200, 10) for y in range(200, 700, 10)]
    file = write_coco(tmp_path / "a.json", [[(1, 70, 70, 100, 100), *specks]], (1200, 700), "ab")
    [photo] = read_coco(file).photos
    for window in NANO.windows(*photo.size):
        labels = target_of(photo, window, False, OURS).labels.tolist()
        assert window.width == 128 or 0 not in labels
        if window[:4] == (
            0,
            0,
            128,
            128,
        ):  # it has a third of the large box, which is no background
            assert labels == [1]
