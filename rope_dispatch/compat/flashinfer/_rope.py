"""FlashInfer's rotations. Those without a table compute each angle in the kernel."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._base.checks import INDEX_DTYPES, check_device, check_int, check_tensor
from ..._base.tracing import is_traced
from ..._compile.library import register
from ..._config.fields import check_positive
from ..._packing import packed_positions
from .._shared import bridge, compiled, constants
from .._shared.arguments import (
    check_dims,
    check_number,
    flag,
    joined_table,
    require_tensor,
    sequence_count,
    shape_of,
    split_heads,
)
from .._shared.replay import replayed

_CACHE_NAMES = {"q": "query", "k": "key"} | bridge.JOINED_TABLE_NAMES
_NAMES = {"positions": "pos_ids"}
_RAGGED_NAMES = {"cu_seqlens": "indptr", "total_tokens": "len(q)"}
# The numbers that decide the frequencies. Only the llama31 calls have the last three.
_NUMBERS = "rope_scale", "rope_theta", "low_freq_factor", "high_freq_factor", "old_context_len"


@replayed("positions", "query", "key")
def apply_rope_with_cos_sin_cache(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True
) -> tuple[Tensor, Tensor]:
    """Return query and key rotated, as new tensors of the same shapes.

    Args:
        positions: `[T]`.
        query, key: `[T, heads * head_size]` or `[T, heads, head_size]`.
        cos_sin_cache: `[max_positions, rotary_dim]`: cos, then sin. The first rotary_dim channels of a head rotate.
        is_neox: Pair channel j with j + rotary_dim / 2, rather than 2j with 2j + 1.
    """
    q, k = _rotate_by_table(positions, query, key, head_size, cos_sin_cache, is_neox, False)
    return q.flatten(1) if query.ndim == 2 else q, k.flatten(1) if key.ndim == 2 else k


@replayed("positions", "query", "key")
def apply_rope_with_cos_sin_cache_inplace(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True
) -> None:
    """Like `apply_rope_with_cos_sin_cache`, but overwrite query and key."""
    _rotate_by_table(positions, query, key, head_size, cos_sin_cache, is_neox, True)


@replayed("pos_ids", "q", "k")
def apply_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:
    """Return q and k rotated. Pair j turns by `rope_theta ** (-2j / rotary_dim) / rope_scale` at each position.

    Args:
        q, k: `[T, heads, head_dim]`.
        pos_ids: `[T]`.
        rotary_dim: The first channels of each head, which rotate. It defaults to all of q's.
        interleave: Pair channel 2j with 2j + 1, rather than j with j + rotary_dim / 2.
    """
    return _rotate(q, k, pos_ids, rotary_dim, interleave, False, (rope_scale, rope_theta))


@replayed("pos_ids", "q", "k")
def apply_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    """Like `apply_rope_pos_ids`, but overwrite q and k."""
    _rotate(q, k, pos_ids, rotary_dim, interleave, True, (rope_scale, rope_theta))


def apply_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> tuple[Tensor, Tensor]:
    """Like `apply_rope_pos_ids`, for sequences packed end to end. A first launch finds their positions.

    Args:
        indptr: `[B + 1]`: where each sequence starts, then where the last one ends.
        offsets: `[B]`: the position of each sequence's first token.
    """
    return apply_rope_pos_ids(q, k, _ragged(q, indptr, offsets), rotary_dim, interleave, rope_scale, rope_theta)


def apply_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    """Like `apply_rope`, but overwrite q and k."""
    apply_rope_pos_ids_inplace(q, k, _ragged(q, indptr, offsets), rotary_dim, interleave, rope_scale, rope_theta)


@replayed("pos_ids", "q", "k")
def apply_llama31_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> tuple[Tensor, Tensor]:
    """Like `apply_rope_pos_ids`, with Llama 3.1's scaling.

    A pair that turns more than high_freq_factor times in old_context_len positions keeps its frequency. One that
    turns less than low_freq_factor times is slowed by rope_scale, and those between are blended.
    """
    numbers = rope_scale, rope_theta, low_freq_factor, high_freq_factor, old_context_len
    return _rotate(q, k, pos_ids, rotary_dim, interleave, False, numbers)


@replayed("pos_ids", "q", "k")
def apply_llama31_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    """Like `apply_llama31_rope_pos_ids`, but overwrite q and k."""
    numbers = rope_scale, rope_theta, low_freq_factor, high_freq_factor, old_context_len
    _rotate(q, k, pos_ids, rotary_dim, interleave, True, numbers)


def apply_llama31_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> tuple[Tensor, Tensor]:
    """Like `apply_rope`, with the scaling of `apply_llama31_rope_pos_ids`."""
    numbers = rope_scale, rope_theta, low_freq_factor, high_freq_factor, old_context_len
    return apply_llama31_rope_pos_ids(q, k, _ragged(q, indptr, offsets), rotary_dim, interleave, *numbers)


def apply_llama31_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    """Like `apply_llama31_rope`, but overwrite q and k."""
    numbers = rope_scale, rope_theta, low_freq_factor, high_freq_factor, old_context_len
    apply_llama31_rope_pos_ids_inplace(q, k, _ragged(q, indptr, offsets), rotary_dim, interleave, *numbers)


def _rotate_by_table(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool, inplace: bool
) -> tuple[Tensor, Tensor]:
    require_tensor("positions", positions)
    q, k = split_heads("query", query, head_size), split_heads("key", key, head_size)
    return bridge.rotate(_CACHE_NAMES, q, k, joined_table(cos_sin_cache, is_neox), positions, inplace=inplace)


def _rotate(
    q: Tensor, k: Tensor, positions: Tensor, rotary_dim: int | None, interleave: bool, inplace: bool, numbers: Any
) -> tuple[Tensor, Tensor]:
    shape = check_dims("q", q, "tokens", "heads", "head_dim")
    require_tensor("k", k)
    require_tensor("pos_ids", positions)
    width = shape[2] if rotary_dim is None else check_int("rotary_dim", rotary_dim)
    if width < 2 or width % 2 or width > shape[2]:
        raise ValueError(f"rotary_dim must be even, and from 2 to q's {shape[2]} channels, got {width}")
    floats = [check_number(_NUMBERS[place], number) for place, number in enumerate(numbers)]
    turns = _compiled_turns(positions, width, floats) if is_traced() else constants.constant(_turns, q, width, *numbers)
    table = constants.computed_table(turns, flag("interleave", interleave))
    return bridge.rotate(_NAMES, q, k, table, positions, inplace=inplace)


def _ragged(q: Tensor, indptr: Tensor, offsets: Tensor) -> Tensor:
    tokens = shape[0] if (shape := shape_of("q", q)) else 0
    sequence_count("indptr", indptr, "q", q)
    check_device("offsets", check_tensor("offsets", offsets, INDEX_DTYPES), "q", q.device)
    return bridge.in_callers_names(_RAGGED_NAMES, packed_positions, indptr, tokens, offsets)[0]


def _turns(device: torch.device, width: int, *numbers: float) -> Tensor:
    for name, number in zip(_NUMBERS, numbers, strict=False):
        check_positive(name, number)
    scale, theta, *llama = numbers
    frequencies = [theta ** (-2 * pair / width) for pair in range(width // 2)]
    kept = [0.0] * len(frequencies)
    if llama:
        low, high, length = llama
        if high <= low:
            raise ValueError(f"high_freq_factor must be above low_freq_factor = {low}, got {high}")
        kept = [(length * frequency / math.tau - low) / (high - low) for frequency in frequencies]
    return constants.blended_turns(device, frequencies, kept, scale)


def _copy_of_turns(like: Tensor, width: int, numbers: list[float]) -> Tensor:
    """A copy, since the compiler may reuse the memory of an op's result."""
    return constants.constant(_turns, like, width, *numbers).clone()


_compiled_turns = register(
    "rope_turns(Tensor like, int rotary_dim, float[] numbers) -> Tensor",
    _copy_of_turns,
    _copy_of_turns,
    compiled.LIBRARY,
)
