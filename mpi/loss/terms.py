"""The loss: 13 sets of predictions (6 layers, the proposals, 6 denoising layers) times 3 terms."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss

from mpi.gdino.decoder import Denoising
from mpi.gdino.model import Output
from mpi.loss.matching import Target, giou, match


def three_terms(
    logits: Tensor, boxes: Tensor, answers: Tensor, targets: list[Target], class_tokens: Tensor
) -> Tensor:
    """(sets, 3): focal, L1 and GIoU. answers: (sets, B, Q), each query's true box or -1."""
    wanted, truth = [], []
    for target, own in zip(targets, answers.unbind(1), strict=True):
        # An answer of -1 reads this added last row: a query with no box says no to every token.
        wanted.append(F.pad(class_tokens[target.labels], (0, 0, 0, 1))[own])
        truth.append(F.pad(target.boxes, (0, 0, 0, 1), value=0.5)[own])
    tokens, true_boxes = torch.stack(wanted, dim=1), torch.stack(truth, dim=1)

    focal = sigmoid_focal_loss(logits, tokens, alpha=0.25, gamma=2).sum(3)  # (sets, B, Q)
    l1 = (boxes - true_boxes).abs().sum(3)
    overlap = giou(boxes[..., None, :], true_boxes[..., None, :]).view_as(l1)
    has_box = answers >= 0
    return torch.stack([focal, 5 * l1 * has_box, 2 * (1 - overlap) * has_box], dim=3).sum((1, 2))


def loss_terms(
    out: Output,
    targets: list[Target],
    class_tokens: Tensor,
    denoising: Denoising,
    batch: list[Target],
) -> Tensor:
    """(13, 3). `targets` may be only a part of `batch`: the parts' terms add up to the whole's."""
    logits = torch.cat([out.logits, out.proposal_logits[None]])
    boxes = torch.cat([out.boxes, out.proposal_boxes[None]])
    answers = match(logits, boxes, targets, class_tokens)
    matched = three_terms(logits, boxes, answers, targets, class_tokens)

    known = denoising.answers.expand(len(out.logits), -1, -1)
    denoised = three_terms(out.denoised_logits, out.denoised_boxes, known, targets, class_tokens)

    # Each is divided by the number of queries in the batch that answer for a box.
    counts, Q = [len(target.labels) for target in batch], logits.shape[2]
    matches, positives = sum(min(N, Q) for N in counts), denoising.groups * sum(counts)
    return torch.cat([matched / max(1, matches), denoised / max(1, positives)])
