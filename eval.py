"""Score a detector on labelled images, or detect and draw on any images."""

import mpi
from mpi import devices
from mpi.data.images import Reader, find_images, prefetch, read_image
from mpi.data.splits import read_split
from mpi.detector import Detector
from mpi.errors import InputError, one_line_errors, printable
from mpi.results.detection import predict, thresholds_for
from mpi.results.pictures import draw_detections
from mpi.results.rows import read_results, write_results
from mpi.run.flags import eval_settings
from mpi.run.folder import with_folder
from mpi.run.report import write_report
from mpi.run.scoring import assess, score_model
from mpi.settings import EvalSettings


def evaluate(model: Detector | None, s: EvalSettings) -> None:
    whole = read_split(s.labels, s.split, s, model and model.tuning)
    devices.say(*whole.notes)
    data = whole.subset(s.subset or len(whole.photos), s.seed)
    if model:
        title = "tuned" if s.tuned else "zero-shot"
        runs = {title: score_model(model, data, s, title)}
    else:
        found = read_results(s.detections, whole, data.photos)
        if silent := sum(not len(x.scores) for x in found):
            devices.say(f"{silent} of {len(found)} images have no detection in {s.detections}")
        thresholds = [s.threshold] * len(data.classes) if s.threshold else None
        runs = {"detections": assess(data, found, found, thresholds, s.protocol)}
    write_report(s, runs, {}, s.tuned)


def detect_and_draw(model: Detector, s: EvalSettings) -> None:
    photos, found = [x for path in s.images for x in find_images(path)], {}
    asked, own = s.classes or model.tuning.wording, devices.share(range(len(photos)))
    words, reader = [asked[x] or x for x in asked], Reader(excused=(InputError, OSError))
    images = prefetch(reader.read, [photos[i] for i in own], workers=1)
    try:
        for seen in predict(model, images, words, s):
            path = photos[number := own[seen.number]].path
            found[str(path)] = objects = seen.objects(thresholds_for(model, words, s))
            picture = s.out / f"{number + 1}-{printable(path.stem)[:50]}.png"
            if drawn := s.pictures is None or number < s.pictures:
                draw_detections(read_image(path), {path.name: objects}, list(asked), picture)
            devices.say(f"{path}: {len(objects.scores)} found" + f", drawn in {picture}" * drawn)
    finally:  # whatever stops the work, what was found is kept
        found = {name: x for part in devices.gather(found) for name, x in part.items()}
        write_results(s.out / "detections.json", list(found.values()), list(found), list(asked))
    reader.report(len(photos))


def main(argv: list[str] | None = None) -> None:
    with one_line_errors():
        s = eval_settings(argv)
        device = None if s.detections else devices.start(s.device)
        with with_folder(s) as s:
            model = mpi.load(s.weights, s.tuned).to(device) if device else None
            detect_and_draw(model, s) if model and not s.labels else evaluate(model, s)


if __name__ == "__main__":
    main()
