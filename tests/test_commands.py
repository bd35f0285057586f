"""train.py and eval.py, as a user meets them."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from unittest import mock

import pytest
import torch
from helpers import (
    CLASSES,
    ROOT,
    as_flags,
    evaluate,
    log_of,
    losses,
    read_json,
    relative_error,
    train,
    train_only,
    write_coco,
)
from PIL import Image
from safetensors.torch import load_file
from torchvision.ops import box_iou

import mpi
from mpi.data.images import read_image
from mpi.data.scenes import write_scenes
from mpi.data.splits import read_split
from mpi.data.tiles import Tiling

METRICS = {"mAP", "mAP50", "mAP75", "mAP_eS", "mAP_rS", "mAP_gS", "mAP_N", "coco_mAP", "per_class"}


def python(*flags, **named):
    command = [sys.executable, *as_flags(*flags, **named)]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


def test_what_a_run_leaves(run):
    metrics = read_json(run / "metrics.json")
    assert metrics.keys() & metrics["zero_shot"].keys() >= METRICS
    assert metrics["trainable_parameters"] == 33_720
    start, *log = log_of(run)
    assert start.keys() == {"step", "val_coco_mAP"}
    assert [entry["step"] for entry in log] == [1, 2, 3, 4, 5, 6]
    assert log[0].keys() == {"step", "loss", "lr", "seconds"} and "val_coco_mAP" in log[-1]
    assert log[3]["lr"] == pytest.approx(log[0]["lr"] / 2)  # half way down the cosine
    assert all(Image.open(run / f"{name}.png").width for name in ("loss", "batch", "detections-1"))
    assert read_json(run / "settings.json")["batch_size"] == 3
    assert metrics["step"] == mpi.load(tuned=run).tuning.step == 6


def test_the_demo_raises_the_score(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mpi.data.splits.DEMO", {"train": 60, "val": 20})
    train(max_steps=40)
    metrics, log = read_json(tmp_path / "runs/demo/metrics.json"), log_of(tmp_path / "runs/demo")
    assert log[1]["lr"] < log[2]["lr"] < log[3]["lr"] < log[4]["lr"] > log[5]["lr"]  # the warm-up
    assert metrics["mAP"] > metrics["zero_shot"]["mAP"] >= 10
    assert "33,720 trainable of 2,121,408 parameters" in capsys.readouterr().out


def test_the_table_counts_what_detect_returns(tmp_path):
    data, run = write_scenes(tmp_path / "data", {"train": 4, "val": 20}), tmp_path / "run"
    train(data=data, weights="nano", tile=128, max_steps=2, batch_size=2, out=run)
    table, model = read_json(run / "metrics.json")["detected"], mpi.load(tuned=run)
    assert model.tuning.thresholds == [x["threshold"] for x in table.values()]
    assert len(set(model.tuning.thresholds)) > 2

    photos = read_split(data, "val").photos
    found = mpi.detect(model, [photo.path for photo in photos])
    for label, name in enumerate(CLASSES):
        hits = reported = boxes = 0
        for photo, own in zip(photos, found, strict=True):
            true = torch.tensor(photo.boxes[photo.labels == label])
            hits += int((box_iou(true, own.boxes[own.labels == label]) >= 0.5).any(1).sum())
            reported, boxes = reported + int((own.labels == label).sum()), boxes + len(true)
        counted = [boxes, 100 * hits / reported if reported else None, 100 * hits / boxes]
        assert [table[name][x] for x in ("boxes", "precision", "recall")] == pytest.approx(counted)

    evaluate(data=data, tuned=run, out=tmp_path / "again")
    assert read_json(tmp_path / "again/metrics.json")["detected"] == table
    evaluate("--images", *[x.path for x in photos], tuned=run, pictures=0, out=tmp_path / "json")
    assert len(read_json(tmp_path / "json/detections.json")) == sum(len(x.scores) for x in found)
    assert not list(tmp_path.glob("json/*.png"))
    given = mpi.detect(model, photos[0].path, threshold=0.5).scores
    assert given.min() >= 0.5 > found[0].scores.min()


def test_eval_repeats_a_runs_scores(run, scenes, tmp_path):
    then = read_json(run / "metrics.json")
    assert python("eval.py", data=scenes, tuned=run, out=tmp_path / "tuned").returncode == 0
    untuned = mpi.load("nano")
    mpi.adapt(untuned, read_split(scenes, "train"))
    mpi.save(untuned, tmp_path / "step-0")
    evaluate(data=scenes, tuned=tmp_path / "step-0", out=tmp_path / "base")
    evaluate(
        annotations=scenes / "val.json", detections=run / "detections.json", out=tmp_path / "file"
    )
    assert read_json(tmp_path / "base/metrics.json") == then["zero_shot"]
    for name in ("tuned", "file"):
        assert read_json(tmp_path / name / "metrics.json")["per_class"] == pytest.approx(
            then["per_class"]
        )


def test_a_seeded_subset_decodes_each_image_once(scenes, tmp_path):
    chosen = []
    for i, seed in enumerate([0, 0, 1]):
        with (
            mock.patch("eval.write_report"),
            mock.patch("mpi.data.images.read_image", side_effect=read_image) as read,
        ):
            evaluate(
                data=scenes,
                split="train",
                weights="nano",
                subset=3,
                seed=seed,
                out=tmp_path / str(i),
            )
        chosen.append(Counter(call.args[0] for call in read.call_args_list))
    assert list(chosen[0].values()) == [1, 1, 1] and chosen[0] == chosen[1] != chosen[2]


def test_unlabelled_files_and_folders(run, scenes, tmp_path):
    for name in ("a/x.png", "a/b/x.png", "y.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(scenes / "images/val-1.png", tmp_path / name)
    evaluate("--images", tmp_path / "a", tmp_path / "y.png", tuned=run, out=tmp_path / "tuned")
    rows = read_json(tmp_path / "tuned/detections.json")
    assert len({row["image_id"] for row in rows}) == len(list(tmp_path.glob("tuned/*.png"))) == 3
    assert {row["category_id"] for row in rows} <= set(CLASSES)
    evaluate(
        images=tmp_path / "y.png",
        weights="nano",
        classes="zebra, traffic light",
        threshold=0.999,
        out=tmp_path / "none",
    )
    assert read_json(tmp_path / "none/detections.json") == []


def test_names_stay_text_and_nothing_is_written_outside(tmp_path):
    classes = [r"$\frac{$", "../../up", "_hidden"]
    file = write_coco(
        tmp_path / "data/a.json", [[(i, 30 * i, 9, 9, 9) for i in range(3)]], classes=classes
    )
    coco = read_json(file)
    coco["images"][0]["file_name"] = "../data/../data/a-0.png"
    file.write_text(json.dumps(coco))
    before, out = set(tmp_path.rglob("*")), tmp_path / "out"
    evaluate(annotations=file, images=file.parent, weights="nano", threshold=1e-9, out=out)
    assert {path.parent for path in set(tmp_path.rglob("*")) - before - {out}} == {out}
    assert list(read_json(out / "metrics.json")["per_class"]) == classes


def test_truncated_labels_give_one_line(scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    (data / "train.json").write_bytes((data / "train.json").read_bytes()[:900])
    with pytest.raises(SystemExit, match="^error: cannot read .*train.json[^\n]*$"):
        train(data=data, weights="nano", epochs=1, out=tmp_path / "out")


@pytest.mark.parametrize("flags", [["--threshold", "30"], ["--seed", "9" * 30], ["--seed", "-1"]])
def test_absurd_numbers_are_refused_while_parsing(flags):
    with pytest.raises(SystemExit, match=f"^error: {flags[0]}[^\n]*$"):
        evaluate(*flags)


@pytest.mark.parametrize("script", ["train.py", "eval.py"])
def test_help_and_a_mistyped_flag(script):
    assert "--weights" in python(script, "--help").stdout
    result = python(script, "--wieghts")
    assert result.returncode == 2 and len(result.stderr.splitlines()) == 1


def test_the_plain_switch_runs_every_plain_form(scenes, run, tmp_path, monkeypatch):
    monkeypatch.setenv("MPI_PLAIN", "1")
    for name in ("enhancer.fast_attend", "deformable.fast_sample", "fast.kernels.PIECE"):
        monkeypatch.setattr(f"mpi.gdino.{name}", None)
    train_only(data=scenes, weights="nano", max_steps=6, batch_size=3, out=tmp_path)
    assert losses(tmp_path)[0] == pytest.approx(losses(run)[0], rel=1e-4)


@pytest.mark.parametrize("trouble", ["Ctrl-C", "damaged", "Latin-1"])
def test_what_was_found_is_written_whatever_happens(run, scenes, tmp_path, trouble):
    (photos := tmp_path / "photos").mkdir()
    for name in ("a.png", "b.png", os.fsdecode(b"\xe9.png") if trouble == "Latin-1" else "c.png"):
        shutil.copy(scenes / "images/val-1.png", photos / name)
    if trouble == "damaged":
        (photos / "b.png").write_bytes(b"")
    events = [None, KeyboardInterrupt] if trouble == "Ctrl-C" else None
    with mock.patch("eval.draw_detections", side_effect=events), suppress(SystemExit):
        evaluate(images=photos, tuned=run, out=tmp_path / "out")
    found = {row["image_id"] for row in read_json(tmp_path / "out/detections.json")}
    assert len(found) == (3 if trouble == "Latin-1" else 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"points": "encoder"}, "unknown point 'encoder'"),
        ({"weights": "tiny.pth"}, "no weights at tiny.pth"),
        ({"heads": 10**9}, "--heads: .* 256"),
        ({"classes": "zebra"}, "no class 'zebra', only people"),
        ({"overlap": 128}, "less than --tile"),
        ({"enlarge": 99}, "from 65 to 4096"),
        ({"data": "nowhere"}, "nowhere"),
        ({"method": "lora", "points": "input"}, "--points does nothing for lora"),
        ({"method": "bias", "heads": 3}, "--heads does nothing for bias"),
        ({"rank": 3}, "--rank does nothing for mpi"),
    ],
)
def test_bad_values_give_one_line(scenes, tmp_path, flags, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}[^\n]*$"):
        train(**{"data": scenes, "weights": "nano", "out": tmp_path} | flags)


@pytest.mark.parametrize(
    ("error", "out_of_memory"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), True),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate"), True),
        (MemoryError(), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
    ],
)
def test_only_running_out_of_memory_is_called_so(scenes, tmp_path, error, out_of_memory):
    wanted = (SystemExit, "lower --micro-batch") if out_of_memory else (RuntimeError, "illegal")
    with (
        mock.patch("train.parts", side_effect=error),
        pytest.raises(wanted[0], match=wanted[1]),
    ):
        train(data=scenes, weights="nano", out=tmp_path)


def test_the_micro_batch_changes_no_loss(scenes, run, tmp_path):
    train_only(data=scenes, weights="nano", max_steps=6, batch_size=3, micro_batch=2, out=tmp_path)
    assert losses(tmp_path)[:2] == pytest.approx(losses(run)[:2], rel=1e-4)


def test_two_processes_equal_one(scenes, tmp_path):
    """Batches of 3 and 3 validation images, so that the shares are unequal."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    torchrun += ["--nproc-per-node=2"]
    flags = {"data": scenes, "weights": "nano", "max_steps": 3, "batch_size": 3, "micro_batch": 1}
    one, two, scored = (tmp_path / name for name in ("one", "two", "scored"))
    for result in [
        python("train.py", **flags, out=one),
        python(*torchrun, "train.py", **flags, out=two),
        python(*torchrun, "eval.py", data=scenes, tuned=one, micro_batch=1, out=scored),
    ]:
        assert result.returncode == 0, result.stderr
    # By norm, since Adam turns a gradient that is only rounding noise into a whole step.
    states = [load_file(x / "state.safetensors") for x in (one, two)]
    for kind in ("weight", "bias", "mixer", "exp_avg", "exp_avg_sq"):
        joined = [
            torch.cat([s[k].flatten() for k in sorted(s) if k.endswith(kind)]) for s in states
        ]
        assert relative_error(*joined) < 1e-4
    assert read_json(two / "metrics.json")["per_class"] == pytest.approx(
        read_json(one / "metrics.json")["per_class"]
    )
    assert read_json(scored / "detections.json") == read_json(one / "detections.json")


def test_the_paper_protocol_on_soda_ds_layout(tmp_path, capsys):
    rows = [(0, 700, 100, 20, 20), (9, 100, 100, 200, 200, {"ignore": 1})]
    for split in ("train", "val"):
        write_coco(
            tmp_path / f"Annotations/{split}.json",
            [rows, []],
            (800, 600),
            [*CLASSES, "ignore"],
            tmp_path / "Images",
        )
    out = tmp_path / "out"
    train("--paper", data=tmp_path, weights="nano", max_steps=1, out=out)
    tuning = mpi.load(tuned=out).tuning
    assert tuning.tiling == Tiling((800, 800), (1200, 1200), 150, paper=True)
    assert tuning.classes == CLASSES and log_of(out)[1]["lr"] == 1e-4
    assert {row["image_id"] for row in read_json(out / "detections.json")} == {0}
    assert "SODA-D's protocol" in capsys.readouterr().out
