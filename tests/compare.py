"""Compare our detections with those of the transformers library, on your photo and real weights.

    python tests/compare.py photo.jpg "car, traffic light" [--weights tiny]

The weights are tiny, base, large, a hub id such as IDEA-Research/grounding-dino-tiny, or a folder
that was downloaded from the hub. Both sides see the photo whole, at the same size and in fp32.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch
import transformers
from torchvision.ops import box_convert

import mpi
from mpi.data.dataset import in_words, listed
from mpi.data.images import read_image
from mpi.data.tiles import tiling_for
from mpi.errors import one_line_errors, reading
from mpi.results.detection import predict
from mpi.settings import Settings
from mpi.weights.sources import RELEASED

BEST = 10  # detections of each side


@torch.no_grad()
def theirs(weights, image, classes):
    """Every (box, class) pair of transformers' model, best first."""
    with reading(weights, "a model of transformers"):
        config = transformers.AutoConfig.from_pretrained(weights)
        if config.model_type == "mm-grounding-dino":  # each of its decoder layers has its own heads
            config.decoder_bbox_embed_share = config.decoder_cls_embed_share = False
        kind = transformers.AutoModelForZeroShotObjectDetection
        model = kind.from_pretrained(weights, config=config)
        tokenizer = transformers.BertTokenizer.from_pretrained(weights)
    text = tokenizer(" . ".join(map(in_words, classes)) + " .", return_tensors="pt")
    pixels = transformers.GroundingDinoImageProcessor(do_resize=False)(image, return_tensors="pt")
    out, ids = model(**pixels, **text), text.input_ids[0]

    ends = (ids == tokenizer.convert_tokens_to_ids(".")).nonzero()[:, 0].tolist()
    spans = zip([0, *ends], ends, strict=False)
    scores = torch.stack([out.logits[0, :, a + 1 : b].sigmoid().mean(1) for a, b in spans], dim=1)
    boxes = box_convert(out.pred_boxes[0], "cxcywh", "xyxy").clamp(0, 1)
    best, pair = scores.flatten().sort(descending=True)
    return boxes[pair // len(ends)] * torch.tensor(image.size * 2), best, pair % len(ends)


def differences(one, other):
    """In score and in px, from each of one's best pairs to the other's nearest of its class."""
    for box, score, label in zip(*(x[:BEST] for x in one), strict=True):
        boxes, scores = (x[other[2] == label] for x in other[:2])
        apart, nearest = (boxes - box).abs().amax(1).min(0) if len(boxes) else (torch.inf, None)
        yield float((scores[nearest] - score).abs() if len(boxes) else score), float(apart)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", type=Path)
    parser.add_argument("classes")
    parser.add_argument("--weights", default="tiny")
    args = parser.parse_args(argv)
    with one_line_errors():
        image, classes, model = read_image(args.photo), listed(args.classes), mpi.load(args.weights)
        image = image.resize(tiling_for(model, Settings()).windows(*image.size)[-1].shown)
        ours = next(predict(model, [image], classes, Settings())).pairs()
        peer = theirs(RELEASED.get(args.weights, args.weights), image, classes)
    score, box = map(max, zip(*differences(ours, peer), *differences(peer, ours), strict=True))
    for name, (_, scores, labels) in [("ours", ours), ("transformers", peer)]:
        print(f"{name:>12}: the best is {classes[labels[0]]}, at {scores[0]:.4f}")
    print(f"among the {BEST} best of each, scores differ by {score:.1e} and boxes by {box:.1e} px")
    return score, box


if __name__ == "__main__":
    main()
