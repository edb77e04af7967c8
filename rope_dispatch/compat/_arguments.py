"""The peers' ways to pass tables and heads, as views that our ops take. Nothing here copies."""

import torch
from torch import Tensor

from .._base.checks import check_int, wrong_type
from ._bridge import Names, Table

JOINED_TABLE_NAMES: Names = dict.fromkeys(("table", "table.cos", "table.sin"), "cos_sin_cache")
_TOKEN_AXES = {1: "tokens", 2: "batch, sequence"}


def shape_of(name: str, value: object) -> torch.Size:
    if not isinstance(value, Tensor):
        raise wrong_type(name, value, "a tensor")
    return value.shape


def flag(name: str, value: object) -> bool:
    """The peers take 0 and 1 too."""
    if not isinstance(value, int):
        raise wrong_type(name, value, "True or False")
    return bool(value)


def joined_table(cos_sin_cache: Tensor, is_neox: bool) -> Table:
    shape = shape_of("cos_sin_cache", cos_sin_cache)
    if len(shape) != 2 or shape[1] % 2 or shape[0] == 0 or shape[1] == 0:
        raise ValueError(f"cos_sin_cache must be [max_positions, an even rotary_dim] and not empty, got {list(shape)}")
    if not cos_sin_cache.is_floating_point():
        raise TypeError(f"cos_sin_cache must have a floating-point dtype, got {cos_sin_cache.dtype}")
    pairs = shape[1] // 2
    cos, sin = cos_sin_cache.split_with_sizes((pairs, pairs), 1)
    return cos, sin, "half" if flag("is_neox", is_neox) else "interleaved"


def split_heads(name: str, tensor: Tensor, head_size: int, token_dims: int = 1) -> Tensor:
    """Splitting one dimension is a view whatever the strides, so a write always reaches the caller's memory."""
    if type(head_size) is not int or head_size < 1:
        head_size = check_int("head_size", head_size, minimum=1)
    shape = shape_of(name, tensor)
    head_dims = len(shape) - token_dims
    if head_dims == 1 and shape[-1] % head_size == 0:
        return torch.unflatten(tensor, -1, (shape[-1] // head_size, head_size))
    if head_dims == 2 and shape[-1] == head_size:
        return tensor
    tokens = _TOKEN_AXES[token_dims]
    raise ValueError(
        f"{name} must be [{tokens}, heads * {head_size}] or [{tokens}, heads, {head_size}] "
        f"for a head size of {head_size}, got {list(shape)}"
    )
