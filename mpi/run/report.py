"""What a run tells its user: what it will train on, and then scores, result files and pictures."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL.Image import Image
from tqdm import tqdm

from mpi.data.batches import Batches
from mpi.data.classes import words_of
from mpi.data.coco import Dataset, Photo
from mpi.data.geometry import describe, object_sides
from mpi.data.images import Damaged, affordable, prefetch, read_image
from mpi.data.protocol import Protocol, protocol_for
from mpi.errors import NotFinite, printable
from mpi.gdino.prompt import tokenize
from mpi.methods.tiling import tiling_for
from mpi.methods.tunable import Tunable
from mpi.results.boxes import Detections
from mpi.results.coco import write_results
from mpi.results.detection import find_pairs
from mpi.results.metrics import errors, score, table
from mpi.results.pictures import draw_detections
from mpi.run.flags import Flags
from mpi.system import devices
from mpi.system.files import write_json
from mpi.weights.tuned import read_tuned

EXAMPLES = 3


def introduce(model: Tunable, batches: Batches, out: Path) -> None:
    data = batches.data
    ids, _, _, class_tokens = tokenize(model.tokenizer, list(words_of(data).values()))
    labels = np.concatenate([photo.labels[~photo.ignored] for photo in data.photos])
    sides = np.sqrt(object_sides(data).prod(1))
    devices.say("   boxes  median px  class: its words in the prompt")
    for label, name in enumerate(data.classes):
        own, words = sides[labels == label], model.tokenizer.decode(ids[class_tokens[label] > 0])
        median = f"{np.median(own):.0f}" if len(own) else "n/a"
        devices.say(f"{len(own):>8}{median:>11}  {printable(name)}: {words}")

    trainable = sum(x.numel() for x in model.trained().values())
    total = sum(x.numel() for x in model.parameters())
    devices.say(describe(batches.tiling, data))
    devices.say(f"{trainable:,} trainable of {total:,} parameters")
    devices.say(
        f"{len(batches.tiles)} tiles from {len(data.photos)} images; {model.device}; into {out}"
    )


def describe_step(path: Path) -> str:
    _, t, _ = read_tuned(path)
    chosen = f", chosen as the best on {t.chosen_on}, so its score there is a little optimistic"
    return printable(f"{path} holds step {t.step}{chosen if t.chosen_on else ''}")


def detect_split(
    model: Tunable, data: Dataset, f: Flags, damaged: Damaged, title: str = ""
) -> tuple[Dataset, list[Detections]]:
    """The photos that can be decoded, with detections down to the low scores that AP needs."""
    tiling = tiling_for(model, None, f.tile, f.overlap, f.enlarge, f.paper)
    protocol, photos = tiling.protocol, devices.share(data.photos)

    def read(photo: Photo) -> Image | None:
        image = damaged.read(photo.path)
        return tiling.hide_ignored(image, photo) if image and protocol.hide_in_scoring else image

    images = prefetch(read, photos, affordable(f.workers, [photo.size for photo in photos]))
    images = tqdm(images, title, len(photos), unit="image", disable=devices.RANK > 0 or not title)
    words = list(words_of(data).values())
    results = find_pairs(
        model, filter(None, images), words, tiling, None, f.micro_batch, f.precision
    )
    try:
        own, ruined = iter(list(results)), None
    except NotFinite as error:
        ruined = error
    for ruin in filter(None, devices.gather(ruined)):  # in every process, or the others would wait
        raise ruin
    found = devices.join([None if photo.path in damaged else next(own) for photo in photos])
    for i, photo in enumerate(data.photos):
        if found[i] and protocol.annotated_only and not len(photo.boxes):
            found[i] = found[i].take(found[i].scores < 0)
    readable = [photo for photo, x in zip(data.photos, found, strict=True) if x]
    return replace(data, photos=readable), list(filter(None, found))


class Scored(NamedTuple):
    data: Dataset
    found: list[Detections]
    protocol: Protocol
    scores: dict[str, Any]

    @property
    def overall(self) -> float:
        return self.scores["coco_mAP"] or 0.0


def scored(data: Dataset, found: list[Detections], paper: bool) -> Scored:
    protocol = protocol_for(paper)
    scores = devices.on_first(lambda: score(data, found, protocol))
    return Scored(data, found, protocol, scores)


def write_report(
    out: Path, runs: dict[str, Scored], threshold: float | None = 0.3, more: dict | None = None
) -> None:
    """The last run's files, and pictures of the photos where it errs most, beside the first's."""
    if devices.RANK > 0:
        return
    titles = list(runs)
    data, found, protocol, scores = runs[titles[-1]]
    print(f"\n{data.name}, {len(data.photos)} images, {protocol.name}")
    print(table({title: run.scores for title, run in runs.items()}))
    write_json(out / "metrics.json", scores | (more or {}))
    if threshold is None:
        return

    write_results(out / "detections.json", found, [x.id for x in data.photos], data.category_ids)
    wrong = (errors(photo, x, threshold) for photo, x in zip(data.photos, found, strict=True))
    counts = [len(missed) + false for missed, false in wrong]
    for number, i in enumerate(np.argsort(np.negative(counts), kind="stable")[:EXAMPLES], 1):
        photo, path = data.photos[i], out / f"detections-{number}.png"
        panels = {title: runs[title].found[i] for title in (titles[0], titles[-1])}
        draw_detections(read_image(photo.path), panels, data.classes, threshold, path, photo)
