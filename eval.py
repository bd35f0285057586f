"""Score a detector on labelled images, or detect and draw on any images."""

from pathlib import Path
from typing import TYPE_CHECKING

import mpi
from mpi.errors import one_line_errors, printable
from mpi.run.flags import EvalFlags, eval_flags

if TYPE_CHECKING:
    from torch import device


def evaluate(f: EvalFlags, on: "device", out: Path) -> None:
    # These take seconds to import, and --help should not wait for them.
    from mpi.data.classes import for_scoring
    from mpi.data.coco import HoldOut, key, read_coco
    from mpi.data.images import Damaged
    from mpi.data.splits import read_split, subset
    from mpi.results.coco import read_results
    from mpi.run.report import describe_step, detect_split, scored, write_report
    from mpi.system.devices import say
    from mpi.weights.tuned import tuned_file

    model = None if f.detections else mpi.load(f.weights, f.tuned).to(on)
    tuning = model.tuning if model else None
    if f.annotations:
        data = read_coco(f.annotations, f.images[0] if model else None)
    elif f.data:  # a tuned file holds out the images that its training did
        held = tuning.held_out if tuning else HoldOut(f.seed)
        data = read_split(f.data, f.split, held, bool(model))
    data = for_scoring(data, f.classes, tuning.wording if tuning else {})
    for note in data.notes:
        say(printable(note))
    results = read_results(f.detections, data) if f.detections else {}
    if f.subset:
        data = subset(data, f.subset, f.seed)

    if model:
        title, damaged = "tuned" if tuning else "zero-shot", Damaged()
        paths = [photo.path for photo in data.photos]
        data, found = detect_split(model, data, f, damaged, title)
        damaged.report(paths)
    else:
        title, found = "detections", [results[key(photo.id)] for photo in data.photos]
    write_report(out, {title: scored(data, found, f.paper)}, f.threshold if model else None)
    if f.tuned and tuning and tuning.chosen_on:
        say(describe_step(tuned_file(f.tuned)))


def detect_and_draw(f: EvalFlags, on: "device", out: Path) -> None:
    from mpi.data.images import Damaged, find_images, prefetch, read_image
    from mpi.methods.tiling import tiling_for
    from mpi.results.coco import write_results
    from mpi.results.detection import find_objects
    from mpi.results.pictures import draw_detections
    from mpi.system import devices

    paths, damaged = find_images(f.images), Damaged()
    model = mpi.load(f.weights, f.tuned).to(on)
    classes = list(f.classes or model.tuning.classes)
    words = [(f.classes or {}).get(name) or name for name in classes]
    tiling = tiling_for(model, None, f.tile, f.overlap, f.enlarge, f.paper)

    numbered = devices.share(list(enumerate(paths, 1)))
    images = filter(None, prefetch(damaged.read, [path for _, path in numbered], workers=1))
    effort = {"micro_batch": f.micro_batch, "precision": f.precision}
    readable = (pair for pair in numbered if pair[1] not in damaged)
    found = []
    for objects in find_objects(model, images, words, tiling, f.threshold, **effort):
        number, path = next(readable)
        picture = out / f"{number}-{path.stem[:50]}.png"
        draw_detections(read_image(path), {path.name: objects}, classes, f.threshold, picture)
        print(f"{path}: {len(objects.scores)} found, drawn in {picture}")
        found.append((number, str(path), objects))
    damaged.report(paths)
    _, names, results = zip(*sorted(sum(devices.gather(found), [])), strict=True)
    devices.on_first(lambda: write_results(out / "detections.json", results, names, classes))


def main(argv: list[str] | None = None) -> None:
    with one_line_errors():
        f = eval_flags(argv)
        from mpi.system import devices
        from mpi.system.files import output_folder

        labelled, on = f.data or f.annotations, devices.start(quiet=bool(f.detections))
        with output_folder(f.out, "eval" if labelled else "detect") as out:
            (evaluate if labelled else detect_and_draw)(f, on, out)
            devices.say(f"results are in {out}")


if __name__ == "__main__":
    main()
