"""The paper's metrics: COCO's average precision, by SODA-D's size bands."""

from typing import Any, NamedTuple

import numpy as np
from pycocotools.mask import iou

from mpi.data.coco import Dataset, Photo
from mpi.data.protocol import OURS, Protocol
from mpi.errors import printable
from mpi.results.boxes import Detections, one_each

RIGHT, WRONG, NEUTRAL = 1, 0, -1
IOUS, RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)
BANDS = {  # areas in px², both ends included
    "mAP": (0, 1024),
    "mAP_eS": (0, 144),
    "mAP_rS": (144, 400),
    "mAP_gS": (400, 1024),
    "mAP_N": (1024, 2000),
    "mAP_large": (2000, np.inf),
    "coco_mAP": (0, np.inf),
}
COLUMNS = dict.fromkeys(["mAP", "mAP50", "mAP75"], BANDS["mAP"]) | BANDS
COLUMNS["coco_mAP50"] = BANDS["coco_mAP"]


def score(data: Dataset, found: list[Detections], protocol: Protocol = OURS) -> dict[str, Any]:
    """In percent; None where there is no true box."""
    classes = [score_class(data, found, label, protocol) for label in range(len(data.classes))]
    ap = np.stack([ap for ap, _ in classes])

    def mean(x: np.ndarray) -> float | None:
        return None if np.isnan(x).all() else 100 * float(np.nanmean(x))

    small, every_size = ap[:, 0], ap[:, -1]  # (classes, IoU thresholds) each
    return {
        "mAP": mean(small),
        "mAP50": mean(small[:, 0]),
        "mAP75": mean(small[:, 5]),
        **{band: mean(ap[:, i]) for i, band in enumerate(BANDS)},
        "coco_mAP50": mean(every_size[:, 0]),
        "per_class": dict(zip(data.classes, map(mean, small), strict=True)),
        "per_class_all_sizes": dict(zip(data.classes, map(mean, every_size), strict=True)),
        "best_f1": dict(zip(data.classes, (best for _, best in classes), strict=True)),
    }


def score_class(
    data: Dataset, found: list[Detections], label: int, protocol: Protocol
) -> tuple[np.ndarray, dict[str, float]]:
    """AP, as (bands, IoU thresholds) with NaN in a band that has no true box, and the best F1."""
    judged = [judge(*pair, label, protocol) for pair in zip(data.photos, found, strict=True)]
    scores = np.concatenate([x.scores for x in judged])
    verdicts = np.concatenate([x.verdicts for x in judged], axis=2)
    order, totals = np.argsort(-scores, kind="stable"), np.sum([x.objects for x in judged], axis=0)
    ap = np.full(verdicts.shape[:2], np.nan)
    for band, threshold in np.ndindex(ap.shape):
        if totals[band]:
            row = verdicts[band, threshold, order]
            ap[band, threshold] = average_precision(row[row != NEUTRAL] == RIGHT, totals[band])
    order = order[verdicts[-1, 0, order] != NEUTRAL]  # all sizes, at IoU 0.5
    return ap, best_f1(scores[order], verdicts[-1, 0, order] == RIGHT, totals[-1])


def best_f1(scores: np.ndarray, right: np.ndarray, objects: int) -> dict[str, float]:
    """The threshold at which precision and recall have their highest harmonic mean, if any."""
    if not right.any():
        return {}
    hits, kept = right.cumsum(), np.arange(1, len(right) + 1)
    can_cut = np.append(scores[1:] < scores[:-1], True)  # no threshold parts equal scores
    n = (can_cut * hits / (kept + objects)).argmax()
    precision, recall = 100 * hits[n] / kept[n], 100 * hits[n] / objects
    return {"precision": float(precision), "recall": float(recall), "threshold": float(scores[n])}


def average_precision(right: np.ndarray, objects: int) -> float:
    """From whether each detection is right, best score first."""
    hits = right.cumsum()
    recall, precision = hits / objects, hits / np.arange(1, len(hits) + 1)
    best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
    return np.append(best_from_here, 0)[recall.searchsorted(RECALLS)].mean()  # 0 if never reached


class Judged(NamedTuple):
    scores: np.ndarray  # (N,): of the detections, best first
    verdicts: np.ndarray  # (bands, IoU thresholds, N)
    objects: np.ndarray  # (bands,): how many are to be found
    missed: np.ndarray  # which of the photo's boxes nothing finds at IoU 0.5


def judge(photo: Photo, found: Detections, label: int, protocol: Protocol) -> Judged:
    """One photo's detections of one class."""
    found = found.take(found.labels == label)
    order = np.argsort(-found.scores.numpy(), kind="stable")[: protocol.most_per_class]
    boxes, scores = xywh(found.boxes.double().numpy()[order]), found.scores.numpy()[order]

    own = (photo.labels == label) | ((photo.labels < 0) & protocol.crowds)
    counted = in_bands(photo.areas[own]) & ~photo.ignored[own]  # (bands, true boxes)
    crowd = photo.ignored[own] & protocol.crowds
    overlaps = np.reshape(iou(boxes, xywh(photo.boxes[own]), crowd), (len(boxes), len(crowd)))

    # A detection that finds nothing is wrong, in the bands that its own size lies in.
    verdicts = np.where(in_bands(boxes[:, 2] * boxes[:, 3]), WRONG, NEUTRAL).astype(np.int8)
    verdicts = verdicts[:, None].repeat(len(IOUS), axis=1)
    free = np.ones((len(BANDS), len(IOUS), len(crowd)), bool)
    for n in np.flatnonzero((overlaps >= IOUS[0]).any(1)):
        # It takes the free true box that it overlaps most, a counted one if it can. Of equals,
        # COCO takes the last.
        near = np.flatnonzero(overlaps[n] >= IOUS[0])[::-1]
        possible = free[..., near] & (overlaps[n, near] >= IOUS[:, None])
        merit = possible * overlaps[n, near] * np.where(counted[:, None, near], 4, 1)
        band, threshold = possible.any(2).nonzero()
        taken = near[merit.argmax(2)[band, threshold]]
        verdicts[band, threshold, n] = np.where(counted[band, taken], RIGHT, NEUTRAL)
        free[band, threshold, taken] = crowd[taken]  # a crowd excuses any number of detections
    return Judged(scores, verdicts, counted.sum(1), np.flatnonzero(own)[(free[:, 0] & counted)[-1]])


def errors(photo: Photo, found: Detections, threshold: float) -> tuple[list[int], int]:
    """As a user sees them at this threshold: the boxes missed, and the number of false ones."""
    found = one_each(found.take(found.scores >= threshold))
    labels = {*photo.labels[~photo.ignored].tolist(), *found.labels.tolist()}
    judged = [judge(photo, found, label, OURS) for label in sorted(labels)]
    false = sum(int((x.verdicts[-1, 0] == WRONG).sum()) for x in judged)
    return [i for x in judged for i in x.missed.tolist()], false


def in_bands(areas: np.ndarray) -> np.ndarray:
    return np.array([(low <= areas) & (areas <= high) for low, high in BANDS.values()])


def xywh(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


def table(runs: dict[str, dict[str, Any]]) -> str:
    """A column for each run, with the last one's losses marked. A class's name ends its line, where
    no length or script can bend the columns."""

    def cells(values: list[Any], form: str = ".1f") -> str:
        return "".join(f"{'n/a' if x is None else format(x, form):>11}" for x in values)

    def mark(values: list[float | None]) -> str:
        return "  worse" * (round(values[-1] or 0, 1) < round(values[0] or 0, 1))

    scores, titles = list(runs.values()), cells(list(runs), "")
    lines = [f"{'':<11}{'area, px^2':>11}{titles}"]
    for name, (low, high) in COLUMNS.items():
        band = f"{low}-{high}" if high < np.inf else f"over {low}" if low else "all"
        values = [s[name] for s in scores]
        lines.append(f"{name:<11}{band:>11}{cells(values)}{mark(values)}")

    lines += ["", f"Each class's AP at all sizes, and the best F1 of {list(runs)[-1]} at IoU 0.5"]
    lines.append(titles + cells(["precision", "recall", "threshold"], ""))
    for name, best in scores[-1]["best_f1"].items():
        values = [s["per_class_all_sizes"][name] for s in scores]
        cut = cells([best.get("precision"), best.get("recall")]) + cells(
            [best.get("threshold")], ".2f"
        )
        lines.append(f"{cells(values)}{cut}  {printable(name)}{mark(values)}")
    return "\n".join(lines)
