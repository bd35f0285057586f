"""The paper's metrics: COCO's average precision, by SODA-D's size bands."""

import io
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from pycocotools.cocoeval import COCOeval
from pycocotools.mask import iou
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from mpi.boxes import Detections
from mpi.data.coco import Dataset, Photo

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


def score(data: Dataset, found: list[Detections], paper: bool = False) -> dict[str, Any]:
    """In percent; None where there is no true box."""
    each = [precisions(data.photos, found, label, paper) for label in range(len(data.classes))]
    precision = np.stack(each)  # (classes, IoU thresholds, recalls, bands)

    def mean(x: np.ndarray) -> float | None:
        return 100 * float(x[x >= 0].mean()) if (x >= 0).any() else None

    small = precision[..., 0]
    metrics: dict[str, Any] = {
        "mAP": mean(small),
        "mAP50": mean(small[:, 0]),
        "mAP75": mean(small[:, 5]),
    }
    metrics |= {band: mean(precision[..., i]) for i, band in enumerate(BANDS)}
    metrics["per_class"] = dict(zip(data.classes, map(mean, small), strict=True))
    metrics["per_class_all_sizes"] = dict(
        zip(data.classes, map(mean, precision[..., -1]), strict=True)
    )
    return metrics


def precisions(photos: list[Photo], found: list[Detections], label: int, paper: bool) -> np.ndarray:
    """One class's precision: (IoU thresholds, recalls, bands), or -1 in an empty band."""
    coco = COCOeval(iouType="bbox")
    limit = 100 if paper else 10**9  # per image and class
    coco.params.imgIds, coco.params.catIds = list(range(len(photos))), [0]
    coco.params.maxDets, coco.params.areaRng = [limit], list(BANDS.values())
    results = [
        match(coco, true_boxes(photo, label, paper), d.take(d.labels == label), limit)
        for photo, d in zip(photos, found, strict=True)
    ]
    coco.evalImgs = [result[band] for band in range(len(BANDS)) for result in results]
    coco._paramsEval = coco.params
    with redirect_stdout(io.StringIO()):
        coco.accumulate()
    return coco.eval["precision"][:, :, 0, :, 0]


def true_boxes(photo: Photo, label: int, paper: bool) -> list[dict[str, Any]]:
    """A region without a class excuses detections of any class, except in SODA-D's protocol."""
    wanted = (photo.labels == label) | ((photo.labels < 0) & (not paper))
    rows = zip(xywh(photo.boxes[wanted]), photo.areas[wanted], photo.ignored[wanted], strict=True)
    return [  # ids start at 1, because pycocotools takes a match with id 0 for a miss
        {"id": id, "bbox": box, "area": area, "ignore": ignored, "iscrowd": ignored and not paper}
        for id, (box, area, ignored) in enumerate(rows, 1)
    ]


def match(
    coco: COCOeval, truth: list[dict[str, Any]], found: Detections, limit: int
) -> list[dict[str, Any]]:
    """pycocotools' matches for one image and class, in each band.

    It tries every pair in Python, so it gets only small groups of boxes that could match. The other
    detections, nearly all, are misses, or neutral if their own size is outside the band.
    """
    order = np.argsort(-found.scores.numpy(), kind="stable")[:limit]
    boxes, scores = xywh(found.boxes.double().numpy()[order]), found.scores.numpy()[order]
    areas = boxes[:, 2] * boxes[:, 3]
    results: list[dict[str, Any]] = []
    for low, high in BANDS.values():
        neutral = np.tile((areas < low) | (areas > high), (10, 1))  # (IoU thresholds, detections)
        matched = np.zeros_like(neutral)
        results.append(
            {"dtScores": scores, "dtMatches": matched, "dtIgnore": neutral, "gtIgnore": []}
        )
    if not truth:
        return results

    overlaps = iou(boxes, np.array([t["bbox"] for t in truth]), [t["iscrowd"] for t in truth])
    overlaps = np.reshape(overlaps, (len(boxes), len(truth)))
    for near, true in groups(overlaps >= 0.5):
        coco._gts[0, 0], coco.ious[0, 0] = [truth[i] for i in true], overlaps[np.ix_(near, true)]
        coco._dts[0, 0] = [{"id": i + 1, "score": scores[i], "area": areas[i]} for i in near]
        for band, ours in zip(BANDS.values(), results, strict=True):
            theirs = coco.evaluateImg(0, 0, band, limit)
            ours["gtIgnore"].extend(theirs["gtIgnore"])
            for key in ("dtMatches", "dtIgnore"):
                ours[key][:, near] = theirs[key]
    return results


def groups(could_match: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Rows and columns of a (detections, true boxes) table, such that no two groups compete."""
    links = csr_array(could_match)
    # True boxes that share a detection stay together. Eight such sets a group save on calls.
    group = connected_components(links.T @ links)[1] // 8
    for g in np.unique(group):
        true = np.flatnonzero(group == g)
        yield np.flatnonzero(could_match[:, true].any(1)), true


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
