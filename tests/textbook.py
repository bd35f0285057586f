"""The plain forms of fusion and sampling, which the fast ones are checked and timed against."""

import torch.nn.functional as F


def textbook_fusion(f, image, text):
    def heads(x):
        return x.unflatten(2, (f.heads, -1)).transpose(1, 2)

    image, text = f.image_norm(image), f.text_norm(text)
    queries, keys = heads(f.image_query(image)), heads(f.text_key(text))
    logits = queries @ keys.mT / keys.shape[-1] ** 0.5
    from_text = (logits.softmax(-1) @ heads(f.text_value(text))).transpose(1, 2).flatten(2)
    from_image = (logits.mT.softmax(-1) @ heads(f.image_value(image))).transpose(1, 2).flatten(2)
    image = image + f.image_gamma * f.image_out(from_text)
    return image, text + f.text_gamma * f.text_out(from_image)


def textbook_sample(value, grid, reference, offsets, weights):
    B, _, heads, _, _ = weights.shape
    xy = reference[:, :, None, None, None] + offsets / grid.sizes[:, None]
    xy = xy.permute(3, 0, 2, 1, 4, 5).flatten(1, 2)  # (levels, B * heads, Q, points, 2)
    total = 0
    for level, x in enumerate(value.split(grid.counts, dim=1)):
        maps = x.mT.reshape(B * heads, -1, *grid.shapes[level])
        samples = F.grid_sample(maps, 2 * xy[level] - 1, align_corners=False)
        share = weights[:, :, :, level].transpose(1, 2).flatten(0, 1)[:, None]
        total = total + (samples * share).sum(-1)
    return total.reshape(B, value.shape[-1], -1).mT
