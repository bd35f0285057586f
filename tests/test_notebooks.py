"""The course runs, its exercises can be solved, and what is stored with it is whole."""

import os
import re
import shutil
import sys
from itertools import pairwise
from unittest import mock

import nbformat
import pytest
from helpers import ROOT
from nbclient import NotebookClient
from test_extending import add_a_point
from wrong_answers import SLIPS, WRONG

import mpi

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
CODE = re.compile(r"```python\n(.*?)```", re.DOTALL)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def pictures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


def is_check(cell):
    return "check" in cell.metadata.get("tags", [])


def answers(path, cells):
    """For each exercise, a wrong answer and the solution."""
    if path.stem == "assignment":
        solutions = re.findall(CODE, (path.parent / "solutions/assignment.md").read_text("utf-8"))
        return [(x.replace(*slip), x) for x, slip in zip(solutions, SLIPS, strict=True)]
    folded = [re.findall(CODE, below.source)[0] for x, below in pairwise(cells) if is_check(x)]
    return list(zip(WRONG[path.stem[0]], folded, strict=True))


def with_answers(path, cells):
    """After each check, each answer and the same check again."""
    pairs = iter(answers(path, cells))
    for cell in cells:
        yield cell
        for answer in next(pairs) if is_check(cell) else []:
            yield nbformat.v4.new_code_cell(answer)
            yield nbformat.v4.new_code_cell(cell.source, metadata=cell.metadata)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_offline_and_its_solutions_pass(path, monkeypatch, tmp_path):
    """In a copy of the package with a student's 27th point, which must break nothing."""
    add_a_point(tmp_path)
    shutil.copytree(path.parent, tmp_path / "notebooks")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    notebook = nbformat.read(path, as_version=4)
    stored = pictures(notebook)
    last = nbformat.v4.new_code_cell("import mpi; assert len(mpi.POINTS) == 27")
    notebook.cells = [*with_answers(path, notebook.cells), last]
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path / "notebooks"}}).execute()

    said = [cell.outputs[-1].text[:7] for cell in notebook.cells if is_check(cell)]
    assert said and said == ["Not yet", "Not yet", "Correct"] * (len(said) // 3)
    assert pictures(notebook) == stored
    assert path.stat().st_size < 1_500_000


def test_all_26_points_are_shown():
    stored = [output for path in NOTEBOOKS for output in outputs(nbformat.read(path, 4))]
    text = "\n".join(output.get("data", {}).get("text/markdown", "") for output in stored)
    assert sorted(re.findall(r"Tuned alone, `(\S+)`", text)) == sorted(mpi.POINTS)
    assert tuple(re.findall(r"^\| \d+ \| \[`(\S+)`\]", text, re.MULTILINE)) == mpi.POINTS
    for file, number in re.findall(r"\(\.\./(mpi/\S+)#L(\d+)\)", text):  # as the table was stored
        assert "# MPI" in (ROOT / file).read_text("utf-8").splitlines()[int(number) - 1]


def test_the_first_cell_sets_up_colab(tmp_path, monkeypatch):
    [setup] = {nbformat.read(path, 4).cells[0].source for path in NOTEBOOKS}
    (tmp_path / "mpi-tuning/notebooks").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    with mock.patch("subprocess.run") as run:
        exec(setup, {})
        assert not run.called
        monkeypatch.setitem(sys.modules, "google.colab", mock.Mock())
        exec(setup, {"input": lambda question: "address"})
    clone, install = (call.args[0] for call in run.call_args_list)
    assert "address" in clone and "install" in install and os.getcwd().endswith("notebooks")


def test_any_point_is_shown_at_full_size(stand_in, scenes, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "notebooks")
    monkeypatch.setattr("matplotlib.pyplot.show", lambda: None)
    from walkthrough import show_point

    model = mpi.load(stand_in("t", "hub"))
    show_point(model, scenes / "images/val-1.png", ["people"], "decoder.3.image")
    assert "h is (21324, 256), and this model adds no p here" in capsys.readouterr().out
