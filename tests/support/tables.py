import torch

from rope_dispatch._base.options import own_angles
from rope_dispatch._norm import norm_group
from rope_dispatch._ops import APPLY_COS_SIN
from rope_dispatch._ops.call import OWN_ANGLES
from rope_dispatch._routes.router import execute


def assert_same_table(table, other):
    assert torch.equal(table.cos, other.cos) and torch.equal(table.sin, other.sin)
    for name in ("style", "axes", "attention_factor", "softmax_scale_factor"):
        assert getattr(table, name) == getattr(other, name), name


def rotate_by_channel(q, k, cos, sin, style="half", offset=0, norms=(None, None), backend=None):
    """As the patch calls `apply_cos_sin`'s op on a model's doubled cos and sin, in the layout "bshd"."""
    table = own_angles(cos, sin, style, cos.shape[-1], by_channel=True)
    options = table, "bshd", offset, False, False, None, *(norm_group("norm", norm) for norm in norms)
    return execute(APPLY_COS_SIN, backend, (q, k), OWN_ANGLES, None, options)
