"""A table's results as JSON, as Markdown, and as plots of score against parameters and time."""

from pathlib import Path
from statistics import mean, stdev
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mpi.files import write_json
from mpi.results.metrics import COLUMNS

Rows = list[dict[str, Any]]


def summary(row: dict[str, Any], split: str, metric: str = "mAP") -> tuple[float, float]:
    """The mean over the seeds, and their standard deviation."""
    values = [scores[metric] or 0.0 for scores in row["scores"][split]]
    return mean(values), stdev(values) if len(values) > 1 else 0.0


def markdown(rows: Rows, columns: dict[str, tuple[str, str]] | None = None) -> str:
    """Each column's (split, metric) by title. By default, the costs and every metric."""
    scores = rows[0]["scores"]
    first, *others = scores
    costs = {"Rate": "rate", "s/step": "seconds"} if columns is None else {}
    if columns is None:
        columns = {m: (first, m) for m in COLUMNS if scores[first][0][m] is not None}
        columns |= {f"{s} {m}": (s, m) for s in others for m in ("mAP", "coco_mAP")}
    lines = [["", "Trained", *costs, *columns, "Paper, on SODA-D"]]
    lines.append(["---"] * len(lines[0]))
    for row in rows:
        cells = [summary(row, *column) for column in columns.values()]
        lines.append(
            [f"`{row['row']}`", f"{row['parameters']:,}"]
            + [f"{row[cost]:.3g}" if row[cost] else "" for cost in costs.values()]
            + [f"{x:.1f} ± {spread:.1f}" if spread else f"{x:.1f}" for x, spread in cells]
            + [str(row["paper"] or "")]
        )
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def plot(rows: Rows, axes: Axes, by_time: bool = False) -> None:
    """Against trainable parameters, or against the seconds that detection takes for an image."""
    split = next(iter(rows[0]["scores"]))
    for i, (row, marker) in enumerate(zip(rows, "osD^v<>" * len(rows), strict=False)):
        x, (y, spread) = row["parameters"], summary(row, split)
        x = min(scores.get("seconds", 0) for scores in row["scores"][split]) if by_time else x
        if x:
            style = {"fmt": marker, "color": f"C{i}", "mfc": "none", "ms": 8}
            axes.errorbar(x, y, spread, label=row["row"], **style)
        else:
            axes.axhline(y, color=f"C{i}", linestyle=":", label=row["row"])
    axes.set(xscale="log", xlabel="trainable parameters", ylabel=f"{split} mAP")
    if by_time:
        axes.set(xscale="linear", xlim=(0, None), xlabel="seconds to detect, for each image")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)


def write_table(rows: Rows, stem: Path) -> None:
    write_json(stem.with_suffix(".json"), rows)
    stem.with_suffix(".md").write_text(markdown(rows), "utf-8")
    figure = Figure(figsize=(8, 7), layout="constrained")
    for axes, by_time in zip(figure.subplots(2), [False, True], strict=True):
        plot(rows, axes, by_time)
    figure.savefig(stem.with_suffix(".png"), dpi=110)
    print(f"\n{markdown(rows)}\nalso in {stem}.md, .json and .png")
