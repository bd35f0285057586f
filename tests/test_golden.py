"""Every stage against what mmdetection computes from the same full-size stand-in weights."""

from collections import defaultdict
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import ROOT, close, relative_error, selecting
from reference.synthetic_weights import make_batch
from torchvision.ops import box_convert

import mpi
from mpi.gdino.heads import class_scores, pick
from mpi.loss.denoising import shake
from mpi.loss.matching import Target, match
from mpi.loss.terms import loss_terms
from mpi.weights.base import released_name

FEATURES, BOXES = 1e-4, 2e-5
PARAMETERS = {"t": 172_977_693, "b": 233_041_819, "l": 343_118_167}


def golden(name):
    arrays = np.load(ROOT / f"tests/reference/golden/{name}.npz")
    return {
        k: x.tolist() if x.dtype.kind == "U" else torch.from_numpy(x) for k, x in arrays.items()
    }


def run(model, g, denoising=None):
    """The forward pass, checked as far as every file allows, and each module's calls."""
    calls = defaultdict(list)
    for name, module in model.named_modules():
        if name.count(".") < 3 and not name.startswith(("swin.", "bert")):
            module.register_forward_hook(
                lambda _, args, out, name=name: calls[name].append((args, out))
            )
    prompt = model.prompt(g["class_names"])
    with selecting(g["topk_indices"]) as seen:
        out = model(make_batch(g["image_sizes"], g["image_seeds"])[0], prompt, denoising=denoising)

    assert prompt.ids.tolist() == g["input_ids"].tolist()
    assert prompt.positions.tolist() == g["text_position_ids"].tolist()
    assert torch.equal(~prompt.blocked, g["text_self_mask"])
    assert torch.equal(prompt.class_tokens.bool(), g["class_token_map"])
    close(prompt.text, g["text_projected"], FEATURES)
    close(sampled(calls["neck"][0][1], g), g["neck"], FEATURES)

    [(scores, own_choice)] = seen
    recorded = g["proposal_scores"]
    close(scores, recorded, FEATURES)
    close(recorded.gather(1, own_choice), recorded.gather(1, g["topk_indices"].long()), FEATURES)
    close(out.proposal_boxes, g["initial_boxes"], BOXES)
    close(out.logits[:, :, g["query_index"]], g["decoder_logits"], FEATURES)
    close(out.boxes[:, :, g["query_index"]], g["decoder_boxes"], BOXES)
    return out, prompt, calls


def sampled(x, g):
    return x[..., g["token_index"], :][..., g["channel_index"]]


@pytest.mark.parametrize("layout", ["mmdet", "hub"])
@pytest.mark.parametrize("name", ["l_odd", "b_odd", "t_square", "t_odd", "t_wide"])
def test_inference(stand_in, name, layout):
    g = golden(name)
    model = mpi.load(stand_in(g["variant"], layout))
    assert sum(x.numel() for x in model.parameters()) == PARAMETERS[g["variant"]]
    out, prompt, calls = run(model, g)
    channels, queries = g["channel_index"], g["query_index"]

    for i, x in enumerate(calls["swin"][0][1]):
        close(x.flatten(2).mT[:, g[f"backbone{i}_index"]], g[f"backbone{i}"], FEATURES)
    _, _, where, grid, *_ = calls["enhancer.0"][0][0]
    assert list(map(list, grid.shapes)) == g["spatial_shapes"].tolist()
    close(sampled(where[None], g), g["image_pos"], FEATURES)
    image, text = calls["enhancer.0.fusion"][0][1]
    close(sampled(image, g), g["fusion0_image"], FEATURES)
    close(text[..., channels], g["fusion0_text"], FEATURES)
    for i in range(6):
        image, text = calls[f"enhancer.{i}"][0][1]
        close(sampled(image, g), g["enhancer_image"][i], FEATURES)
        close(text[..., channels], g["enhancer_text"][i], FEATURES)
        close(
            calls["decoder.norm"][i][1][:, queries][..., channels], g["decoder_hidden"][i], FEATURES
        )
    close(out.logits[-1], g["final_logits"], FEATURES)
    close(out.boxes[-1], g["final_boxes"], BOXES)

    scores = class_scores(out.logits[-1], prompt.class_tokens)
    close(scores[:, queries], g["class_scores"], FEATURES)
    found = pick(out.boxes[-1, 0], scores[0], threshold=1, at_least=300)
    close(found.scores, g["det_scores"][0], FEATURES)
    # Near-equal scores may trade places, so look for each recorded detection among ours.
    theirs = g["det_boxes"][0] / g["image_sizes"][0].flip(0).repeat(2)
    same = (theirs[:, None] - found.boxes).abs().amax(2) < 2 * BOXES  # a corner is cx + w / 2
    assert (same & (g["det_labels"][0][:, None] == found.labels)).any(1).all()


