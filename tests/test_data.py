"""Annotation files and folder layouts, as tools write them."""

import json
import math
import re

import numpy as np
import pytest
from helpers import ROOT, evaluate, labelled, read_json, train, write_coco

from mpi.data.coco import read_coco
from mpi.data.images import read_image
from mpi.data.splits import read_split
from mpi.errors import InputError
from mpi.settings import TrainSettings

VARIANTS = ROOT / "tests/reference/coco_variants"
EXPECTED = read_json(VARIANTS / "variants.json")
BOX = (0, 10, 10, 20, 20)


def objects(data):
    return [
        (data.classes[label], box.tolist())
        for photo in data.photos
        for label, box in zip(
            photo.labels[~photo.ignored], photo.boxes[~photo.ignored], strict=True
        )
    ]


@pytest.fixture(scope="module")
def clean_run(tmp_path_factory):
    return train_on_variant("clean", tmp_path_factory.mktemp("clean"))


def train_on_variant(name, out):
    file, images = (
        VARIANTS / name / "annotations.json",
        VARIANTS / name / EXPECTED[name]["image_root"],
    )
    flags = {"weights": "nano", "max_steps": 1, "heads": 1, "out": out}
    train(annotations=file, val_annotations=file, images=images, **flags)
    return out


@pytest.mark.parametrize(
    "name", [name for name in EXPECTED if EXPECTED[name]["outcome"] != "error"]
)
def test_variant_is_the_same_as_clean(name, clean_run, tmp_path):
    file = VARIANTS / name / "annotations.json"
    clean = labelled(VARIANTS / "clean/annotations.json", VARIANTS / "clean/images")
    data = labelled(file, VARIANTS / name / EXPECTED[name]["image_root"])
    assert (data.classes, objects(data)) == (clean.classes, objects(clean))
    for photo, same in zip(data.photos, clean.photos, strict=True):
        assert np.array_equal(read_image(photo.path), read_image(same.path))
    assert objects(read_split(file.parent, "val")) == objects(read_split(VARIANTS / "clean", "val"))

    out = train_on_variant(name, tmp_path / "run")
    if name != "visdrone_ignored_regions":  # whose region is painted over in training
        assert read_json(out / "metrics.json") == read_json(clean_run / "metrics.json")
    ids = {image["id"] for image in read_json(file)["images"]}
    assert {row["image_id"] for row in read_json(out / "detections.json")} == ids

    (tmp_path / "perfect.json").write_text(
        json.dumps([row | {"score": 1} for row in read_json(file)["annotations"]])
    )
    evaluate(annotations=file, detections=tmp_path / "perfect.json", out=tmp_path / "score")
    metrics = read_json(tmp_path / "score/metrics.json")
    assert [v for k, v in metrics.items() if "mAP" in k] == pytest.approx([100] * 10)


@pytest.mark.parametrize(
    "name", [name for name in EXPECTED if EXPECTED[name]["outcome"] == "error"]
)
def test_variant_is_refused(name, tmp_path):
    with pytest.raises(SystemExit) as stop:
        train_on_variant(name, tmp_path)
    assert all(re.search(pattern, str(stop.value)) for pattern in EXPECTED[name]["error_matches"])


LAYOUTS = {  # the annotation file and the images' folder
    "SODA-D": ("Annotations/{}.json", "Images", "val"),
    "COCO 2017": ("annotations/instances_{}2017.json", "{}2017", "val"),
    "COCO 2017 in images": ("annotations/instances_{}2017.json", "images/{}2017", "val"),
    "Roboflow": ("{}/_annotations.coco.json", "{}", "valid"),
    "CVAT": ("annotations/instances_{}.json", "images/{}", "Validation"),
    "FiftyOne": ("{}/labels.json", "{}/data", "validation"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_splits_are_found(layout, tmp_path):
    file, images, val = LAYOUTS[layout]
    for split, count in [("train", 3), (val, 2), ("test", 1)]:
        write_coco(
            tmp_path / file.format(split), [[BOX]] * count, images=tmp_path / images.format(split)
        )
    (tmp_path / file.format("train")).with_name("captions_train2017.json").write_text(
        '{"images": []}'
    )
    assert [len(read_split(tmp_path, s).photos) for s in ("train", "val", "test")] == [3, 2, 1]


@pytest.mark.parametrize(
    ("file", "images"),
    [
        ("result.json", "images"),
        ("annotations/instances_default.json", "images/default"),
        ("labels.json", "data"),
    ],
    ids=["Label Studio", "CVAT", "FiftyOne"],
)
def test_without_a_validation_split_a_fifth_is_held_out_by_seed(file, images, tmp_path):
    write_coco(tmp_path / file, [[BOX]] * 20, images=tmp_path / images)
    (tmp_path / "notes.json").write_text('{"categories": []}')

    def ids(split, seed):
        return [photo.id for photo in read_split(tmp_path, split, TrainSettings(seed=seed)).photos]

    assert sorted(ids("train", 0) + ids("val", 0)) == list(range(20))
    assert ids("val", 0) == ids("val", 0) != ids("val", 1)
    assert "4 of 20 images are held out" in read_split(tmp_path, "val").notes[-1]


def test_classes_are_matched_by_name(scenes, run, tmp_path):
    coco = read_json(scenes / "val.json")
    coco["categories"] = [c | {"id": 9 - c["id"]} for c in reversed(coco["categories"])]
    coco["annotations"] = [a | {"category_id": 9 - a["category_id"]} for a in coco["annotations"]]
    (tmp_path / "val.json").write_text(json.dumps(coco))
    evaluate(
        annotations=tmp_path / "val.json", images=scenes / "images", tuned=run, out=tmp_path / "out"
    )
    now, then = (read_json(folder / "metrics.json") for folder in (tmp_path / "out", run))
    assert now["mAP"] > 10 and now["per_class"] == pytest.approx(then["per_class"])


def test_bad_boxes_are_counted(tmp_path):
    bad = [
        (0, 5, 5, 0, 9),
        (0, 5, 5, 9, 0),
        (0, 200, 5, 9, 9),
        (0, math.nan, 5, 9, 9),
        (0, 5, 5, math.inf, 9),
    ]
    data = labelled(write_coco(tmp_path / "a.json", [[BOX, *bad]]))
    assert objects(data) == [("car", [10, 10, 30, 30])]
    assert [note.split(" as ")[1] for note in data.notes[1:]] == [
        "empty: 2",
        "outside the image: 1",
        "not finite: 2",
    ]


def test_missing_images_are_named(tmp_path):
    file = write_coco(tmp_path / "a.json", [[BOX]] * 3)
    (tmp_path / "a-1.png").unlink()
    with pytest.raises(InputError, match="1 of 3 images are missing .* a-1.png"):
        labelled(file)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings(tmp_path, encoding):
    file = write_coco(tmp_path / "a.json", [[BOX]], classes=["vélo"])
    file.write_text(json.dumps(read_json(file), ensure_ascii=False), encoding)
    assert read_coco(file).classes == ["vélo"]


@pytest.mark.parametrize("width", [math.nan, "n/a", "128.0", None])
def test_a_width_that_is_no_plain_number(tmp_path, width):
    file = write_coco(tmp_path / "a.json", [[BOX]])
    file.write_text(file.read_text().replace('"width": 128', f'"width": {json.dumps(width)}'))
    assert labelled(file).photos[0].size == (128, 128)


@pytest.mark.parametrize("name", [None, " "])
def test_a_category_without_a_name(tmp_path, name):
    with pytest.raises(InputError, match="category 1 has no name"):
        read_coco(write_coco(tmp_path / "a.json", [[BOX]], classes=["car", name]))
