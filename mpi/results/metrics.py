"""The paper's metrics: COCO's average precision, by SODA-D's size bands."""

from typing import Any

import numpy as np
from pycocotools.mask import iou

from mpi.data.coco import Dataset, Photo
from mpi.data.protocol import OURS, Protocol
from mpi.results.boxes import Detections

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


def score(data: Dataset, found: list[Detections], protocol: Protocol = OURS) -> dict[str, Any]:
    """In percent; None where there is no true box."""
    labels = range(len(data.classes))
    ap = np.stack([class_ap(data, found, label, protocol) for label in labels])

    def mean(x: np.ndarray) -> float | None:
        return None if np.isnan(x).all() else 100 * float(np.nanmean(x))

    small, every_size = ap[:, 0], ap[:, -1]  # (classes, IoU thresholds) each
    return {
        "mAP": mean(small),
        "mAP50": mean(small[:, 0]),
        "mAP75": mean(small[:, 5]),
        **{band: mean(ap[:, i]) for i, band in enumerate(BANDS)},
        "per_class": dict(zip(data.classes, map(mean, small), strict=True)),
        "per_class_all_sizes": dict(zip(data.classes, map(mean, every_size), strict=True)),
    }


def class_ap(data: Dataset, found: list[Detections], label: int, protocol: Protocol) -> np.ndarray:
    """(bands, IoU thresholds), with NaN in a band that has no true box."""
    pairs = zip(data.photos, found, strict=True)
    scores, verdicts, wanted = zip(*(judge(*pair, label, protocol) for pair in pairs), strict=True)
    order, totals = np.argsort(-np.concatenate(scores), kind="stable"), np.sum(wanted, axis=0)
    ranked = np.concatenate(verdicts, axis=2)
    ap = np.full(ranked.shape[:2], np.nan)
    for band, threshold in np.ndindex(ap.shape):
        if totals[band]:
            row = ranked[band, threshold, order]
            ap[band, threshold] = average_precision(row[row != NEUTRAL] == RIGHT, totals[band])
    return ap


def average_precision(right: np.ndarray, objects: int) -> float:
    """From whether each detection is right, best score first."""
    hits = right.cumsum()
    recall, precision = hits / objects, hits / np.arange(1, len(hits) + 1)
    best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
    return np.append(best_from_here, 0)[recall.searchsorted(RECALLS)].mean()  # 0 if never reached


def judge(photo: Photo, found: Detections, label: int, protocol: Protocol) -> list[np.ndarray]:
    """For one photo and class: the N detections' scores, their verdicts (bands, IoU thresholds, N)
    and the number of objects to be found in each band."""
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
    return [scores, verdicts, counted.sum(1)]


def in_bands(areas: np.ndarray) -> np.ndarray:
    return np.array([(low <= areas) & (areas <= high) for low, high in BANDS.values()])


def xywh(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


def table(runs: dict[str, dict[str, Any]]) -> str:
    """One column for each run. With two, the second's losses are marked."""

    def line(name: str, sizes: tuple[float, float], values: list[float | None]) -> str:
        low, high = sizes
        band = f"{low}-{high}" if high < np.inf else f"over {low}" if low else "all"
        cells = "".join(f"{'n/a' if x is None else f'{x:.1f}':>11}" for x in values)
        worse = round(values[-1] or 0, 1) < round(values[0] or 0, 1)
        return f"{name:<18}{band:>11}{cells}{'  worse' * worse}"

    scores = list(runs.values())
    lines = [f"{'':<18}{'area, px^2':>11}" + "".join(f"{name:>11}" for name in runs)]
    lines += [line(name, sizes, [s[name] for s in scores]) for name, sizes in COLUMNS.items()]
    for name in scores[0]["per_class"]:
        values = [s["per_class_all_sizes"][name] for s in scores]
        lines.append(line(f"  {repr(name)[1:-1]}", BANDS["coco_mAP"], values))
    return "\n".join(lines)
