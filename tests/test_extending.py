"""The page "Change the code", from its own code blocks."""

import ast
import re
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
from helpers import (
    CLASSES,
    ROOT,
    close,
    evaluate,
    read_json,
    stopped_after,
    train,
    train_only,
    wake,
)

import mpi
from mpi.files import read_tensors
from mpi.methods.table import METHODS, Method

PAGE = (ROOT / "docs/change-the-code.md").read_text()
PLUS, NAME, METHOD = re.findall(r"```diff\n(.*?)```", PAGE, re.DOTALL)
LOOP, FEATURES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def side(diff, sign):
    return "\n".join(line[1:] for line in diff.splitlines() if line[0] == sign)


def add_a_point(folder):
    """A copy of the code, with the page's two edits."""
    shutil.copytree(ROOT / "mpi", folder / "mpi")
    shutil.copy(ROOT / "train.py", folder)
    for diff, file in [(PLUS, folder / "mpi/gdino/model.py"), (NAME, folder / "mpi/mhp.py")]:
        file.write_text(file.read_text().replace(side(diff, "-"), side(diff, "+")))


def test_a_27th_point_is_trained_by_default(scenes, run, tmp_path):
    add_a_point(tmp_path)
    program = (
        "import sys, mpi, train\n"
        "flags = ['--data', sys.argv[1], *'--weights nano --max-steps 2 --out out'.split()]\n"
        "train.main(flags, scoring=False)\n"
        "print(len(mpi.load(tuned='out').mhp.points), len(mpi.load(tuned=sys.argv[2]).mhp.points))"
    )
    said = subprocess.check_output([sys.executable, "-c", program, scenes, run], cwd=tmp_path)
    assert said.split()[-2:] == [b"27", b"26"]
    assert read_tensors(tmp_path / "out/state.safetensors", moments=True)["mhp.mixer/exp_avg"][
        26
    ].all()


@pytest.mark.parametrize(
    ("points", "error", "odd"),
    [(mpi.POINTS[:-1], KeyError, mpi.POINTS[-1]), ((*mpi.POINTS, "more"), RuntimeError, "more")],
)
def test_half_a_point_is_an_error(scenes, tmp_path, monkeypatch, points, error, odd):
    for module in ("mpi.mhp", "mpi.detector"):
        monkeypatch.setattr(f"{module}.POINTS", points)
    monkeypatch.setitem(mpi.mhp.GROUPS, "all", points)
    monkeypatch.setitem(mpi.mhp.GROUPS, "image", set(points) - set(mpi.mhp.GROUPS["text"]))
    with pytest.raises(error, match=odd):
        train(data=scenes, weights="nano", batch_size=1, out=tmp_path)


def test_a_new_method_trains_saves_reloads_and_resumes(scenes, tmp_path, nano, monkeypatch):
    [(name, method)] = eval(side(METHOD, "+").split("=", 1)[1] + "}", {"Method": Method}).items()
    monkeypatch.setitem(METHODS, name, method)
    flags = {"data": scenes, "weights": "nano", "method": name, "max_steps": 3, "batch_size": 2}
    train_only(**flags, out=tmp_path / "whole")

    with stopped_after(1):
        train_only(**flags, out=tmp_path / "stopped")
    train_only("--resume", out=tmp_path / "stopped")

    whole, resumed = (mpi.load(tuned=tmp_path / x).state_dict() for x in ("whole", "stopped"))
    torch.testing.assert_close(whole, resumed, rtol=0, atol=0)
    moved = {name for name, x in nano.state_dict().items() if not torch.equal(x, whole[name])}
    assert len(moved) == 2 * (6 * 6 + 6 * 4 + 1) and all("norm" in name for name in moved)


def test_a_plain_loop_gives_a_file_that_eval_takes(scenes, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(scenes, "my-export")
    exec(LOOP, {})
    evaluate(data="my-export", tuned="runs/mine", out="scored")
    zero_shot = read_json(run / "metrics.json")["zero_shot"]["mAP"]
    assert 10 < read_json(tmp_path / "scored/metrics.json")["mAP"] != zero_shot
    assert len(LOOP.split("\n\n")[-1].splitlines()) <= 15


def test_features_and_a_p_of_some_points():
    exec(FEATURES, names := {})
    model, pixels, prompt, h = (names[name] for name in ("model", "pixels", "prompt", "h"))
    assert list(h) == ["swin", "decoder.0.text"] and h["decoder.0.text"].shape == (1, 6, 64)
    assert torch.equal(h["swin"], model.neck(model.swin(pixels)))
    assert not torch.allclose(names["out"].logits, model(pixels, prompt).logits, atol=0.1)
    with pytest.raises(KeyError, match="enhancer.6.text"):
        model(pixels, prompt, {"enhancer.6.text": 1.0})


def test_features_follow_the_tuned_points_before_them(nano):
    pixels = torch.randn(1, 3, 96, 96)
    before = nano.features(pixels, nano.prompt(CLASSES))
    mpi.adapt(nano, CLASSES, points=["swin"])
    wake(nano.mhp, 0.5)
    after = nano.features(pixels, nano.prompt())
    assert tuple(after) == mpi.POINTS
    close(after["swin"], before["swin"], 0)
    assert (after["enhancer.0.image"] - before["enhancer.0.image"]).abs().max() > 0.1


@pytest.mark.parametrize(
    "where",
    ["mpi.gdino.enhancer.Fusion.__init__", "mpi.mhp.tiny_mlp", "mpi.gdino.heads.Head.boxes"],
)
def test_a_bug_in_the_code_keeps_its_traceback(scenes, run, tmp_path, where):
    with mock.patch(where, side_effect=NameError("widht")), pytest.raises(NameError):
        evaluate(data=scenes, tuned=run, out=tmp_path)


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, path
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_run_one_way():
    order = re.findall(r"^\| `(\w+)(?:/|\.py)` \|", PAGE, re.MULTILINE)
    assert set(order) == {x.stem for x in (ROOT / "mpi").glob("[a-z]*")}
    for file in set((ROOT / "mpi").rglob("*.py")) - {ROOT / "mpi/__init__.py"}:
        part = file.relative_to(ROOT / "mpi").parts[0].removesuffix(".py")
        for name in imports_of(file):
            assert "Namespace" not in name, file
            if name.split(".")[0] == "mpi":
                assert order.index(name.split(".")[1]) <= order.index(part), (file, name)


def test_the_data_imports_no_model():
    names = {name for file in (ROOT / "mpi/data").glob("*.py") for name in imports_of(file)}
    others = {name for name in names if re.match(r"mpi\.(?!data|errors|devices|settings)", name)}
    assert others == {"mpi.loss.matching.Target"}


def test_one_file_knows_of_torchrun_and_imports_stand_at_the_top():
    source = {x: x.read_text() for x in [*ROOT.glob("*.py"), *(ROOT / "mpi").rglob("*.py")]}
    knowing = [x.name for x, text in source.items() if re.search("RANK|WORLD|distributed", text)]
    assert knowing == ["devices.py"]
    assert not any(re.search(r"^ +(from \S+ )?import ", text, re.M) for text in source.values())
