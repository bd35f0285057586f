"""The README's picture: a typical validation scene of the demo, before and after.

python train.py && python -m notebooks.experiments.demo_picture runs/demo
"""

import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torchvision.ops import box_iou

import mpi
from mpi.data.images import read_image
from mpi.data.splits import read_split
from mpi.results.metrics import errors

if __name__ == "__main__":
    run = Path(sys.argv[1])
    data = read_split(run / "scenes", "val")
    models = {
        "No tuning": mpi.load("nano"),
        "Enlarged": mpi.load(tuned=run / "start.safetensors"),  # whose p is still zero
        "Enlarged, with MPI": mpi.load(tuned=run),
    }
    paths = [photo.path for photo in data.photos]
    found = [mpi.detect(model, paths, data.classes) for model in models.values()]
    wrong = [map(errors, data.photos, own, strict=True) for own in found]
    counts = torch.tensor([[len(missed) + false for missed, false in own] for own in wrong]).float()
    typical = int((counts - counts.mean(1, keepdim=True)).abs().sum(0).argmin())
    print("errors in the mean scene:", counts.mean(1), "and in this one:", counts[:, typical])

    photo, figure = data.photos[typical], Figure(figsize=(13, 2.9), layout="constrained")
    true = torch.tensor(photo.boxes)
    for axes, title, every in zip(figure.subplots(1, 3), models, found, strict=True):
        boxes, _, labels = every[typical]
        missed, false = errors(photo, every[typical])
        same = labels[:, None] == torch.tensor(photo.labels)
        right = (same & (box_iou(boxes, true) >= 0.5)).any(1)
        axes.imshow(read_image(photo.path), extent=(0, *photo.size, 0))
        for own, colour in [
            (boxes[right], "lime"),
            (true[missed], "yellow"),
            (boxes[~right], "red"),
        ]:
            for x0, y0, x1, y1 in own.tolist():
                frame = Rectangle((x0 - 1, y0 - 1), x1 - x0 + 2, y1 - y0 + 2, fill=False, lw=2)
                axes.add_artist(frame).set_edgecolor(colour)
        axes.set(title=f"{title}: {len(missed)} missed, {false} false", xticks=[], yticks=[])
    figure.savefig(Path(__file__).parents[2] / "docs/demo.png", dpi=100)
