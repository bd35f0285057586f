"""The course runs, and what is stored with it is whole."""

import os
import re

import nbformat
import pytest
from helpers import ROOT
from nbclient import NotebookClient

import mpi

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def pictures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_offline_and_draws_what_is_stored(path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    notebook = nbformat.read(path, as_version=4)
    stored = pictures(notebook)
    NotebookClient(notebook, resources={"metadata": {"path": path.parent}}).execute()
    assert pictures(notebook) == stored > 0
    assert path.stat().st_size < 1_500_000


def test_all_26_points_are_shown_with_the_line_that_is_in_the_source():
    stored = [output for path in NOTEBOOKS for output in outputs(nbformat.read(path, 4))]
    text = "".join(output.get("data", {}).get("text/markdown", "") for output in stored)
    shown = re.findall(r"\*\*\d+\. (\S+)\*\* is added in `(\S+)`:\n```python\n(.*# MPI)\n", text)
    assert tuple(name for name, _, _ in shown) == mpi.POINTS
    assert all(line in (ROOT / file).read_text() for _, file, line in shown)
