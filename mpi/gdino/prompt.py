"""Class names as one sentence, "[CLS] car . traffic light . [SEP]", in which each stands alone."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import BertTokenizer

from mpi.errors import InputError, refuse

MAX_TOKENS = 256


class Prompt(NamedTuple):
    text: Tensor  # (T, D): BERT's output, projected
    ids: Tensor  # (T,)
    positions: Tensor  # (T,): counts from 0 in each block
    blocked: Tensor  # (T, T): True between tokens of different blocks
    class_tokens: Tensor  # (C, T): 1 on the tokens that spell each class


def spell(tokenizer: BertTokenizer, name: str) -> tuple[str, ...]:
    text = name.replace("_", " ").lower()
    if "[UNK]" in tokenizer.tokenize(text):  # in ASCII, names in an unknown script stay distinct
        text = text.encode("punycode").decode()
    return tuple(tokenizer.tokenize(text))


def tokenize(tokenizer: BertTokenizer, classes: Sequence[str]) -> list[Tensor]:
    """Everything in a Prompt after its text."""
    tokens, owners = ["[CLS]"], [-1]
    spelled: dict[tuple[str, ...], str] = {}
    # As in pretraining, a remark in brackets is left out, unless the name needs it.
    short = [spell(tokenizer, re.sub(r"\(.*?\)", "", name)) for name in classes]
    counts = Counter(short)
    for label, (name, words) in enumerate(zip(classes, short, strict=True)):
        words = words if words and counts[words] == 1 else spell(tokenizer, name)
        refuse(not words, f"class {name!r} has no words: rename it")
        refuse(words in spelled, f"{spelled.get(words)!r} and {name!r} read the same: rename one")
        spelled[words] = name
        tokens += [*words, "."]
        owners += [label] * len(words) + [-1]
    tokens, owners = [*tokens, "[SEP]"], [*owners, -1]
    if len(tokens) > MAX_TOKENS:
        first = next(classes[i] for i in owners[MAX_TOKENS - 2 :] if i >= 0)  # 2 for ". [SEP]"
        raise InputError(f"the classes fill the prompt's {MAX_TOKENS} tokens before {first!r} ends")

    ends_block = torch.tensor([token in ("[CLS]", "[SEP]", ".", "?") for token in tokens]).long()
    block = ends_block.cumsum(0) - ends_block
    same_block = block[:, None] == block
    return [
        torch.tensor(tokenizer.convert_tokens_to_ids(tokens)),
        same_block.tril(-1).sum(1),
        ~same_block,
        (torch.arange(len(classes))[:, None] == torch.tensor(owners)).float(),
    ]
