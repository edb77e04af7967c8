"""The file of free functions behind the look-alike of the original Flux. Its globals are not its callers'."""

import torch
from torch.nn.functional import scaled_dot_product_attention as attend


def matrices(positions, width):
    angles = positions[..., None] / 100 ** torch.arange(0, 1, 2 / width, device=positions.device)
    rows = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1)
    return rows.unflatten(-1, (2, 2))[:, None]


def apply_rope(q, k, pe):
    def turned(x):
        pairs = x.float().unflatten(-1, (-1, 1, 2))
        return (pe[..., 0] * pairs[..., 0] + pe[..., 1] * pairs[..., 1]).flatten(-2).type_as(x)

    return turned(q), turned(k)


def attention(q, k, v, pe, mask=None, options={}):  # noqa: B006  (as ComfyUI's)
    if pe is not None:
        q, k = apply_rope(q, k, pe)
    return attend(q, k, v, mask, **options).transpose(1, 2).flatten(2)


def rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin
