"""Exports, folders and class names as they come, each kind from a generated sample."""

import json
import math
import shutil

import numpy as np
import pytest
from helpers import (
    CLASSES,
    ROOT,
    close,
    evaluate,
    labelled,
    read_json,
    train,
    train_only,
    write_coco,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import mpi
from mpi.data.coco import read_coco
from mpi.data.dataset import in_words, typed_classes
from mpi.data.images import read_image
from mpi.data.splits import read_split, training_splits
from mpi.errors import InputError
from mpi.settings import TrainSettings

SAMPLES = ROOT / "tests/reference/user_inputs"
SHORT = {"weights": "nano", "max_steps": 2, "batch_size": 2}
BOX = (0, 10, 10, 20, 20)


@pytest.mark.parametrize(
    ("sample", "labels", "found"),
    [
        ("rotated_boxes", "annotations/instances_default.json", "exact.json"),
        ("uncertain_flag", "annotations/beach_set_test.json", "sure.json"),
        ("recoverable_boxes", "train.json", "exact.json"),
    ],
)
def test_the_right_boxes_score_100(sample, labels, found, tmp_path):
    labels = SAMPLES / sample / "data" / labels
    evaluate(annotations=labels, detections=SAMPLES / sample / found, out=tmp_path)
    assert read_json(tmp_path / "metrics.json")["mAP"] == pytest.approx(100)


def test_a_rotation_written_as_text_turns_the_box(tmp_path):
    file = write_coco(
        tmp_path / "a.json", [[(0, 40, 44, 30, 8, {"attributes": {"rotation": "90"}})]]
    )
    assert read_coco(file).photos[0].boxes[0] == pytest.approx([51, 33, 59, 63])


@given(st.floats(-720, 720), st.integers(1, 99), st.integers(1, 99))
def test_a_turned_box_becomes_the_one_around_its_corners(tmp_path_factory, degrees, w, h):
    turn = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees)))
    corners = np.array([complex(x, y) * turn for x in (-w / 2, w / 2) for y in (-h / 2, h / 2)])
    wanted = [corners.real.min(), corners.imag.min(), corners.real.max(), corners.imag.max()]
    box = (0, 200 - w / 2, 200 - h / 2, w, h, {"attributes": {"rotation": degrees}})
    file = write_coco(tmp_path_factory.mktemp("turned") / "a.json", [[box]], (400, 400))
    assert read_coco(file).photos[0].boxes[0] - 200 == pytest.approx(wanted, abs=1e-9)


@pytest.mark.parametrize(
    ("sample", "said"),
    [
        ("uncertain_flag", ["data/train\n", "ignore regions from `uncertain`: 2"]),
        ("narrow_16_bit", ["12         14  vehicle: vehicle"]),
        ("split_image_folders", ["images/train\n", "images/val\n"]),
        ("same_image_both_splits", ["2 of 10 images are held out"]),
        ("default_subset_dropped", ["images/Train\n", "not used: ", "instances_default.json"]),
        ("missing_category_id", ["no class or no image: 1"]),
        ("wrapper_folder", ["my-export-v2/dataset/train\n", "my-export-v2/dataset/val\n"]),
        ("respelled_files", ["result.json: 5 images"]),
        ("truncated_jpeg", ["check1.jpg", "1 of 2 images could not be decoded"]),
    ],
)
def test_a_sample_trains_to_the_end_and_says_what_it_did(sample, said, tmp_path, capsys):
    train(data=SAMPLES / sample / "data", out=tmp_path, **SHORT)
    out = capsys.readouterr().out.replace("\\", "/")
    assert all(part in out for part in said) and "mAP" in read_json(tmp_path / "metrics.json")


@pytest.mark.parametrize(
    ("name", "kind", "gain", "offset"),
    [
        ("a.png", np.uint16, 3, 51_300),
        ("a.png", np.uint16, 16, 0),
        ("a.tif", np.int32, 5, -400),
        ("a.tif", np.float32, 0.125, 273),
    ],
)
def test_a_scene_is_the_same_at_any_depth_and_offset(tmp_path, name, kind, gain, offset):
    scene = np.random.default_rng(0).integers(256, size=(200, 200))
    deep = (gain * scene + offset).astype(kind)
    deep[0, :2] = 0, 65_535  # dead pixels
    Image.fromarray(deep).save(tmp_path / name)
    assert np.array_equal(np.asarray(read_image(tmp_path / name))[1:, :, 0], scene[1:])


