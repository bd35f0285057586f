"""Tiling and merging, with the miniature and with an exact detector of red and green patches."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import cycle
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import CLASSES, ROOT, close
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from torchvision.ops import box_convert, box_iou

import mpi
from mpi.data.images import normalise, read_image
from mpi.data.scenes import LARGE, scene
from mpi.errors import InputError
from mpi.gdino.config import TINY, Config
from mpi.gdino.heads import class_scores
from mpi.results.detection import predict
from mpi.settings import Settings

SQUARES = Config(tile=128)


class Oracle:
    tuning, device = None, torch.device("cpu")

    def __init__(self, config):
        self.config, self.seen = config, []

    def prompt(self, classes):
        return SimpleNamespace(class_tokens=torch.ones(1, 1), ids=[0])

    def insertions(self, size, prompt):
        return {}

    def __call__(self, pixels, prompt, p):
        B, _, H, W = pixels.shape
        self.seen += [(W, H)] * B
        logits, boxes = torch.full((1, B, 900, 1), -9.0), torch.zeros(1, B, 900, 4)
        for b, colours in enumerate(pixels[:, :2].numpy() > 0.1):
            patches = [ndimage.find_objects(ndimage.label(mask)[0]) for mask in colours]
            for q, (y, x) in enumerate(sum(patches, [])):
                box = [
                    (x.start + x.stop) / 2,
                    (y.start + y.stop) / 2,
                    x.stop - x.start,
                    y.stop - y.start,
                ]
                logits[0, b, q], boxes[0, b, q] = (
                    3 + torch.rand(1),
                    torch.tensor(box) / torch.tensor([W, H, W, H]),
                )
        return SimpleNamespace(logits=logits, boxes=boxes)


def found_in(size, boxes, config=SQUARES, colours=("red",)):
    image = Image.new("RGB", size)
    for box, colour in zip(boxes, cycle(colours)):
        image.paste(colour, box)
    return sorted(mpi.detect(Oracle(config), image, ["patch"]).boxes.tolist())


@pytest.mark.parametrize(
    "config", [SQUARES, Config(tile=128, long_side=213)], ids=["square", "any"]
)
@given(*[st.integers(8, 500)] * 2, *[st.integers(0, 300)] * 4)
@example(20, 20, 100, 100, 200, 200)  # in four tiles' overlap
@example(20, 20, 118, 10, 200, 200)  # cut by an edge
@example(400, 300, 50, 50, 50, 50)  # larger than a tile
def test_any_object_is_found_once_and_whole(config, w, h, left, top, right, bottom):
    box = [left, top, left + w, top + h]
    [found] = found_in((left + w + right, top + h + bottom), [box], config)
    assert found == pytest.approx(box, abs=max(1, w / 16, h / 16))  # a coarse pass has large pixels


@given(st.integers(4, 20), st.integers(0, 300))
def test_neighbours_2_px_apart_stay_two(side, x):
    boxes = [[x, 90, x + side, 90 + side], [x + side + 2, 90, x + 2 * side + 2, 90 + side]]
    close(torch.tensor(found_in((400, 300), boxes, colours=["red", "lime"])).long(), boxes, 1)


@pytest.mark.parametrize("side", [8, 30, 60])
def test_an_object_in_front_of_a_large_one_is_no_piece(side):
    boxes = [[20, 20, 320, 320], [140, 140, 140 + side, 140 + side]]
    close(torch.tensor(found_in((400, 400), boxes, colours=["red", "lime"])).long(), boxes, 4)


def test_a_dense_scene_loses_nothing():
    boxes = [[x, y, x + 4, y + 4] for x in range(2, 300, 12) for y in range(2, 300, 12)]
    close(torch.tensor(found_in((304, 304), boxes)), torch.tensor(boxes).float(), 1e-3)


def test_a_9504_px_photo():
    boxes = [[100, 100, 3100, 2100], [9490, 6320, 9496, 6326]]
    large, small = found_in((9504, 6336), boxes, TINY)
    assert large == pytest.approx(boxes[0], abs=12) and small == pytest.approx(boxes[1], abs=0.01)


def test_a_path_an_image_and_an_array_agree(nano, scenes):
    path = scenes / "images/val-1.png"
    first, *others = (
        mpi.detect(nano, x, CLASSES)
        for x in (path, str(path), Image.open(path), np.asarray(Image.open(path)))
    )
    assert len(first.scores) and all(
        all(map(torch.equal, first, other, strict=True)) for other in others
    )


@pytest.mark.parametrize("asked", [CLASSES[::-1], CLASSES[6:2:-1]])
def test_tuned_classes_in_another_order_or_only_some(run, scenes, asked):
    model, path = mpi.load("nano", run), scenes / "images/val-1.png"

    def named(found, classes):
        rows = zip(found.labels, found.boxes.tolist(), found.scores.tolist(), strict=True)
        return [(classes[label], box, round(score, 5)) for label, box, score in rows]

    among_all = [row for row in named(mpi.detect(model, path), CLASSES) if row[0] in asked]
    some = named(mpi.detect(model, path, asked), asked)
    assert among_all and all(row in some for row in among_all)
    assert len(asked) < len(CLASSES) or some == among_all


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
    assert torch.backends.cuda.cudnn_sdp_enabled()  # a global setting, which threads could garble


def test_changed_weights_are_never_served_stale(run, scenes, nano):
    model, path = mpi.load(tuned=run), scenes / "images/val-1.png"
    nano.tuning = model.tuning  # the same tiles
    tuned, zero_shot = mpi.detect(model, path), mpi.detect(nano, path)
    mixer = model.mhp.mixer.clone()
    model.mhp.mixer.data.zero_()
    assert torch.equal(mpi.detect(model, path).scores, zero_shot.scores)
    model.mhp.mixer.copy_(mixer)
    assert torch.equal(mpi.detect(model, path).scores, tuned.scores)
    model.mhp = None
    assert torch.equal(mpi.detect(model, path).scores, zero_shot.scores)


@pytest.mark.parametrize(
    ("size", "inputs"),
    [
        ((640, 480), [(1066, 800)]),
        ((640, 512), [(1000, 800)]),
        ((768, 1024), [(800, 1066)]),
        ((1333, 800), [(1333, 800)]),
        ((1920, 1080), [(1035, 615)] * 4 + [(1333, 749)]),
    ],
)
def test_released_weights_see_mmdetections_input_and_no_padding(size, inputs):
    oracle = Oracle(TINY)
    mpi.detect(oracle, Image.new("RGB", size), ["patch"])
    assert oracle.seen == inputs


def test_a_whole_photo_is_scored_on_its_300_best_pairs_unmerged(nano, scenes):
    nano.config = replace(nano.config, long_side=224)
    image = Image.open(scenes / "images/val-1.png")
    [found] = (seen.pairs() for seen in predict(nano, [image], CLASSES, Settings()))
    prompt = nano.prompt(CLASSES)
    out = nano(normalise([np.asarray(image)], nano.device), prompt)
    best = class_scores(out.logits[-1], prompt.class_tokens).flatten().topk(300).values
    close(found.scores, best, 1e-6)


@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (5, 900)])
def test_any_shape_of_photo_gives_the_model_an_input(nano, size):
    nano.config = replace(nano.config, long_side=213)
    boxes, _, _ = mpi.detect(nano, Image.new("RGB", size, "red"), ["vehicle"], threshold=0)
    assert ((boxes >= 0) & (boxes <= boxes.new_tensor(size * 2))).all()


def test_each_object_has_one_label(nano, scenes):
    paths = sorted(scenes.glob("images/val*"))
    pairs = [seen.pairs() for seen in predict(nano, map(read_image, paths), CLASSES, Settings())]
    pairs = [found.take(found.scores >= 0.3) for found in pairs]

    def twice(results):
        return sum(int((box_iou(x.boxes, x.boxes).triu(1) > 0.7).sum()) for x in results)

    assert twice(pairs) > 0 == twice(mpi.detect(nano, paths, CLASSES))


def test_a_sign_larger_than_the_overlap_is_one_box(nano):
    found = mpi.detect(nano, ROOT / "tests/reference/user_inputs/large_sign/sign.png", CLASSES)
    [sign] = found.boxes[found.labels == CLASSES.index("traffic-sign")]
    assert len(found.boxes) == 4  # nor do the other three objects come with pieces
    close(sign, [256.0, 10, 339, 84], 3)


@pytest.mark.parametrize("factor", [1, 2, 3, 4])
def test_the_miniature_finds_each_object_of_an_enlarged_scene(nano, factor):
    for seed in range(3):
        image, objects = scene(random.Random(seed), LARGE, 192)
        found = mpi.detect(nano, image.resize((192 * factor, 128 * factor)), CLASSES, threshold=0.5)
        truth = box_convert(factor * torch.tensor([box for _, box in objects]), "xywh", "xyxy")
        labels = torch.tensor([CLASSES.index(name) for name, _ in objects])
        right = (box_iou(truth, found.boxes) > 0.5) & (labels[:, None] == found.labels)
        assert right.sum(1).tolist() == [1] * len(objects)


def test_only_the_classes_that_are_asked_for_compete(run, scenes):
    model, paths = mpi.load(tuned=run), sorted(scenes.glob("images/val*"))
    label = CLASSES.index("bicycle")
    among_all = sum(int((x.labels == label).sum()) for x in mpi.detect(model, paths, threshold=0.1))
    assert sum(len(x.labels) for x in mpi.detect(model, paths, ["bicycle"], 0.1)) > among_all


def test_one_bad_file_does_not_lose_a_list(nano, scenes, tmp_path, capsys):
    (tmp_path / "empty.png").write_bytes(b"")
    paths = [tmp_path / "empty.png", scenes / "images/val-1.png", tmp_path / "gone.png"]
    first, second, third = mpi.detect(nano, paths, CLASSES)
    assert first is third is None and len(second.boxes) and "gone.png" in capsys.readouterr().out
    with pytest.raises(InputError, match="empty.png"):
        mpi.detect(nano, paths[0], CLASSES)
