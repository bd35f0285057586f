"""Score a detector on labelled images, or detect and draw on any images."""

from argparse import Namespace

from mpi.options import eval_flags, run_command


def main(argv: list[str] | None = None) -> None:
    args = eval_flags(argv)
    run_command(evaluate if args.labelled else detect_and_draw, args)


def evaluate(args: Namespace) -> None:
    # These take seconds to import, so they wait until the flags are known to be good.
    from mpi import devices
    from mpi.data.coco import key, read_coco
    from mpi.data.splits import read_split, subset, without_unused
    from mpi.detection import tiling_for
    from mpi.evaluation import detect_split, read_results
    from mpi.files import output_folder, write_json
    from mpi.report import print_scores, write_examples
    from mpi.weights import load

    device = devices.start()
    out = devices.on_first(lambda: output_folder(args.out, "eval"))
    model = None if args.detections else load(args.weights, args.tuned).to(device)
    tuning = model.tuning if model else None

    if args.data:  # a tuned file's seed holds out the images that its training did
        data = read_split(args.data, args.split, tuning.seed if tuning else args.seed, bool(model))
    else:
        data = read_coco(args.annotations, args.images if model else [])
    for note in data.notes:
        devices.say(note)
    if tuning:
        data = without_unused(data, tuning.classes)
    results = {} if model else read_results(args.detections, data)
    if args.subset:
        data = subset(data, args.subset, args.seed)

    if model:
        title = "tuned" if tuning else "zero-shot"
        tiling = tiling_for(model, args.tile, args.overlap, args.enlarge, args.paper)
        found = detect_split(model, data, tiling, args, title)
    else:
        title, found = "detections", [results[key(photo.id)] for photo in data.photos]

    if devices.RANK == 0:
        write_json(out / "metrics.json", print_scores(data, {title: found}, args.paper)[title])
        if model:
            write_examples(out, data, {title: found}, args.threshold)
        print(f"results are in {out}")


def detect_and_draw(args: Namespace) -> None:
    from mpi import devices
    from mpi.boxes import Detections
    from mpi.data.images import find_images, prefetch, read_image
    from mpi.detection import detect_all, tiling_for
    from mpi.evaluation import write_results
    from mpi.files import output_folder
    from mpi.pictures import draw_detections
    from mpi.weights import load

    paths = find_images(args.images)
    device = devices.start()
    out = devices.on_first(lambda: output_folder(args.out, "detect"))
    model = load(args.weights, args.tuned).to(device)
    classes = args.classes or (model.tuning.classes if model.tuning else [])
    tiling = tiling_for(model, args.tile, args.overlap, args.enlarge, args.paper)

    share = list(enumerate(paths, 1))[devices.RANK :: devices.WORLD]
    images = prefetch(read_image, [path for _, path in share], args.workers)
    found: dict[int, Detections] = {}
    for (number, path), image in zip(share, images, strict=True):
        with devices.autocast(device, args.precision):
            [found[number]] = detect_all(
                model, [image], classes, tiling, args.threshold, micro_batch=args.micro_batch
            )
        picture = out / f"{number}-{path.stem[:50]}.png"
        draw_detections(image, {path.name: found[number]}, classes, args.threshold, picture)
        print(f"{path}: {len(found[number].scores)} found, drawn in {picture}")
    found = {number: d for part in devices.gather(found) for number, d in part.items()}
    if devices.RANK == 0:
        in_order = [found[number] for number in sorted(found)]
        write_results(out / "detections.json", in_order, [str(path) for path in paths], classes)


if __name__ == "__main__":
    main()
