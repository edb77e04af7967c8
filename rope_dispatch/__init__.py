"""Rotary position embedding and KV-cache append, on the fastest backend that the device has.

`hf.patch` speeds up an existing model. In a layer of your own, make a `RopeTable` and call `rotary_embedding`, or
`append_kv` to fill a `KVCache` too. `compat` offers other libraries' calls.

In shapes, B counts sequences, S the tokens of each, and T the tokens of all when they are packed end to end. A layout
such as "bshd" spells a tensor's axes, with h for the heads and d for their channels. Every example assumes:

    >>> import torch
    >>> import rope_dispatch as rd
"""

from . import compat, hf
from ._api import append_kv, append_mla, apply_cos_sin, mla_rope, rotary_embedding
from ._cache import KVCache, MLACache
from ._dispatch import BackendUnavailableError, available_backends, use_backend, warmup
from ._dispatch.bad_indices import check_indices
from ._explain import explain
from ._move import move_tokens
from ._norm import HeadNorm
from ._packing import packed_positions
from ._scales import DynamicScales
from ._table import RopeTable

__version__ = "0.2.0"

__all__ = [
    "BackendUnavailableError",
    "DynamicScales",
    "HeadNorm",
    "KVCache",
    "MLACache",
    "RopeTable",
    "append_kv",
    "append_mla",
    "apply_cos_sin",
    "available_backends",
    "check_indices",
    "compat",
    "explain",
    "hf",
    "mla_rope",
    "move_tokens",
    "packed_positions",
    "rotary_embedding",
    "use_backend",
    "warmup",
]
