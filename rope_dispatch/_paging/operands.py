"""Checks a cache's tensors, and says how to address them."""

from typing import Any

import torch
from torch import Tensor

from .._base.checks import FLOAT_DTYPES, check_alike, check_choice, check_device, check_tensor
from .._base.options import CacheGroup
from ..backends._reference.fp8 import FORMATS
from ..backends.job import ABSENT, ROWS, Operand

_DTYPES = (*FLOAT_DTYPES, *FORMATS)
# For each layout: its shapes in words, and the dimensions of (page, row, head) by the number of dimensions.
_Layout = tuple[str, dict[int, tuple[int, int, int]]]
_KV_LAYOUTS: dict[str, _Layout] = {
    "nhd": (
        "[pages, page_size, heads, width] or [slots, heads, width] in layout 'nhd'",
        {4: (0, 1, 2), 3: (ABSENT, 0, 1)},
    ),
    "hnd": ("[pages, heads, page_size, width] in layout 'hnd'", {4: (0, 2, 1)}),
}
_MLA_LAYOUT: _Layout = "[pages, page_size, width] or [slots, width]", {3: (0, 1, ABSENT), 2: ROWS}


def kv_operands(cache: CacheGroup) -> tuple[Operand, Operand]:
    layout = _KV_LAYOUTS[check_choice("the cache's layout", cache.layout, _KV_LAYOUTS)]
    keys, values = _pair("cache.k", cache.k, "cache.v", cache.v, layout)
    _check_scale("k_scale", cache.k_scale, keys)
    _check_scale("v_scale", cache.v_scale, values)
    return keys, values


def mla_operands(cache: CacheGroup) -> tuple[Operand, Operand]:
    operands = _pair("cache.latent", cache.k, "cache.rope", cache.v, _MLA_LAYOUT)
    _check_scale("scale", cache.k_scale, operands[0])
    return operands


def _pair(name: str, first: Tensor, second_name: str, second: Any, layout: _Layout) -> tuple[Operand, Operand]:
    shapes, axes = layout
    for label, tensor in ((name, first), (second_name, second)):
        if check_tensor(label, tensor, _DTYPES).ndim not in axes or tensor.numel() == 0:
            raise ValueError(f"{label} must be {shapes}, and not empty, got {list(tensor.shape)}")
    check_alike(second_name, second, name, first)
    if second.shape[:-1] != first.shape[:-1]:
        raise ValueError(
            f"{second_name} must have {name}'s shape {list(first.shape)} but for its width, got {list(second.shape)}"
        )
    return Operand(first, axes[first.ndim]), Operand(second, axes[second.ndim])


def _check_scale(name: str, scale: object, cache: Operand) -> None:
    if scale is None:
        return
    if cache.tensor.dtype not in FORMATS:
        raise ValueError(f"{name} is for fp8 caches, but this one has dtype {cache.tensor.dtype}")
    tensor = check_tensor(name, scale, (torch.float32,))
    check_device(name, tensor, "the cache", cache.tensor.device)
    if tensor.ndim > 1 or (tensor.numel() != 1 and tensor.numel() != cache.size(2)):
        per_head = f", or [{cache.size(2)}] with one entry a head" if cache.size(2) > 1 else ""
        raise ValueError(f"{name} must have shape [] or [1]{per_head}, got {list(tensor.shape)}")
