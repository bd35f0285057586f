import json
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import ROOT, evaluate, read_json, write_coco
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mpi.data.coco import read_coco
from mpi.gdino.heads import Detections
from mpi.results.metrics import errors
from mpi.results.rows import read_results
from mpi.run.report import score_lines
from mpi.run.scoring import assess
from mpi.settings import OURS

SODA = ROOT / "tests/reference/soda_eval"


def scored(folder, truth, found, **options):
    """Both have a list of rows for each image; a detection's ends in its score."""
    data = read_coco(write_coco(folder / "truth.json", truth, (400, 400), **options))
    rows = [
        {"image_id": id, "category_id": label, "bbox": box, "score": confidence}
        for id, own in enumerate(found)
        for label, *box, confidence in own
    ]
    (folder / "found.json").write_text(json.dumps(rows))
    found = read_results(folder / "found.json", data, data.photos)
    return assess(data, found, found, None, OURS).scores


def test_the_official_evaluator(tmp_path, capsys):
    evaluate(
        "--paper",
        annotations=SODA / "ground_truth.json",
        detections=SODA / "detections.json",
        out=tmp_path,
    )
    ours, theirs = read_json(tmp_path / "metrics.json"), read_json(SODA / "expected.json")
    names = {"mAP": "AP", "mAP50": "AP_50", "mAP75": "AP_75", "mAP_N": "AP_Normal"}
    for name, official in (names | {f"mAP_{b}": f"AP_{b}" for b in ("eS", "rS", "gS")}).items():
        assert ours[name] / 100 == pytest.approx(theirs["metrics"][official], abs=1e-9)
    per_class = {name: x and x / 100 for name, x in ours["per_class"].items()}
    assert per_class == pytest.approx(theirs["per_class_AP_max_dets_100"], abs=1e-9)
    assert "SODA-D's protocol" in capsys.readouterr().out


@given(st.integers(0, 10_000))
def test_stock_pycocotools_agrees(tmp_path_factory, seed):
    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("coco")
    boxes = np.dstack([rng.uniform(0, 100, (3, 8, 2)), rng.uniform(5, 45, (3, 8, 2))])
    boxes[0, 0, 2:] = 10  # so that the small band is never empty
    truth = [
        [
            (i % 2, *box, {"id": 8 * n + i + 1, "area": box[2] * box[3], "iscrowd": int(i == 7)})
            for i, box in enumerate(own)
        ]
        for n, own in enumerate(boxes.tolist())
    ]
    near = np.tile(boxes, (1, 3, 1)) + rng.uniform(-3, 3, (3, 24, 4))
    found = [
        [(i % 2, *box, round(rng.random(), 1)) for i, box in enumerate(own)]
        for own in near.tolist()
    ]
    ours = scored(folder, truth, found, classes="ab")

    coco = COCO(folder / "truth.json")
    coco.dataset["info"] = {}
    stock = COCOeval(coco, coco.loadRes(read_json(folder / "found.json")), "bbox")
    stock.evaluate(), stock.accumulate(), stock.summarize()
    assert [ours["coco_mAP"], ours["mAP"]] == pytest.approx(100 * stock.stats[[0, 3]], abs=1e-9)


def test_no_cap_on_a_dense_scene(tmp_path):
    boxes = [(0, x, y, 10, 10) for x in range(0, 400, 11) for y in range(0, 400, 11)][:1100]
    assert scored(tmp_path, [boxes], [[(*box, 0.9) for box in boxes]])["mAP"] == pytest.approx(100)


def test_no_detections_score_0_and_an_empty_band_has_no_score(tmp_path):
    metrics = scored(tmp_path, [[(0, 5, 5, 12, 12)], []], [[], []])
    assert [metrics[f"mAP_{band}"] for band in ("eS", "rS", "gS")] == [0, 0, None]
    assert ["mAP_gS", "400-1024", "n/a"] in map(str.split, score_lines({"run": metrics}))


def test_a_detection_in_an_empty_image_counts_against(tmp_path):
    box = (0, 5, 5, 10, 10)
    assert scored(tmp_path, [[box], []], [[(*box, 0.5)], [(*box, 0.9)]])["mAP"] == pytest.approx(50)


