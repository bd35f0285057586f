"""transformers' Grounding DINO behind our model's interface, with p_i added by hooks."""

import json

import torch
from helpers import ROOT
from transformers import MMGroundingDinoConfig, MMGroundingDinoForObjectDetection

from mpi.gdino.model import Output


class Peer:
    def __init__(self, folder, variant):
        config = json.loads(
            (ROOT / f"tests/reference/keys/hub_config_swin_{variant}.json").read_text()
        )
        config |= {"decoder_bbox_embed_share": False, "decoder_cls_embed_share": False}
        self.model = MMGroundingDinoForObjectDetection.from_pretrained(
            folder, config=MMGroundingDinoConfig(**config)
        ).requires_grad_(False)

    def __call__(self, pixels, prompt, p, denoising=None):
        """Every layer's predictions, as the loss needs them. It runs no denoising queries."""
        model, ids = self.model, prompt.ids.expand(len(pixels), -1)
        logits, boxes = [], []
        hooks = self.insert(p)
        for head in model.class_embed:
            hooks.append(head.register_forward_hook(lambda _, args, out: logits.append(out)))
        out = model(pixels, ids, attention_mask=torch.ones_like(ids))
        for hook in hooks:
            hook.remove()

        starts = [out.init_reference_points, *out.intermediate_reference_points.unbind(1)]
        for i, head in enumerate(model.bbox_embed):
            moved = head(out.intermediate_hidden_states[:, i]) + starts[i].logit(1e-5)
            boxes.append(moved.sigmoid())
        T = ids.shape[1]
        logits, boxes = torch.stack(logits[-6:])[..., :T].float(), torch.stack(boxes).float()
        proposals = out.encoder_logits[..., :T].float(), out.encoder_pred_boxes.float()
        K = denoising.labels.shape[1] if denoising else 0
        denoised = logits.new_zeros(6, len(ids), K, T), boxes.new_full((6, len(ids), K, 4), 0.5)
        return Output(logits, boxes, *proposals, *denoised)

    def insert(self, p):
        model = self.model.model

        def after(module, name):
            return module.register_forward_hook(lambda _, args, out: out + p[name])

        def before(module, **names):
            def add(_, args, kwargs):
                return args, kwargs | {key: kwargs[key] + p[name] for key, name in names.items()}

            return module.register_forward_pre_hook(add, with_kwargs=True)

        hooks = [
            after(model.text_projection, "bert"),
            before(model.encoder, vision_features="swin"),
        ]
        for i, layer in enumerate(model.encoder.layers):
            hooks.append(after(layer.text_enhancer_layer.layer_norm_before, f"enhancer.{i}.text"))
            hooks.append(after(layer.deformable_layer.self_attn_layer_norm, f"enhancer.{i}.image"))
        for i, layer in enumerate(model.decoder.layers):
            text, image = f"decoder.{i}.text", f"decoder.{i}.image"
            hooks.append(
                before(layer, text_encoder_hidden_states=text, vision_encoder_hidden_states=image)
            )
        return hooks