def test_a_folder_loses_only_what_cannot_be_read(tmp_path, capsys):
    photos = shutil.copytree(SAMPLES / "heic_skipped/photos", tmp_path / "photos")
    (photos / "IMG_0000.jpg").write_bytes(b"")
    shutil.copy(SAMPLES / "large_sign/sign.png", photos)
    evaluate(weights="nano", images=photos, classes="traffic-sign", out=tmp_path / "out")
    said = capsys.readouterr().out
    assert all(x in said for x in ["2 .heic", "convert them", "IMG_0000.jpg", "1 of 3 images"])
    best = max(read_json(tmp_path / "out/detections.json"), key=lambda row: row["score"])
    assert best["image_id"] == str(photos / "sign.png")


def test_eval_takes_the_held_out_files_from_the_tuned_file(tmp_path):
    file = write_coco(tmp_path / "data/a.json", [[BOX]] * 10)
    train_only(data=file.parent, seed=3, out=tmp_path / "run", **SHORT)
    trained = {photo.id for photo in read_split(file.parent, "train", TrainSettings(seed=3)).photos}
    coco = read_json(write_coco(file, [[BOX]] * 25))
    file.write_text(json.dumps(coco | {"images": coco["images"][::-1]}))
    evaluate(data=file.parent, tuned=tmp_path / "run", out=tmp_path / "out")
    scored = {row["image_id"] for row in read_json(tmp_path / "out/detections.json")}
    assert len(trained) == 8 and len(scored) >= 2 and not scored & trained


def two_splits(folder, val_box):
    """Each split has its own pictures, under the same names."""
    for split, box, colour in [("train", BOX, "red"), ("val", val_box, "blue")]:
        write_coco(folder / "a.json", [[box]], images=folder / split).rename(
            folder / f"{split}.json"
        )
        Image.new("RGB", (128, 128), colour).save(folder / split / "a-0.png")
    files = {"annotations": folder / "train.json", "val_annotations": folder / "val.json"}
    return files | {"images": [folder / "train"]}


def test_validation_boxes_are_never_scored_on_training_pictures_of_the_same_names(tmp_path):
    flags = two_splits(tmp_path, (0, 50, 50, 20, 20))
    with pytest.raises(InputError, match="--val-images"):
        training_splits(TrainSettings(**flags))
    for found in [flags | {"val_images": tmp_path / "val"}, {"data": tmp_path}]:
        _, val = training_splits(TrainSettings(**found))
        assert val.photos[0].path.parent.name == "val" and "were trained" not in val.name


def test_given_splits_that_share_files_are_reported(tmp_path):
    two_splits(tmp_path, BOX)
    shutil.copy(tmp_path / "train/a-0.png", tmp_path / "val")
    _, val = training_splits(TrainSettings(data=tmp_path))
    assert "1 of 1 images were trained on" in val.name


def test_a_split_with_a_missing_image_does_not_borrow_another_splits(tmp_path):
    data = shutil.copytree(SAMPLES / "default_subset_dropped/data", tmp_path / "data")
    (data / "images/Test/frame_1.png").unlink()
    with pytest.raises(InputError, match="missing from .*Test: frame_1.png"):
        read_split(data, "test")


def test_two_folders_that_would_do_are_refused_by_name(tmp_path):
    write_coco(tmp_path / "a.json", [[BOX]] * 2, images=tmp_path / "infrared")
    shutil.copytree(tmp_path / "infrared", tmp_path / "visible")
    with pytest.raises(InputError, match="both .*infrared and .*visible"):
        read_split(tmp_path, "train")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("annotations", "annotation", "images, annotations, categories, and are .*annotation$"),
        ("file_name", "filename", "include id, file_name, and are id, filename, width"),
        ("bbox", "box", "bbox, and are image_id, category_id, box"),
    ],
)
def test_other_keys_are_listed_beside_those_needed(tmp_path, old, new, message):
    file = write_coco(tmp_path / "a.json", [[BOX]])
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        labelled(file)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda x, y, w, h: [x, y, x + w, y + h], "two corners"),
        (lambda x, y, w, h: [x / 224, y / 128, w / 224, h / 128], "fractions"),
    ],
)
def test_boxes_in_another_format_are_refused_with_that_cause(scenes, tmp_path, write, cause):
    coco = read_json(scenes / "train.json")
    coco["annotations"] = [row | {"bbox": write(*row["bbox"])} for row in coco["annotations"]]
    (tmp_path / "a.json").write_text(json.dumps(coco))
    with pytest.raises(InputError, match=cause):
        read_coco(tmp_path / "a.json")


