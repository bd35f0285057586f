"""The loss: 13 sets of predictions (6 layers, the proposals, 6 denoising layers) times 3 terms."""

import torch
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss

from mpi.gdino.model import Output
from mpi.loss import Target
from mpi.loss.matching import giou, match


def three_terms(
    logits: Tensor, boxes: Tensor, matches: Tensor, tokens: Tensor, truth: Tensor
) -> Tensor:
    """(sets, 3): focal, L1 and GIoU. The batch's true boxes are `tokens` (N, T), `truth` (N, 4)."""
    tile, query, box = matches  # (sets, matches) each
    sets = torch.arange(len(logits), device=logits.device)[:, None]
    wanted = torch.zeros_like(logits)  # a query without a match should say no to every token
    wanted[sets, tile, query] = tokens[box]
    focal = sigmoid_focal_loss(logits, wanted, alpha=0.25, gamma=2).sum((1, 2, 3))

    found, truth = boxes[sets, tile, query, None], truth[box, None]  # (sets, matches, 1, 4)
    l1 = (found - truth).abs().sum((1, 2, 3))
    return torch.stack([focal, 5 * l1, 2 * (1 - giou(found, truth)).sum((1, 2, 3))], dim=1)


def loss_terms(
    out: Output, targets: list[Target], class_tokens: Tensor, groups: int, batch: list[Target]
) -> Tensor:
    """(13, 3), per box of `batch`: the terms of a batch's parts add up to the whole batch's."""
    labels, truth = map(torch.cat, zip(*targets, strict=True))
    tokens = class_tokens[labels]
    counts = [len(target.labels) for target in batch]

    logits = torch.cat([out.logits, out.proposal_logits[None]])
    boxes = torch.cat([out.boxes, out.proposal_boxes[None]])
    matched = three_terms(logits, boxes, match(logits, boxes, targets, class_tokens), tokens, truth)
    matched = matched / max(1, sum(min(count, logits.shape[2]) for count in counts))

    # A tile's box n is answered by positive slot n of each group.
    slots = [(b, n) for b, target in enumerate(targets) for n in range(len(target.labels))]
    known = [
        (b, 2 * max(counts) * group + n, box)
        for group in range(groups)
        for box, (b, n) in enumerate(slots)
    ]
    matches = labels.new_tensor(known).view(-1, 3).T[:, None].expand(-1, len(out.logits), -1)
    denoised = three_terms(out.denoised_logits, out.denoised_boxes, matches, tokens, truth)
    return torch.cat([matched, denoised / max(1, groups * sum(counts))])
