"""Hungarian matching: give each true box the one query that explains it best."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_convert, generalized_box_iou

from mpi.loss import Target


def giou(a: Tensor, b: Tensor) -> Tensor:
    """(..., N, 4) and (..., M, 4) to (..., N, M)."""
    return generalized_box_iou(box_convert(a, "cxcywh", "xyxy"), box_convert(b, "cxcywh", "xyxy"))


def cost(logits: Tensor, boxes: Tensor, target: Target, class_tokens: Tensor) -> Tensor:
    """(sets, Q, N): what each query of one tile would pay for answering each true box."""
    p = logits.sigmoid()
    if_yes = -0.25 * (1 - p) ** 2 * torch.log(p + 1e-12)  # each token's focal loss, were it wanted
    if_no = -0.75 * p**2 * torch.log(1 - p + 1e-12)
    focal = if_no.sum(-1, keepdim=True) + (if_yes - if_no) @ class_tokens[target.labels].T
    l1 = (boxes[:, :, None] - target.boxes).abs().sum(-1)
    return 2 * focal + 5 * l1 - 2 * giou(boxes, target.boxes[None])


@torch.no_grad()
def match(logits: Tensor, boxes: Tensor, targets: list[Target], class_tokens: Tensor) -> Tensor:
    """Match each set of predictions, (sets, B, Q, ...), on its own.

    Returns (3, sets, matches): the tile, the query, and the box's number within the batch.
    """
    costs = [cost(logits[:, b], boxes[:, b], t, class_tokens) for b, t in enumerate(targets)]
    # One copy from the device. A NaN is left for the loss to report.
    matrix = torch.cat(costs, dim=2).nan_to_num().cpu().numpy()
    matches, first = [], 0
    for tile, target in enumerate(targets):
        own = matrix[:, :, first : first + len(target.labels)]
        query, box = np.stack([linear_sum_assignment(one_set) for one_set in own], axis=1)
        matches.append([np.full_like(query, tile), query, first + box])
        first += len(target.labels)
    return torch.from_numpy(np.concatenate(matches, axis=2)).to(logits.device)
