"""Tiling and merging, with a detector that finds exactly the white patches that it is shown."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import CLASSES, close
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

import mpi
from mpi.errors import InputError
from mpi.gdino.config import Config


class Oracle:
    tuning, device = None, torch.device("cpu")

    def __init__(self, tile):
        self.config = Config(tile=tile)

    def prompt(self, classes):
        return SimpleNamespace(class_tokens=torch.ones(1, 1))

    def micro_batch(self, size):
        return 3

    def insertions(self, size, prompt):
        return {}

    def __call__(self, pixels, prompt, p):
        B, _, side, _ = pixels.shape
        logits, boxes = torch.full((1, B, 900, 1), -9.0), torch.zeros(1, B, 900, 4)
        for b, white in enumerate(pixels[:, 0].numpy() > 0.1):
            for q, (y, x) in enumerate(ndimage.find_objects(ndimage.label(white)[0])):
                box = [
                    (x.start + x.stop) / 2,
                    (y.start + y.stop) / 2,
                    x.stop - x.start,
                    y.stop - y.start,
                ]
                logits[0, b, q], boxes[0, b, q] = 3 + torch.rand(1), torch.tensor(box) / side
        return SimpleNamespace(logits=logits, boxes=boxes)


def found_in(size, boxes, tile=128):
    image = Image.new("RGB", size)
    for box in boxes:
        image.paste("white", box)
    return sorted(mpi.detect(Oracle(tile), image, ["patch"]).boxes.tolist())


@given(*[st.integers(8, 500)] * 2, *[st.integers(0, 300)] * 4)
@example(20, 20, 100, 100, 200, 200)  # in four tiles' overlap
@example(20, 20, 118, 10, 200, 200)  # cut by an edge
@example(400, 300, 50, 50, 50, 50)  # larger than a tile
def test_any_object_is_found_once_and_whole(w, h, left, top, right, bottom):
    box = [left, top, left + w, top + h]
    [found] = found_in((left + w + right, top + h + bottom), [box])
    assert found == pytest.approx(box, abs=max(1, w / 16, h / 16))  # a coarse pass has large pixels


@given(st.integers(4, 20), st.integers(0, 300))
def test_neighbours_2_px_apart_stay_two(side, x):
    boxes = [[x, 90, x + side, 90 + side], [x + side + 2, 90, x + 2 * side + 2, 90 + side]]
    close(torch.tensor(found_in((400, 300), boxes)).long(), boxes, 1)


def test_a_dense_scene_loses_nothing():
    boxes = [[x, y, x + 4, y + 4] for x in range(2, 300, 12) for y in range(2, 300, 12)]
    close(torch.tensor(found_in((304, 304), boxes)), torch.tensor(boxes).float(), 1e-3)


def test_a_9504_px_photo():
    boxes = [[100, 100, 3100, 2100], [9490, 6320, 9496, 6326]]
    large, small = found_in((9504, 6336), boxes, tile=800)
    assert large == pytest.approx(boxes[0], abs=12) and small == pytest.approx(boxes[1], abs=0.01)


def test_a_path_an_image_and_an_array_agree(nano, scenes):
    path = scenes / "images/val-1.png"
    first, *others = (
        mpi.detect(nano, x, CLASSES)
        for x in (path, str(path), Image.open(path), np.asarray(Image.open(path)))
    )
    assert len(first.scores) and all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.parametrize("asked", [CLASSES[::-1], CLASSES[6:2:-1]])
def test_tuned_classes_in_another_order_or_only_some(run, scenes, asked):
    model, path = mpi.load("nano", run), scenes / "images/val-1.png"

    def named(found, classes):
        rows = zip(found.labels, found.boxes.tolist(), found.scores.tolist(), strict=True)
        return [(classes[label], box, round(score, 5)) for label, box, score in rows]

    everything = named(mpi.detect(model, path), CLASSES)
    some = named(mpi.detect(model, path, asked), asked)
    assert some and some == [row for row in everything if row[0] in asked]


def test_a_class_that_was_not_tuned(run, scenes):
    with pytest.raises(InputError, match="'zebra' is not among .* zero-shot"):
        mpi.detect(mpi.load(tuned=run), scenes / "images/val-1.png", ["people", "zebra"])


def test_a_list_gives_a_list_and_runs_bert_and_the_encoder_once(run, scenes):
    model, path = mpi.load(tuned=run), scenes / "images/val-1.png"
    images = [path, Image.open(path).resize((90, 70)), scenes / "images/val-2.png"]
    with (
        mock.patch.object(model.bert, "forward", wraps=model.bert.forward) as bert,
        mock.patch.object(model.mhp, "forward", wraps=model.mhp.forward) as mhp,
    ):
        together = mpi.detect(model, images)
        assert (bert.call_count, mhp.call_count) == (1, 1)
    for found, image in zip(together, images, strict=True):
        close(found.boxes, mpi.detect(model, image).boxes, 1e-2)
    assert mpi.detect(model, []) == []


def test_threads_each_get_their_own_classes(nano, scenes):
    def labels(classes):
        return mpi.detect(nano, scenes / "images/val-1.png", classes).labels.tolist()

    asked = [CLASSES, CLASSES[::-1], CLASSES[:4]]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(labels, 2 * asked)) == 2 * list(map(labels, asked))


def test_changed_weights_are_never_served_stale(run, scenes, nano):
    model, path = mpi.load(tuned=run), scenes / "images/val-1.png"
    tuned, zero_shot = mpi.detect(model, path), mpi.detect(nano, path, CLASSES)
    mixer = model.mhp.mixer.clone()
    model.mhp.mixer.data.zero_()
    assert torch.equal(mpi.detect(model, path).scores, zero_shot.scores)
    model.mhp.mixer.copy_(mixer)
    assert torch.equal(mpi.detect(model, path).scores, tuned.scores)
    model.mhp = None
    assert torch.equal(mpi.detect(model, path).scores, zero_shot.scores)