def test_large_boxes_that_overrun_a_little_are_no_corners(tmp_path):
    file = write_coco(tmp_path / "a.json", [[(0, 10, 12, 122, 120)]] * 5)
    assert len(read_coco(file).photos) == 5


def test_names_read_as_words(nano):
    names = ["OtherVehicle", "TVMonitor", "smallUAV", "iPhone", "SUVs"]
    assert list(map(in_words, names)) == ["Other Vehicle", "TV Monitor", "small UAV", *names[3:]]
    assert nano.prompt(names[:1]).ids.tolist() == nano.prompt(["other vehicle"]).ids.tolist()


def test_classes_are_chosen_and_reworded_and_the_file_keeps_them(tmp_path, capsys, nano):
    boxes = [(label, 10 + 25 * label, 10, 20, 20) for label in range(4)]
    names = ["Person", "Dog", "OtherVehicle", "TrafficSign"]
    data, run = (
        write_coco(tmp_path / "data/a.json", [boxes] * 5, classes=names).parent,
        tmp_path / "r",
    )
    train(data=data, classes="OtherVehicle=truck, person,TrafficSign", out=run, **SHORT)
    said = capsys.readouterr().out
    assert all(x in said for x in ["Vehicle: truck", "Sign: traffic sign", "left out: Dog"])
    assert {row["category_id"] for row in read_json(run / "detections.json")} == {0, 2, 3}

    model = mpi.load(tuned=run)
    assert (
        model.prompt().ids.tolist() == nano.prompt(["truck", "person", "traffic sign"]).ids.tolist()
    )
    assert list(map(model.tuning.label, ["person", "Truck", "other vehicle", "traffic_sign"])) == [
        1,
        0,
        0,
        2,
    ]

    def scores(**flags):
        evaluate(data=data, out=(out := tmp_path / str(len(flags))), **flags)
        return read_json(out / "metrics.json")["per_class"]

    assert scores(tuned=run) == read_json(run / "metrics.json")["per_class"]
    assert list(scores(weights="nano", classes="Dog=vehicle")) == ["Dog"]
    train_only(data=data, tuned=run, max_steps=1, batch_size=1, out=tmp_path / "further")
    assert mpi.load(tuned=tmp_path / "further").tuning.wording == model.tuning.wording


@pytest.mark.parametrize("split", ["val", "test"])
def test_the_folder_of_one_split_is_scored_whole(run, tmp_path, capsys, split):
    evaluate(tuned=run, data=SAMPLES / "one_split_folder/data/test", split=split, out=tmp_path)
    assert "_annotations.coco.json, 5 images" in capsys.readouterr().out


def test_a_wrappers_name_is_no_split(tmp_path):
    for split, count in [("train", 3), ("valid", 2)]:
        write_coco(tmp_path / f"train-set/a/b/c/d/e/{split}/labels.json", [[BOX]] * count)
    assert [len(read_split(tmp_path, split).photos) for split in ("train", "val")] == [3, 2]


def test_a_class_that_is_mostly_dropped_stops_the_run(tmp_path):
    flags = {"data": SAMPLES / "masks_marked_crowd/data", "out": tmp_path / "run", **SHORT}
    with pytest.raises(SystemExit, match="most boxes of .*`iscrowd`.*--crowds objects"):
        train_only(**flags)
    taught = {}
    for crowds in ("objects", "ignore"):
        data, _ = training_splits(TrainSettings(data=flags["data"], crowds=crowds))
        taught[crowds] = len(set(data.objects()[0]))
    assert taught == {"objects": 3, "ignore": 2}

    boxes = [BOX, (1, 5, 5, 9, 9), (1, 500, 5, 9, 9), (1, 5, 5, 0, 0)]
    flags["data"] = write_coco(tmp_path / "b/a.json", [boxes] * 5, classes=["car", "bus"]).parent
    with pytest.raises(SystemExit, match="'bus' .*outside the image: 5.*empty: 5.*--classes"):
        train_only(**flags, crowds="objects")
    train_only(**flags, classes="car")


