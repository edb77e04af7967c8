"""Calls of `sglang.kernels.ops.attention.rope`."""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from .._base.checks import FLOAT_DTYPES, check_device, check_int, check_tensor
from . import _arguments, _bridge, _compiled

__all__ = ["apply_rope_inplace", "apply_rope_inplace_with_kvcache"]

_NAMES = {
    "cache.k": "k_cache",
    "cache.v": "v_cache",
    "slots": "out_loc",
    "append_kv": "apply_rope_inplace_with_kvcache",
} | _arguments.JOINED_TABLE_NAMES
_NAMES_FOR_K_ALONE = _NAMES | {"q": "k"}


def apply_rope_inplace(
    q: Tensor, k: Tensor, cos_sin_cache: Tensor, positions: Tensor, *, is_neox: bool, rope_dim: int = 0
) -> None:
    """Rotate q and k in place.

    Args:
        q, k: `[T, heads, rope_dim]`. They may differ in dtype, which takes a second launch.
        cos_sin_cache: `[max_positions, rope_dim]`: cos, then sin.
        positions: `[T]`.
        is_neox: Pair channel j with j + rope_dim / 2, rather than 2j with 2j + 1.
        rope_dim: The width of `cos_sin_cache`, or 0 to read it from there.
    """
    table = _table(cos_sin_cache, is_neox, rope_dim)
    _arguments.shape_of("positions", positions)  # an int would pass for a first position
    if _share_a_launch(q, k, cos_sin_cache):
        _bridge.rotate(_NAMES, q, k, table, positions, "thd", True)
    else:
        _bridge.rotate(_NAMES_FOR_K_ALONE, k, None, table, positions, "thd", True)
        _bridge.rotate(_NAMES, q, None, table, positions, "thd", True)


def apply_rope_inplace_with_kvcache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    out_loc: Tensor,
    *,
    is_neox: bool,
    rope_dim: int = 0,
) -> None:
    """Rotate q and k in place, and store k and v.

    Args:
        v: `[T, kv_heads, head_dim]` or `[T, kv_heads * head_dim]`.
        k_cache, v_cache: `[slots, kv_heads * head_dim]`.
        out_loc: `[T]`, each token's slot. A token with a negative one is rotated but not stored.
        q, k, cos_sin_cache, positions, is_neox, rope_dim: As in `apply_rope_inplace`.
    """
    table = _table(cos_sin_cache, is_neox, rope_dim)
    together = _share_a_launch(q, k, cos_sin_cache)
    arguments = q if together else None, k, v, k_cache, v_cache, *table, positions, out_loc
    if is_compiling():  # Inductor loses the offsets of views that a custom op mutates
        new_q, new_k = _compiled_store(*arguments)
        k.copy_(new_k)
        if together:
            q.copy_(new_q)
    else:
        _store(*arguments, None, True)
    if not together:
        _bridge.rotate(_NAMES, q, None, table, positions, "thd", True)


def _table(cos_sin_cache: Tensor, is_neox: bool, rope_dim: int) -> _bridge.Table:
    table = _arguments.joined_table(cos_sin_cache, is_neox)
    if rope_dim and check_int("rope_dim", rope_dim) != cos_sin_cache.shape[1]:
        raise ValueError(f"rope_dim must be 0 or the width of cos_sin_cache, {cos_sin_cache.shape[1]}, got {rope_dim}")
    return table


def _share_a_launch(q: Tensor, k: Tensor, cos_sin_cache: Tensor) -> bool:
    """If they do not, q goes second, so it is checked here, before k is written."""
    if isinstance(q, Tensor) and isinstance(k, Tensor) and q.dtype is k.dtype:
        return True
    check_device("q", check_tensor("q", q, FLOAT_DTYPES), "k", check_tensor("k", k, FLOAT_DTYPES).device)
    if q.ndim != 3 or q.shape[:1] != k.shape[:1] or q.shape[2] < cos_sin_cache.shape[1]:
        raise ValueError(
            f"q must be [tokens, heads, {cos_sin_cache.shape[1]}] to match k {list(k.shape)}, got {list(q.shape)}"
        )
    return False


def _store(
    q: Tensor | None,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cos: Tensor,
    sin: Tensor,
    style: str | None,
    positions: Tensor,
    out_loc: Tensor,
    backend: str | None,
    inplace: bool,
) -> Any:
    shape = k.shape
    if len(shape) != 3 or shape[2] == 0:
        raise ValueError(f"k must be [tokens, heads, head_dim], got {list(shape)}")
    v = _arguments.split_heads("v", v, shape[2])
    k_cache = _arguments.split_heads("k_cache", k_cache, shape[2])
    v_cache = _arguments.split_heads("v_cache", v_cache, shape[2])
    return _bridge.append_kv(
        _NAMES, backend, k, v, k_cache, v_cache, out_loc, "nhd", None, None, q, (cos, sin, style), positions, inplace
    )


def _store_out_of_place(*arguments: Any) -> tuple[Tensor, Tensor]:
    q, k = _store(*arguments, inplace=False)  # type: ignore[misc]
    return k.new_empty(0) if q is None else q, k


_compiled_store = _compiled.register_store(
    "apply_rope_with_kvcache",
    "Tensor? q, Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor cos, Tensor sin, str style, "
    "Tensor positions, Tensor out_loc",
    _store_out_of_place,
    "(Tensor, Tensor)",
)
