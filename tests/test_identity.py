"""A held-out set never has a photo that the model was trained on."""

import json
import random
import shutil

import pytest
from helpers import ROOT, evaluate, read_json, train_only, write_coco
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import mpi
from mpi.data.splits import read_split, training_splits
from mpi.errors import InputError
from mpi.settings import EvalSettings, TrainSettings

BOX = (0, 1, 1, 5, 5)
CHANGES = {  # of a file's name, and whether its bytes change too
    "none": ("{}.png", False),
    "moved and saved again": ("upload/{}.JPG", True),
    "augmented": ("{}_png.rf.0a1b2c.jpg", True),
    "renamed": ("8f3a-{}.png", False),
}


def export(folder, numbers, name="{}.png", saved_again=False):
    """Photo number n has the id n, and a colour of its own."""
    coco = read_json(write_coco(folder / "a.json", [[]], (8, 8), pictures=False))
    coco["images"] = [{"id": n, "file_name": name.format(n)} for n in numbers]
    coco["annotations"] = [{"image_id": n, "category_id": 0, "bbox": BOX[1:]} for n in numbers]
    for n in numbers:
        (path := folder / name.format(n)).parent.mkdir(exist_ok=True)
        Image.new("RGB", (8, 8), (n % 256, n // 256, 0)).save(path, "BMP" if saved_again else "PNG")
    (folder / "a.json").write_text(json.dumps(coco))
    return folder


def ids(data):
    return {photo.id for photo in data.photos}


def tune(model, folder, seed=0):
    train, val = training_splits(TrainSettings(data=folder, seed=seed), model.tuning)
    mpi.adapt(model, train)
    return ids(train), ids(val)


@settings(max_examples=15)
@given(st.integers(0, 999), st.sampled_from(list(CHANGES)))
def test_through_any_chain_and_change_of_the_export(tmp_path_factory, seed, last_change):
    rng, model, trained = random.Random(seed), mpi.load("nano"), set()
    for link, change in enumerate(["none", "none", last_change]):
        numbers = [*rng.sample(range(30), 20), 100 + link]
        folder = export(tmp_path_factory.mktemp("export"), numbers, *CHANGES[change])
        train, val = tune(model, folder, seed + link)
        assert train | val == set(numbers) and 1 <= len(val) <= 4
        assert not val & (trained := trained | train)
    last = export(tmp_path_factory.mktemp("last"), [*numbers, 200], *CHANGES[last_change])
    assert ids(read_split(last, "val", EvalSettings(), model.tuning)) == {*numbers, 200} - trained


def test_augmented_copies_are_on_one_side():
    data = ROOT / "tests/reference/user_inputs/augmented_copies/data"
    for seed in range(5):
        train, val = training_splits(TrainSettings(data=data, seed=seed))
        one, other = ({x.name.split(".rf.")[0] for x in part.photos} for part in (train, val))
        assert one and other and not one & other


def test_the_same_file_under_two_names_is_on_one_side(tmp_path):
    export(tmp_path, range(20))
    for n in range(10):
        shutil.copy(tmp_path / f"{n}.png", tmp_path / f"{n + 10}.png")
    for seed in range(5):
        train, val = training_splits(TrainSettings(data=tmp_path, seed=seed))
        assert not {n % 10 for n in ids(train)} & {n % 10 for n in ids(val)}


def test_at_most_1000_are_held_out_however_few_came_before(tmp_path, nano):
    tune(nano, export(tmp_path / "few", range(10)))
    assert len(tune(nano, export(tmp_path / "many", range(6000)))[1]) == 1000


def test_a_run_does_not_hold_out_trained_photos_for_want_of_others(tmp_path, nano):
    train, _ = tune(nano, export(tmp_path / "all", range(10)))
    with pytest.raises(InputError, match="new to the model.*--val-annotations"):
        tune(nano, export(tmp_path / "trained", train))


def test_a_given_set_is_scored_whole_and_its_title_counts_trained_photos(tmp_path, capsys):
    data, run = export(tmp_path / "data", range(10)), tmp_path / "run"
    train_only(data=data, weights="nano", max_steps=1, batch_size=1, out=run)
    copies = export(tmp_path / "copies", range(12), *CHANGES["augmented"])
    others = export(tmp_path / "others", range(20, 25))
    for flags, title in [
        ({"annotations": data / "a.json", "images": data}, "(8 of 10 images were trained on), 10"),
        ({"annotations": copies / "a.json", "images": copies}, "(8 of 12 images may be copies"),
        ({"data": copies}, "a.json (held out), 4 images"),
        ({"data": others}, "a.json, 5 images"),
    ]:
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        evaluate(tuned=run, out=tmp_path / "out", **flags)
        assert title in capsys.readouterr().out


def test_other_photos_under_the_same_names_are_not_called_held_out(tmp_path, nano):
    train, _ = tune(nano, export(tmp_path / "first", range(10)))
    other = export(tmp_path / "other", train, saved_again=True)
    _, val = training_splits(TrainSettings(data=other), nano.tuning)
    assert "1 of 1 images may be copies" in val.name and "held out" not in val.name
