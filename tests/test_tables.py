"""The script behind the paper's tables."""

import shutil
from unittest import mock

import pytest
from helpers import as_flags, evaluate, read_json

from mpi.data.export import find_files
from mpi.errors import NotFinite
from notebooks.experiments import tables


def test_a_table_is_written_resumed_and_never_mixed(scenes, tmp_path, monkeypatch):
    monkeypatch.setitem(tables.TABLES, "I", {"zero-shot": 14.0, "enlarge-only": None})
    flags = {"data": scenes, "out": tmp_path / "out", "weights": "nano", "batch_size": 2}
    flags |= {"split": "val", "seeds": 2, "max_steps": 2, "add": "mpi --heads 3"}
    tables.main(as_flags("I", **flags))
    zero_shot, enlarged, tuned = read_json(tmp_path / "out/table-I.json")
    assert enlarged["scores"]["val"][0]["mAP"] > zero_shot["scores"]["val"][0]["mAP"]
    assert (zero_shot["parameters"], tuned["parameters"]) == (0, 8430)
    assert "| `mpi --heads 3` | 8,430 | 0.02 |" in (tmp_path / "out/table-I.md").read_text("utf-8")
    assert (tmp_path / "out/table-I.png").stat().st_size

    evaluate(data=scenes, tuned=next(tmp_path.glob("out/mpi*/*seed-1")), out=tmp_path / "eval")
    first, second = tuned["scores"]["val"]
    assert first["mAP"] != second["mAP"] and second.pop("seconds") > 0
    assert second == read_json(tmp_path / "eval/metrics.json")

    with mock.patch("mpi.load", side_effect=AssertionError("nothing is left to do")):
        tables.main(as_flags("I", **flags))
    with pytest.raises(SystemExit, match="choose another --out"):
        tables.main(as_flags("I", **flags | {"max_steps": 3}))


def test_zero_shot_is_scored_on_every_seeds_held_out_images(scenes, tmp_path, monkeypatch):
    monkeypatch.setitem(tables.TABLES, "I", {"zero-shot": 14.0})
    data = shutil.copytree(scenes, tmp_path / "data")
    find_files(data)["val"][0].unlink()
    tables.main(as_flags("I", data=data, out=tmp_path, weights="nano", split="val", seeds=2))
    [zero_shot] = read_json(tmp_path / "table-I.json")
    first, second = zero_shot["scores"]["val"]
    assert first["mAP"] != second["mAP"]


@pytest.mark.parametrize("peak", [5e-3 / 16, 5e-3, 2e-2, 2e-2 * 16])
def test_the_sweep_stops_one_step_past_the_peak(peak):
    def run(args, row, rate, seed):
        if rate > 2 * peak and rate > 0.05:
            raise NotFinite("the loss is not finite at step 3")
        return mock.Mock(scores=lambda split: {"mAP": min(rate / peak, peak / rate)})

    with mock.patch.object(tables, "Run", run):
        tried = tables.sweep(None, "mpi")
    assert max(tried, key=tried.get) == peak and {peak / 4, peak * 4} <= tried.keys()
