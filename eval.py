"""Score a detector on labelled images, or detect and draw on any images."""

import mpi
from mpi.errors import one_line_errors
from mpi.run.flags import EvalFlags, eval_flags


def evaluate(f: EvalFlags) -> None:
    # These take seconds to import, and --help should not wait for them.
    from mpi.data.coco import key, read_coco
    from mpi.data.protocol import protocol_for
    from mpi.data.splits import read_split, subset, without_unused
    from mpi.results.coco import read_results
    from mpi.run.report import detect_split, print_scores, write_examples
    from mpi.system import devices
    from mpi.system.files import output_folder, write_json

    device = devices.start(quiet=bool(f.detections))
    out = devices.on_first(lambda: output_folder(f.out, "eval"))
    model = None if f.detections else mpi.load(f.weights, f.tuned).to(device)
    tuning = model.tuning if model else None

    if f.annotations:
        data = read_coco(f.annotations, f.images if model else [])
    elif f.data:  # a tuned file's seed holds out the images that its training did
        data = read_split(f.data, f.split, tuning.seed if tuning else f.seed, bool(model))
    for note in data.notes:
        devices.say(note)
    if tuning:
        data = without_unused(data, tuning.classes)
    results = read_results(f.detections, data) if f.detections else {}
    if f.subset:
        data = subset(data, f.subset, f.seed)

    if model:
        title = "tuned" if tuning else "zero-shot"
        found = detect_split(model, data, f, title)
    else:
        title, found = "detections", [results[key(photo.id)] for photo in data.photos]

    if devices.RANK == 0:
        scores = print_scores(data, {title: found}, protocol_for(f.paper))
        write_json(out / "metrics.json", scores[title])
        if model:
            write_examples(out, data, {title: found}, f.threshold)
        print(f"results are in {out}")


def detect_and_draw(f: EvalFlags) -> None:
    from mpi.data.images import affordable, find_images, image_size, prefetch, read_image
    from mpi.methods.tiling import tiling_for
    from mpi.results.coco import write_results
    from mpi.results.detection import find_objects
    from mpi.results.pictures import draw_detections
    from mpi.system import devices
    from mpi.system.files import output_folder

    paths = find_images(f.images)
    device = devices.start()
    out = devices.on_first(lambda: output_folder(f.out, "detect"))
    model = mpi.load(f.weights, f.tuned).to(device)
    classes = f.classes or model.tuning.classes
    tiling = tiling_for(model, None, f.tile, f.overlap, f.enlarge, f.paper)

    numbered = devices.share(list(enumerate(paths, 1)))
    workers = affordable(f.workers, map(image_size, paths))
    images = prefetch(read_image, [path for _, path in numbered], workers)
    effort = {"micro_batch": f.micro_batch, "precision": f.precision}
    results = find_objects(model, images, classes, tiling, f.threshold, **effort)
    found = []
    for (number, path), objects in zip(numbered, results, strict=True):
        picture = out / f"{number}-{path.stem[:50]}.png"
        draw_detections(read_image(path), {path.name: objects}, classes, f.threshold, picture)
        print(f"{path}: {len(objects.scores)} found, drawn in {picture}")
        found.append(objects)
    found = devices.join(found)
    if devices.RANK == 0:
        write_results(out / "detections.json", found, [str(path) for path in paths], classes)


def main(argv: list[str] | None = None) -> None:
    with one_line_errors():
        f = eval_flags(argv)
        command = evaluate if f.data or f.annotations else detect_and_draw
        command(f)


if __name__ == "__main__":
    main()
