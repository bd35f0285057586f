"""Grounding DINO: the whole forward pass. The lines marked MPI, here and in the enhancer and the
decoder, are the 26 insertion points.

A batch is tiles of one size with one prompt, so there are no padding masks. There is no dropout.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import BertConfig, BertModel, BertTokenizer

from mpi.errors import InputError
from mpi.gdino.config import Config
from mpi.gdino.decoder import Decoder
from mpi.gdino.enhancer import EnhancerLayer
from mpi.gdino.grid import Grid
from mpi.gdino.heads import QuerySelection
from mpi.gdino.layers import Insertions
from mpi.gdino.prompt import Prompt, tokenize
from mpi.gdino.swin import Neck, Swin
from mpi.loss.denoising import LABELS, Denoising
from mpi.mhp import POINTS, MHPEncoder
from mpi.tuning import Tuning


class Output(NamedTuple):
    logits: Tensor  # (6, B, Q, T): each decoder layer's; detections come from the last
    boxes: Tensor  # (6, B, Q, 4)
    proposal_logits: Tensor  # (B, Q, T): the query selection's
    proposal_boxes: Tensor  # (B, Q, 4)
    denoised_logits: Tensor  # (6, B, denoising queries, T)
    denoised_boxes: Tensor  # (6, B, denoising queries, 4)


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
        self.mhp: MHPEncoder | None = None
        self.tuning: Tuning | None = None

    @parametrize.cached()  # LoRA's W + B A is built once, however often a pass uses it
    def forward(
        self,
        pixels: Tensor,
        prompt: Prompt,
        p: Insertions | None = None,
        denoising: Denoising | None = None,
    ) -> Output:
        """pixels: normalised (B, 3, H, W). Pass `p` to share one run of the MHP encoder."""
        B, _, H, W = pixels.shape
        grid = Grid((H, W), self.config.strides, pixels.device)
        p = p or self.insertions((H, W), prompt)

        text = prompt.text.expand(B, -1, -1) + p["bert"]  # MPI
        image = self.neck(self.swin(pixels)) + p["swin"]  # MPI

        where = grid.sine(self.config.width) + self.level_embed(grid.level)
        for layer in self.enhancer:
            image, text = layer(image, text, where, grid, prompt, p)

        proposal_logits, proposal_boxes = self.selection(image, text, grid)
        Q = proposal_boxes.shape[1]
        query = self.query_embed.weight[:Q].expand(B, -1, -1)  # the r-th best box gets query r
        boxes, blocked = proposal_boxes.detach(), None
        if denoising is not None:
            query = torch.cat([query, denoising.queries(self.label_embed)], dim=1)
            boxes = torch.cat([boxes, denoising.boxes], dim=1)
            blocked = torch.where(denoising.blocked(Q), -torch.inf, 0.0)  # one copy for all layers

        logits, boxes = self.decoder(query, boxes, blocked, image, text, grid, p)
        logits, denoised_logits = logits.tensor_split([Q], dim=2)
        boxes, denoised_boxes = boxes.tensor_split([Q], dim=2)
        return Output(
            logits, boxes, proposal_logits, proposal_boxes, denoised_logits, denoised_boxes
        )

    def prompt(self, classes: Sequence[str] | None = None) -> Prompt:
        """Run BERT on the class names. While BERT is frozen, the result serves every image."""
        if classes is None and self.tuning:
            classes = self.tuning.classes
        if isinstance(classes, str) or not classes:
            raise InputError('give the classes as a list of names, such as ["car", "road sign"]')
        tokens = tokenize(self.tokenizer, self.tuning.classes if self.tuning else classes)
        ids, positions, blocked, class_tokens = (x.to(self.device) for x in tokens)
        if self.tuning:  # it reads all the words it was tuned on, and reports those asked for
            class_tokens = class_tokens[self.tuning.labels(classes)]
        # transformers reads a mask of any other type or shape wrongly, sometimes in silence.
        mask = torch.where(blocked, -torch.inf, 0.0)[None, None]
        hidden = self.bert(ids[None], mask, position_ids=positions[None]).last_hidden_state[0]
        return Prompt(self.text_project(hidden).float(), ids, positions, blocked, class_tokens)

    def insertions(self, size: tuple[int, int], prompt: Prompt) -> Insertions:
        """Every p_i for inputs of this (height, width)."""
        nothing = dict.fromkeys(POINTS, 0.0)
        if self.mhp is None:
            return nothing
        grid = Grid(size, self.config.strides, self.device)
        return nothing | self.mhp(len(prompt.ids), *grid.counts)

    @property
    def device(self) -> torch.device:
        return self.query_embed.weight.device
