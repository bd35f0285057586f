"""A reader can skip this file: it equals `Fusion.attend` in enhancer.py.

There are thousands of image tokens and a few dozen text tokens. Matrix products associate, so
every projection of the image is moved to the text's side, where it costs almost nothing.
"""

from typing import Any

import torch
from torch import Tensor


def fast_attend(f: Any, image: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
    def split(x: Tensor, dim: int) -> Tensor:
        return x.unflatten(dim, (f.heads, -1))

    # (W x + b) . k = x . (W^T k) + b . k
    keys = split(f.text_key(text), 2)  # (B, T, h, e)
    keys = keys / keys.shape[-1] ** 0.5
    folded = torch.einsum("bthe,hed->bhtd", keys, split(f.image_query.weight, 0))
    # Not an einsum, whose gradient would be an outer product: on CUDA that needs a C compiler.
    bias = (keys * split(f.image_query.bias, 0)).sum(3).to(folded.dtype).mT  # (B, h, T)
    logits = split(folded.flatten(1, 2) @ image.mT, 1) + bias[..., None]  # (B, h, T, S)

    # The image reads the text: W (sum of a v) + b = sum of a (W v + b), as the a sum to 1
    values = split(f.text_value(text), 2)
    values = torch.einsum("bthe,dhe->bhtd", values, split(f.image_out.weight, 1))
    values = f.image_gamma * (values + f.image_out.bias / f.heads)  # the heads share b
    from_text = logits.softmax(2).flatten(1, 2).mT @ values.flatten(1, 2)

    # The text reads the image: sum of a (W x + b) = W (sum of a x) + b
    pooled = split(logits.softmax(3).flatten(1, 2) @ image, 1)  # (B, h, T, D)
    values = torch.einsum("bhtd,hed->bthe", pooled, split(f.image_value.weight, 0))
    return from_text, f.text_gamma * f.text_out(values.flatten(2) + f.image_value.bias)
