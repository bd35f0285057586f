"""Scoring a model on labelled photos, and choosing the step that a run's tuned file holds."""

from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

from mpi import devices
from mpi.data.dataset import Dataset, Photo
from mpi.data.images import Reader, prefetch
from mpi.detector import Detector
from mpi.errors import InputError, NotFinite
from mpi.results.detection import FLOOR, above, predict, thresholds_for
from mpi.results.metrics import Scored, count, score
from mpi.run.folder import START, STATE
from mpi.run.report import write_report
from mpi.settings import THRESHOLD, Protocol, Settings, TrainSettings
from mpi.weights.tuned import TUNED, load, read_header, save

ENOUGH = 20  # true boxes
CHOICES = sorted((n / 100 for n in range(5, 100)), key=lambda x: abs(x - THRESHOLD))


def score_model(model: Detector, data: Dataset, s: Settings, title: str, p: Any = None) -> Scored:
    """On the photos that can be decoded. A title gives it a bar. A run chooses the thresholds."""
    reader, words = Reader(None if s.protocol.crowds else s.protocol), list(data.wording.values())
    lowest = [min(FLOOR, s.threshold or 1)] * len(words)
    thresholds = None if isinstance(s, TrainSettings) else thresholds_for(model, words, s)

    def find(photos: Any) -> Any:
        images = prefetch(reader.read, photos, s.workers, Photo.weight)
        images = devices.progress(title, images, len(photos), "image")
        for seen in predict(model, images, words, s, p):
            yield photos[seen.number], seen.pairs(), seen.objects(lowest)

    wanted = [photo for photo in data.photos if len(photo.boxes) or not s.protocol.annotated_only]
    found = devices.spread(find, wanted)
    reader.report(len(wanted))
    photos, ranked, objects = map(list, zip(*found, strict=True))
    return assess(replace(data, photos=photos), ranked, objects, thresholds, s.protocol)


def assess(data: Dataset, ranked: list, objects: list, at: Any, rules: Protocol) -> Scored:
    """`at` these thresholds, or else at each class's best, if it has enough boxes to choose."""
    best = count(data, objects, [CHOICES] * len(data.classes))
    at = at or [x["threshold"] if x["boxes"] >= ENOUGH else THRESHOLD for x in best.values()]
    counts = {"best_f1": best, "detected": count(data, objects, [[x] for x in at])}
    reported = [above(found, at) for found in objects]
    return Scored(data, ranked, reported, at, score(data, ranked, rules) | counts)


def validate(model: Detector, subset: Dataset, s: Settings) -> float | None:
    """The model gets the thresholds that suit it now. None if it is ruined, or no photo decodes."""
    with suppress(InputError):
        *_, model.tuning.thresholds, scores = score_model(model, subset, s, "checking")
        return scores["coco_mAP"]
    return None


def conclude(model: Detector, val: Dataset, s: TrainSettings) -> None:
    """A subset can mislead, so its best step, the last and the start meet on all the images."""
    if not s.scoring:
        return save(model, s.out)

    rival = load(s.weights, s.out / START) if s.tuned else load(model.tuning.base)
    rival.tuning, title = model.tuning, "before" if s.tuned else "zero-shot"  # the same tiles
    before = score_model(rival.to(model.device), val, s, title)
    names = (START, TUNED, STATE) if s.protocol.keep_best else (STATE,)
    files = {read_header(s.out / name)["tuning"].step: s.out / name for name in names}
    trials, merits = {}, dict[int, float]()
    for step in sorted(files, reverse=True):
        if step or max(merits.values(), default=-1) < (before.scores["coco_mAP"] or 0):
            with suppress(NotFinite) if step > min(files) else nullcontext():
                rival = load(s.weights, files[step]).to(model.device)
                trials[step] = score_model(rival, val, s, f"step {step}")
                merits[step] = trials[step].scores["coco_mAP"] or 0
    best = max(merits, key=merits.__getitem__)  # the latest of equals
    kept = load(s.weights, files[best])
    kept.tuning.thresholds = trials[best].thresholds
    save(kept, s.out)

    rivals = {f"step {step}": trials[step] for step in sorted(trials) if step != best}
    more = {title.replace("-", "_"): before.scores, "step": best}
    more["trainable_parameters"] = sum(x.numel() for x in model.trained().values())
    write_report(s, {title: before, **rivals, "tuned": trials[best]}, more, s.out)