@pytest.mark.parametrize(
    "name", ["t_train", "t_train_one_empty", "t_train_all_empty", "t_train_crowded"]
)
def test_training(stand_in, name):
    g = golden(name)
    model = mpi.load(stand_in("t", "mmdet")).requires_grad_()
    model.swin.requires_grad_(False)
    model.bert.requires_grad_(False)
    counts = g["gt_counts"].tolist()
    boxes = box_convert(g["gt_boxes"], "xyxy", "cxcywh") / g["image_sizes"][0].flip(0).repeat(2)
    targets = list(
        map(Target, g["gt_labels"].long().split(counts), boxes.split(counts), strict=True)
    )

    uniform = [g["draw_label_uniform"], g["draw_box_uniform"]]
    whole = [g["draw_label_replacement"].long(), (g["draw_box_sign"] > 0).long()]
    with (
        mock.patch("torch.rand", side_effect=uniform),
        mock.patch("torch.randint", side_effect=whole),
    ):
        denoising = shake(targets, model.config.denoising, torch.Generator())
    assert denoising.groups == g["dn_groups"]
    assert denoising.labels.tolist() == g["dn_labels"].tolist()
    close(denoising.boxes, g["dn_boxes"], BOXES)
    slots = denoising.labels.shape[1]  # ours follow the 900 queries, and mmdetection's come first
    assert torch.equal(denoising.blocked(900).roll((slots, slots), (0, 1)), g["dn_attention_mask"])

    out, prompt, calls = run(model, g, denoising)
    close(out.proposal_logits[:, g["query_index"]], g["encoder_logits"], FEATURES)
    close(out.denoised_logits[:, :, g["dn_index"].long()], g["dn_logits"], FEATURES)
    close(out.denoised_boxes[:, :, g["dn_index"].long()], g["dn_pred_boxes"], BOXES)

    logits = torch.cat([out.logits, out.proposal_logits[None]])
    boxes = torch.cat([out.boxes, out.proposal_boxes[None]])
    answers = match(logits, boxes, targets, prompt.class_tokens).tolist()
    queries = [
        [own.index(n) for own, N in zip(one_set, counts, strict=True) for n in range(N)]
        for one_set in answers
    ]
    assert queries == g["matched_queries"].tolist()

    terms = loss_terms(out, targets, prompt.class_tokens, denoising, targets)
    layers = ["d0.", "d1.", "d2.", "d3.", "d4.", ""]
    sets = [*layers, "enc_", *(f"{layer}dn_" for layer in layers)]
    names = [f"{prefix}loss_{term}" for prefix in sets for term in ("cls", "bbox", "iou")]
    theirs = g["loss_values"][[g["loss_names"].index(name) for name in names]]
    torch.testing.assert_close(terms.flatten(), theirs.float(), atol=1e-4, rtol=1e-4)

    neck = calls["neck"][0][1]
    neck.retain_grad()
    prompt.text.retain_grad()
    terms.sum().backward()
    assert relative_error(sampled(neck.grad, g), g["grad_neck"]) < 2e-3
    assert relative_error(neck.grad.norm(dim=2), g["grad_neck_norms"]) < 2e-3
    assert relative_error(prompt.text.grad, g["grad_text"].sum(0)) < 2e-3
    ours = {released_name(n, False, model.config): x.grad for n, x in model.named_parameters()}
    norms = torch.stack([ours[name].norm() for name in g["grad_param_names"]])
    torch.testing.assert_close(norms, g["grad_param_norms"].float(), rtol=2e-3, atol=1e-6)
