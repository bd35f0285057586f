"""The paper's metrics: COCO's average precision, by SODA-D's size bands."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from pycocotools.mask import iou

from mpi.data.dataset import Dataset, Photo
from mpi.gdino.heads import Detections
from mpi.settings import OURS, Protocol

RIGHT, WRONG, NEUTRAL = 1, 0, -1
IOUS, RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)
# Areas in px², both ends included: small objects, SODA-D's four bands, large objects, and all
BANDS = [(0, 1024), (0, 144), (144, 400), (400, 1024), (1024, 2000), (2000, np.inf), (0, np.inf)]
COLUMNS: dict[str, Any] = {  # each score's band, and which of IOUS it takes: ... for all
    "mAP": (0, ...),
    "mAP50": (0, 0),
    "mAP75": (0, 5),
    **{f"mAP_{name}": (i, ...) for i, name in enumerate(["eS", "rS", "gS", "N", "large"], 1)},
    "coco_mAP": (-1, ...),
    "coco_mAP50": (-1, 0),
}


class Scored(NamedTuple):
    data: Dataset
    ranked: list[Detections]  # each photo's (box, class) pairs, down to low scores, for AP
    reported: list[Detections]  # and its objects, as `mpi.detect` returns them
    thresholds: list[float]  # of each class, at which those were reported
    scores: dict[str, Any]


def score(data: Dataset, found: list[Detections], protocol: Protocol = OURS) -> dict[str, Any]:
    """In percent; None where there is no true box."""
    ap = np.full((len(data.classes), len(BANDS), len(IOUS)), np.nan)
    for label, (_, verdicts, totals) in enumerate(pool(data, found, protocol)):
        for band, threshold in product(np.flatnonzero(totals), range(len(IOUS))):
            row = verdicts[band, threshold]
            ap[label, band, threshold] = average_precision(row[row != NEUTRAL] > 0, totals[band])

    def mean(x: np.ndarray) -> float | None:
        return None if np.isnan(x).all() else 100 * float(np.nanmean(x))

    return {
        **{name: mean(ap[:, band, ious]) for name, (band, ious) in COLUMNS.items()},
        "per_class": dict(zip(data.classes, map(mean, ap[:, 0]), strict=True)),
        "per_class_all_sizes": dict(zip(data.classes, map(mean, ap[:, -1]), strict=True)),
    }


def count(data: Dataset, objects: list[Detections], choices: list[list[float]]) -> dict[str, dict]:
    """For each class, at the first of its choices of threshold where precision and recall have
    their highest harmonic mean, F1. These are of all sizes, at IoU 0.5."""
    counted = {}
    for label, (scores, verdicts, totals) in enumerate(pool(data, objects, OURS)):
        ends = np.searchsorted(-scores, -np.array(choices[label], scores.dtype), side="right")
        right, judged = verdicts[-1, 0] == RIGHT, verdicts[-1, 0] != NEUTRAL
        hits, kept = (np.append(0, x.cumsum())[ends] for x in (right, judged))
        n = (hits / (kept + totals[-1]).clip(1)).argmax()
        counted[data.classes[label]] = {
            "boxes": int(totals[-1]),
            "precision": 100 * float(hits[n] / kept[n]) if kept[n] else None,
            "recall": 100 * float(hits[n] / totals[-1]) if totals[-1] else None,
            "threshold": choices[label][n],
        }
    return counted


def pool(data: Dataset, found: list[Detections], protocol: Protocol) -> Iterator[tuple]:
    """For each class: all photos' scores, best first, their verdicts, and each band's boxes."""
    present = defaultdict(list)
    for photo, own in zip(data.photos, found, strict=True):
        for label in {*photo.labels.tolist(), *own.labels.unique().tolist()}:
            present[label].append((photo, own))
    for label in range(len(data.classes)):
        pairs = present[label] or [(data.photos[0], found[0])]
        judged = [judge(*pair, label, protocol) for pair in pairs]
        scores, verdicts, counted, _ = (np.concatenate(x, -1) for x in zip(*judged, strict=True))
        order = np.argsort(-scores, kind="stable")
        yield scores[order], verdicts[..., order], counted.sum(1)


def average_precision(right: np.ndarray, objects: int) -> float:
    """From whether each detection is right, best score first."""
    hits = right.cumsum()
    recall, precision = hits / objects, hits / np.arange(1, len(hits) + 1)
    best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
    return np.append(best_from_here, 0)[recall.searchsorted(RECALLS)].mean()  # 0 if never reached


def judge(photo: Photo, found: Detections, label: int, protocol: Protocol) -> tuple:
    """One photo's N detections of one class: their scores, best first, their verdicts (bands, IoUs,
    N), which true boxes are to be found (bands, true boxes), and those that are missed."""
    found = found.take(found.labels == label)
    order = np.argsort(-found.scores.numpy(), kind="stable")[: protocol.most_per_class]
    boxes, scores = xywh(found.boxes.double().numpy()[order]), found.scores.numpy()[order]

    low, high = np.array(BANDS).T[..., None]  # (bands, 1) each
    own = (photo.labels == label) | ((photo.labels < 0) & protocol.crowds)
    counted = ((low <= photo.areas) & (photo.areas <= high) & ~photo.ignored)[:, own]
    crowd = photo.ignored[own] & protocol.crowds

    # A detection that finds nothing is wrong, in the bands that its own size lies in.
    inside = (low <= boxes[:, 2:].prod(1)) & (boxes[:, 2:].prod(1) <= high)  # (bands, N)
    verdicts = np.where(inside, WRONG, NEUTRAL).astype(np.int8)[:, None].repeat(len(IOUS), axis=1)
    free = np.ones((len(BANDS), len(IOUS), len(crowd)), bool)
    for n, overlaps in overlapping(boxes, xywh(photo.boxes[own]), crowd):
        # It takes the free true box that it overlaps most, a counted one if it can. Of equals,
        # COCO takes the last.
        near = np.flatnonzero(overlaps >= IOUS[0])[::-1]
        possible = free[..., near] & (overlaps[near] >= IOUS[:, None])
        merit = possible * overlaps[near] * np.where(counted[:, None, near], 4, 1)
        band, threshold = possible.any(2).nonzero()
        taken = near[merit.argmax(2)[band, threshold]]
        verdicts[band, threshold, n] = np.where(counted[band, taken], RIGHT, NEUTRAL)
        free[band, threshold, taken] = crowd[taken]  # a crowd excuses any number of detections
    return scores, verdicts, counted, np.flatnonzero(own)[(free[:, 0] & counted)[-1]]


def overlapping(boxes: np.ndarray, true: np.ndarray, crowd: np.ndarray) -> Iterator[tuple]:
    """Each box that may find a true one, with its IoUs. A dense scene's would not fit at once."""
    for start in range(0, len(boxes) * bool(len(true)), 256):
        overlaps = iou(boxes[start : start + 256], true, crowd)
        yield from ((start + n, overlaps[n]) for n in np.flatnonzero((overlaps >= IOUS[0]).any(1)))


def errors(photo: Photo, found: Detections) -> tuple[list[int], int]:
    """The boxes missed, and the number of false ones."""
    labels = {*photo.labels[~photo.ignored].tolist(), *found.labels.tolist()}
    judged = [judge(photo, found, label, OURS) for label in sorted(labels)]
    false = sum(int((verdicts[-1, 0] == WRONG).sum()) for _, verdicts, _, _ in judged)
    return [i for *_, missed in judged for i in missed.tolist()], false


def xywh(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
