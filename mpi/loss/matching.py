"""Hungarian matching: give each true box the one query that explains it best."""

from typing import NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_convert, generalized_box_iou


class Target(NamedTuple):
    """The objects of one image."""

    labels: Tensor  # (N,)
    boxes: Tensor  # (N, 4): cx, cy, w, h as fractions of the image


def giou(a: Tensor, b: Tensor) -> Tensor:
    """(..., N, 4) and (..., M, 4) to (..., N, M)."""
    return generalized_box_iou(box_convert(a, "cxcywh", "xyxy"), box_convert(b, "cxcywh", "xyxy"))


def cost(logits: Tensor, boxes: Tensor, target: Target, class_tokens: Tensor) -> Tensor:
    """(sets, Q, N): what each query of one image would pay for answering each true box."""
    p = logits.sigmoid()
    if_yes = -0.25 * (1 - p) ** 2 * torch.log(p + 1e-12)  # each token's focal loss, were it wanted
    if_no = -0.75 * p**2 * torch.log(1 - p + 1e-12)
    focal = if_no.sum(-1, keepdim=True) + (if_yes - if_no) @ class_tokens[target.labels].T
    l1 = (boxes[:, :, None] - target.boxes).abs().sum(-1)
    return 2 * focal + 5 * l1 - 2 * giou(boxes, target.boxes[None])


@torch.no_grad()
def match(logits: Tensor, boxes: Tensor, targets: list[Target], class_tokens: Tensor) -> Tensor:
    """(sets, B, Q): the true box that each query answers for, or -1. Each set is matched alone."""
    costs = [cost(logits[:, b], boxes[:, b], t, class_tokens) for b, t in enumerate(targets)]
    on_cpu = torch.cat(costs, dim=2).nan_to_num().cpu()  # a NaN is left for the loss to report
    answers = torch.full(logits.shape[:3], -1)
    for b, of_image in enumerate(on_cpu.split([len(t.labels) for t in targets], dim=2)):
        for s, matrix in enumerate(of_image):
            queries, true_boxes = linear_sum_assignment(matrix)
            answers[s, b, queries] = torch.from_numpy(true_boxes)
    return answers.to(logits.device)