@pytest.mark.parametrize(
    "row",
    [
        {"bbox": [4, 5, -3, -2]},
        {"bbox": [4, 3, -3, 2]},
        {"bbox": [], "segmentation": [[1, 3, 2, 3, 2, 4], [3, 4, 4, 4, 4, 5]]},
        {"bbox": [0, 0, 0, 0], "segmentation": [1, 3, 4, 3, 4, 5]},
        {"segmentation": [[1, 3, 4, 3, 4, 5]]},
    ],
)
def test_a_box_is_recovered(tmp_path, row):
    coco = read_json(file := write_coco(tmp_path / "a.json", [[]], (8, 8)))
    file.write_text(json.dumps(coco | {"annotations": [row | {"image_id": 0, "category_id": 0}]}))
    assert read_coco(file).photos[0].boxes.tolist() == [[1, 3, 4, 5]]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("car . traffic light . bus .", ["car", "traffic light", "bus"]),
        ("a car. a bus.", ["a car", "a bus"]),
        ("car.bus", ["car", "bus"]),
        ("car; bus", ["car", "bus"]),
        ("St. Bernard, poodle", ["St. Bernard", "poodle"]),
        ("St. Bernard . poodle .", ["St. Bernard", "poodle"]),
        ("E. coli. 1.5 l bottle", ["E. coli", "1.5 l bottle"]),
        ("misc. vehicle,", ["misc. vehicle"]),
    ],
)
def test_typed_classes(text, names):
    assert list(typed_classes(text)) == names


def test_a_dotted_prompt_finds_what_commas_find(tmp_path, nano):
    photo, names = SAMPLES / "dotted_prompt/street.jpg", ["vehicle", "people", "rider"]
    for out, classes in [("dots", "vehicle . people . rider ."), ("commas", ",".join(names))]:
        evaluate(weights="nano", images=photo, classes=classes, out=tmp_path / out)
    dots, commas = (read_json(tmp_path / out / "detections.json") for out in ("dots", "commas"))
    assert dots and dots == commas
    for classes in ["vehicle. people. rider.", [f"{name}." for name in names]]:
        assert mpi.detect(nano, photo, classes).scores.tolist() == pytest.approx(
            [row["score"] for row in dots]
        )


def test_names_that_bert_cannot_read_need_english_words(tmp_path, nano):
    flags = {"data": SAMPLES / "foreign_names/data", "out": tmp_path, **SHORT}
    with pytest.raises(SystemExit, match='cannot read .* --classes "车辆=WORDS'):
        train_only(**flags)
    train_only(**flags, classes="车辆=vehicle,行人=people,骑手=rider")
    assert mpi.load(tuned=tmp_path).tuning.wording["骑手"] == "rider"
    for name in ("машина", "🚗"):
        with pytest.raises(InputError, match="cannot read"):
            nano.prompt([name])
    assert nano.prompt(["vélo"]).ids.tolist() == nano.prompt(["velo"]).ids.tolist()


def test_a_respelled_name_needs_just_one_match(tmp_path):
    file = write_coco(tmp_path / "a.json", [[BOX]])
    file.write_text(file.read_text().replace("a-0.png", "Sub%20Dir/caf\\u00e9.png"))
    (tmp_path / "sub dir").mkdir()
    path = (tmp_path / "a-0.png").rename(tmp_path / "sub dir/cafe\u0301.PNG")
    assert labelled(file).photos[0].path.samefile(path)
    if not (twin := path.with_name("CAFE\u0301.png")).exists():  # if the file system tells case
        shutil.copy(path, twin)
        with pytest.raises(InputError, match="1 of 1 images are missing"):
            labelled(file)


def test_a_dead_column_changes_no_detection(nano):
    photos = [SAMPLES / f"dead_column/{name}.png" for name in ("dead", "clean")]
    dead, clean = mpi.detect(nano, photos, CLASSES)
    assert len(clean.labels) and dead.labels.tolist() == clean.labels.tolist()
    close(dead.boxes, clean.boxes, 0.5)


@pytest.mark.parametrize(
    ("place", "value"),
    [
        (np.s_[:, 40], 0),
        (np.s_[:, 40:43], 65_535),
        (np.s_[0], 16_383),
        (np.s_[5::20, 7::20], 9_000),
        (np.s_[:, :30], 0),
        (np.s_[:30], -9999.0),
        (np.s_[:30], np.nan),
    ],
)
def test_a_sensors_defects_leave_the_rest_of_the_picture(place, value):
    clean = np.add.outer(np.arange(100) % 7, 3 * abs(np.arange(100) % 50 - 25)) + 7000
    broken, sound = clean.astype(np.float32 if isinstance(value, float) else np.uint16), clean > 0
    broken[place], sound[place] = value, False
    assert np.array_equal(*(np.asarray(read_image(x))[sound] for x in (broken, clean)))


def test_a_tiny_hot_target_is_not_clipped():
    frame = np.random.default_rng(0).integers(7000, 7100, (512, 640)).astype(np.uint16)
    frame[200:203, 300:303] = [[7300], [7400], [7400]]
    assert np.asarray(read_image(frame))[200:202, 301, 0].tolist() == [191, 255]
