"""Grounding DINO: the whole forward pass. The lines marked MPI, here and in the enhancer and the
decoder, are the 26 insertion points.

A batch is inputs of one shape with one prompt, so there are no padding masks. There is no dropout.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import BertConfig, BertModel, BertTokenizer

from mpi.gdino.config import LABELS, Config
from mpi.gdino.decoder import Context, Decoder, Denoising
from mpi.gdino.enhancer import EnhancerLayer
from mpi.gdino.grid import Grid
from mpi.gdino.heads import QuerySelection
from mpi.gdino.layers import Insertions
from mpi.gdino.prompt import Prompt, tokenize
from mpi.gdino.swin import Neck, Swin


class Output(NamedTuple):
    logits: Tensor  # (6, B, Q, T): each decoder layer's; detections come from the last
    boxes: Tensor  # (6, B, Q, 4)
    proposal_logits: Tensor  # (B, Q, T): the query selection's
    proposal_boxes: Tensor  # (B, Q, 4)
    denoised_logits: Tensor  # (6, B, K, T): for the K denoising queries, in training
    denoised_boxes: Tensor  # (6, B, K, 4)


class GroundingDINO(nn.Module):
    def __init__(self, c: Config, vocabulary: dict[str, int]) -> None:
        super().__init__()
        self.config = c
        self.tokenizer = BertTokenizer(vocabulary)
        bert = BertConfig(
            vocab_size=c.vocabulary,
            hidden_size=c.bert_width,
            intermediate_size=4 * c.bert_width,
            num_hidden_layers=c.bert_layers,
            num_attention_heads=c.bert_heads,
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
        )
        self.bert = BertModel(bert, add_pooling_layer=False)
        self.text_project = nn.Linear(c.bert_width, c.width)
        self.swin = Swin(c)
        self.neck = Neck(c)
        self.level_embed = nn.Embedding(len(c.strides), c.width)
        self.enhancer = nn.ModuleList(EnhancerLayer(c, f"enhancer.{i}") for i in range(6))
        self.selection = QuerySelection(c)
        self.query_embed = nn.Embedding(c.queries, c.width)
        self.label_embed = nn.Embedding(LABELS, c.width)
        self.decoder = Decoder(c)

    def prompt(self, classes: Sequence[str]) -> Prompt:
        """Run BERT on the class names. It sees no image, so the result serves them all."""
        tokens = tokenize(self.tokenizer, classes)
        ids, positions, blocked, class_tokens = (x.to(self.device) for x in tokens)
        # transformers reads a mask of any other type or shape wrongly, sometimes in silence.
        mask = torch.where(blocked, -torch.inf, 0.0)[None, None]
        hidden = self.bert(ids[None], mask, position_ids=positions[None]).last_hidden_state[0]
        return Prompt(self.text_project(hidden).float(), ids, positions, blocked, class_tokens)

    def forward(
        self, pixels: Tensor, prompt: Prompt, p: Insertions, denoising: Denoising | None = None
    ) -> Output:
        """pixels: normalised (B, 3, H, W)."""
        B, _, H, W = pixels.shape
        grid = Grid((H, W), self.config.strides, pixels.device)

        # Each word and each place in the image becomes a token.
        text = prompt.text.expand(B, -1, -1) + p["bert"]  # MPI
        image = self.neck(self.swin(pixels)) + p["swin"]  # MPI

        # The two kinds of token read each other.
        where = grid.sine(self.config.width) + self.level_embed(grid.level)  # (S, D)
        for layer in self.enhancer:
            image, text = layer(image, text, where, grid, prompt, p)

        # The Q places that are most like a word each propose a box, and start a query.
        proposals: tuple[Tensor, Tensor] = self.selection(image, text, grid)  # logits and boxes
        boxes, mask = proposals[1].detach(), None
        Q = boxes.shape[1]
        query = self.query_embed.weight[:Q].expand(B, -1, -1)  # the r-th best box gets query r
        if denoising is not None:
            query = torch.cat([query, denoising.queries(self.label_embed)], dim=1)
            boxes = torch.cat([boxes, denoising.boxes], dim=1)
            mask = torch.where(denoising.blocked(Q), -torch.inf, 0.0)

        # Each query refines its box, and scores it against every word.
        logits, boxes = self.decoder(query, boxes, Context(image, text, grid, p, mask))
        logits, denoised_logits = logits.tensor_split([Q], dim=2)
        boxes, denoised_boxes = boxes.tensor_split([Q], dim=2)
        return Output(logits, boxes, *proposals, denoised_logits, denoised_boxes)

    @property
    def device(self) -> torch.device:
        return self.query_embed.weight.device