@pytest.mark.parametrize("region", [(0, 100, 100, 99, 99, {"iscrowd": 1}), (1, 100, 100, 99, 99)])
def test_detections_in_a_region_are_not_held_against(tmp_path, region):
    found = [(0, 110, 110, 9, 9, 0.9), (0, 150, 150, 9, 9, 0.9), (0, 5, 5, 10, 10, 0.5)]
    metrics = scored(tmp_path, [[region, (0, 5, 5, 10, 10)]], [found], classes=["car", "ignore"])
    assert metrics["mAP"] == pytest.approx(100)


def test_the_table_marks_what_got_worse(tmp_path):
    small, large = (0, 5, 5, 10, 10), (0, 50, 50, 90, 90)
    before, after = (scored(tmp_path, [[small, large]], [[(*box, 1)]]) for box in (large, small))
    marked = [line.split()[0] for line in score_lines({"a": before, "b": after}) if "worse" in line]
    assert marked == ["mAP_large"]


def test_the_best_f1_by_hand(tmp_path):
    truth = [(0, 20 * i, 5, 10, 10) for i in range(4)]
    false = (0, 5, 200, 10, 10)
    found = [(*truth[0], 0.9), (*false, 0.8), (*truth[1], 0.7), (*truth[2], 0.5)]
    found += [(0, 20 * i, 300, 10, 10, 0.5) for i in range(5)]  # no threshold leaves just these out
    best = scored(tmp_path, [truth], [found])["best_f1"]["car"]
    assert best == pytest.approx(
        {"boxes": 4, "precision": 200 / 3, "recall": 50, "threshold": 0.51}
    )


@pytest.mark.parametrize(("boxes", "threshold", "precision"), [(19, 0.3, 50), (20, 0.51, 100)])
def test_a_threshold_is_chosen_only_from_enough_boxes(tmp_path, boxes, threshold, precision):
    truth = [(0, 20 * i, 5, 10, 10) for i in range(boxes)]
    found = [(*box, 0.9) for box in truth] + [(0, x, 99, 10, 10, 0.5) for _, x, *_ in truth]
    counted = {"boxes": boxes, "precision": precision, "recall": 100, "threshold": threshold}
    assert scored(tmp_path, [truth], [found])["detected"]["car"] == counted


def test_all_sizes_come_first_except_in_the_papers_table(tmp_path):
    runs = {"run": scored(tmp_path, [[(0, 5, 5, 12, 12)]], [[]])}
    ours, papers = (score_lines(runs, paper)[1].split()[0] for paper in (False, True))
    assert (ours, papers) == ("coco_mAP", "mAP")


def test_any_name_keeps_the_columns_straight(tmp_path):
    names, boxes = ["a", "b" * 80, "车辆"], [(i, 20 * i, 5, 10, 10) for i in range(3)]
    metrics = scored(tmp_path, [boxes], [[(*box, 0.5) for box in boxes]], classes=names)
    lines = score_lines({"run": metrics})[-3:]
    assert len({line.removesuffix(name) for line, name in zip(lines, names, strict=True)}) == 1


def test_the_pictures_are_of_the_images_with_most_errors(tmp_path):
    boxes = [(0, 20 * i, 5, 10, 10) for i in range(3)]
    file = write_coco(tmp_path / "a.json", [boxes[:1], boxes[:2], [], boxes, boxes[:1]])
    data = read_coco(file)
    first = Detections(torch.tensor([[0.0, 5, 10, 15]]), torch.ones(1), torch.zeros(1).long())
    assert [errors(photo, first) for photo in data.photos[1:4]] == [
        ([1], 0),
        ([], 1),
        ([1, 2], 0),
    ]
    with (
        mock.patch("mpi.results.detection.Seen.objects", return_value=first),
        mock.patch("mpi.run.report.draw_detections") as draw,
    ):
        evaluate(annotations=file, images=tmp_path, weights="nano", out=tmp_path / "out")
    assert [call.args[-1].id for call in draw.call_args_list] == [3, 1, 2]
