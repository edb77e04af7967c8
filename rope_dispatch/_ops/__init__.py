"""Each op's descriptor: how its arguments are checked, what job they make, and its gradient.

A validator may look at anything about a tensor but its values and its address, and at no other state:
a backend may skip it for a call that matches an earlier one, and torch.compile traces it.
"""

from .append import APPEND_KV, APPEND_MLA
from .gather import GATHER
from .mla import MLA_ROPE, MLA_ROPE_BACKWARD
from .move import MOVE
from .norm_gradients import NORM_GRADIENTS
from .rotary import APPLY_COS_SIN, ROTARY_EMBEDDING

__all__ = [
    "APPEND_KV",
    "APPEND_MLA",
    "APPLY_COS_SIN",
    "GATHER",
    "MLA_ROPE",
    "MLA_ROPE_BACKWARD",
    "MOVE",
    "NORM_GRADIENTS",
    "ROTARY_EMBEDDING",
]
