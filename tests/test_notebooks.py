"""The course runs, its exercises can be solved, and what is stored with it is whole."""

import os
import re
import shutil

import nbformat
import pytest
from helpers import ROOT
from nbclient import NotebookClient
from test_extending import add_a_point

import mpi

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def pictures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


def is_check(cell):
    return "check" in cell.metadata.get("tags", [])


def with_solutions(cells):
    """After each check, the solution that is folded below it, and the same check again."""
    for cell, below in zip(cells, [*cells[1:], None], strict=True):
        yield cell
        if is_check(cell):
            [solution] = re.findall(r"```python\n(.*?)```", below.source, re.DOTALL)
            yield nbformat.v4.new_code_cell(solution)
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
    notebook.cells = [*with_solutions(notebook.cells), last]
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path / "notebooks"}}).execute()

    said = [cell.outputs[-1].text[:7] for cell in notebook.cells if is_check(cell)]
    assert said and said == ["Not yet", "Correct"] * (len(said) // 2)
    assert pictures(notebook) == stored > 0
    assert path.stat().st_size < 1_500_000


def test_all_26_points_are_shown():
    stored = [output for path in NOTEBOOKS for output in outputs(nbformat.read(path, 4))]
    text = "\n".join(output.get("data", {}).get("text/markdown", "") for output in stored)
    assert tuple(re.findall(r"^\| `(\S+)` \| Zero-shot", text, re.MULTILINE)) == mpi.POINTS
