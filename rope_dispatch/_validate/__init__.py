"""Checks each op's arguments, and says what job they make.

These functions may look at anything about a tensor but its values and its address, and at no other
state: a backend may skip them for a call that matches an earlier one, and torch.compile traces them.
"""

from .append import append_kv, append_mla
from .common import NO_CACHE, PER_TOKEN, Checked, Settings
from .mla import mla_rope, mla_rope_backward
from .rotary import apply_cos_sin, norm_backward, rotary_embedding

__all__ = [
    "NO_CACHE",
    "PER_TOKEN",
    "Checked",
    "Settings",
    "append_kv",
    "append_mla",
    "apply_cos_sin",
    "mla_rope",
    "mla_rope_backward",
    "norm_backward",
    "rotary_embedding",
]
