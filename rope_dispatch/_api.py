"""The public ops. They run on every decoding step, so they only unpack their arguments."""

from typing import Any, NoReturn, overload

from torch import Tensor
from torch.compiler import is_compiling

from . import _validate
from ._cache import KVCache
from ._checks import wrong_type
from ._route import execute
from ._table import RopeTable


def _refuse_norm() -> NoReturn:
    raise NotImplementedError("q_norm and k_norm are not supported yet; normalise q and k before the call")


@overload
def rotary_embedding(
    q: Tensor,
    k: Tensor,
    table: RopeTable,
    positions: Tensor | int | None = None,
    *,
    layout: str | None = None,
    rotary_offset: int = 0,
    inverse: bool = False,
    q_norm: None = None,
    k_norm: None = None,
    inplace: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]: ...


@overload
def rotary_embedding(
    q: Tensor,
    k: Tensor | None,
    table: RopeTable,
    positions: Tensor | int | None = None,
    *,
    layout: str | None = None,
    rotary_offset: int = 0,
    inverse: bool = False,
    q_norm: None = None,
    k_norm: None = None,
    inplace: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor | None]: ...


def rotary_embedding(
    q: Tensor,
    k: Tensor | None,
    table: RopeTable,
    positions: Tensor | int | None = None,
    *,
    layout: str | None = None,
    rotary_offset: int = 0,
    inverse: bool = False,
    q_norm: None = None,
    k_norm: None = None,
    inplace: bool = False,
    backend: str | None = None,
) -> Any:
    """Rotate each head of q and k by its token's position, and return `(q, k)`.

    Args:
        q, k: Tensors in `layout`, each with its own strides and head count. k may be None.
        table: The angles, and which channels pair up.
        positions: None for 0..S-1, an int n for n..n+S-1, or an int32 or int64 tensor: `[T]` for
            "thd", otherwise `[B, S]`, `[1, S]` or `[S]`. In a tensor, -1 rotates as position 0.
        layout: "thd", "bshd", "bhsd" or "sbhd". With a tensor of positions it may be left out, and
            then means "thd" or "bshd".
        rotary_offset: The first of the `table.rotary_dim` channels that rotate. Others pass through.
        inverse: Apply the transposed rotation.
        q_norm, k_norm: Reserved; must be None.
        inplace: Overwrite q and k, and return them.
        backend: "auto", a backend's name, or a comma-separated order of names.
    """
    if not isinstance(table, RopeTable):
        raise wrong_type("table", table, "a RopeTable")
    if q_norm is not None or k_norm is not None:
        _refuse_norm()
    settings = (table.cos, table.sin, table.style, layout, rotary_offset, inverse, inplace)
    return execute(_validate.rotary_embedding, backend, (q, k), positions, None, settings)


@overload
def apply_cos_sin(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    layout: str,
    style: str = "half",
    rotary_offset: int = 0,
    inplace: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]: ...


@overload
def apply_cos_sin(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    layout: str,
    style: str = "half",
    rotary_offset: int = 0,
    inplace: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor | None]: ...


def apply_cos_sin(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    layout: str,
    style: str = "half",
    rotary_offset: int = 0,
    inplace: bool = False,
    backend: str | None = None,
) -> Any:
    """Like `rotary_embedding`, but with each token's own cos and sin in place of a table and positions.

    Args:
        cos, sin: `[T, pairs]` for "thd", otherwise `[B, S, pairs]`, `[1, S, pairs]` or `[S, pairs]`,
            with one column for each pair. Of transformers' cos and sin, pass the first half.
        style: Which channels pair up, as in `RopeTable`.
        q, k, layout, rotary_offset, inplace, backend: As in `rotary_embedding`.
    """
    settings = (cos, sin, style, layout, rotary_offset, False, inplace)
    return execute(_validate.apply_cos_sin, backend, (q, k), _validate.PER_TOKEN, None, settings)


@overload
def append_kv(
    k: Tensor,
    v: Tensor,
    cache: KVCache,
    slots: Tensor,
    table: RopeTable | None = None,
    positions: Tensor | None = None,
    *,
    q: Tensor,
    layout: str | None = None,
    rotary_offset: int = 0,
    q_norm: None = None,
    k_norm: None = None,
    inplace: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]: ...


@overload
def append_kv(
    k: Tensor,
    v: Tensor,
    cache: KVCache,
    slots: Tensor,
    table: RopeTable | None = None,
    positions: Tensor | None = None,
    *,
    q: Tensor | None = None,
    layout: str | None = None,
    rotary_offset: int = 0,
    q_norm: None = None,
    k_norm: None = None,
    inplace: bool = False,
    backend: str | None = None,
) -> tuple[Tensor | None, Tensor]: ...


def append_kv(
    k: Tensor,
    v: Tensor,
    cache: KVCache,
    slots: Tensor,
    table: RopeTable | None = None,
    positions: Tensor | None = None,
    *,
    q: Tensor | None = None,
    layout: str | None = None,
    rotary_offset: int = 0,
    q_norm: None = None,
    k_norm: None = None,
    inplace: bool = False,
    backend: str | None = None,
) -> Any:
    """Rotate q and k, store k and v in the cache, and return `(q or None, k)`. For inference only.

    Args:
        k, v: The new tokens' keys and values, in `layout`.
        cache: Where they go. They are cast to its dtype.
        slots: An int32 or int64 tensor, `[T]` or `[B, S]`, as made by `cache.slots`. A token with a
            negative slot is rotated as usual but not stored.
        table: Leave it out to store without rotating; q and k then come back as they are.
        positions: A tensor as in `rotary_embedding`. Required with a table, and refused without.
        q: Queries to rotate in the same launch.
        layout: As in `rotary_embedding`. Left out, it means "thd" or "bshd".
        rotary_offset, q_norm, k_norm, inplace, backend: As in `rotary_embedding`.
    """
    if not isinstance(cache, KVCache):
        raise wrong_type("cache", cache, "a KVCache")
    if q_norm is not None or k_norm is not None:
        _refuse_norm()
    if table is None:
        cos = sin = style = None
    elif isinstance(table, RopeTable):
        cos, sin, style = table.cos, table.sin, table.style
    else:
        raise wrong_type("table", table, "a RopeTable or None")
    stores = cache._compiled_form if is_compiling() else cache._eager_form
    settings = (cos, sin, style, layout, rotary_offset, False, inplace, *stores)
    return execute(_validate.append_kv, backend, (k, v, q), positions, slots, settings)


def mla_rope(
    q: Tensor,
    kv: Tensor,
    k_pe: Tensor,
    table: RopeTable,
    positions: Tensor | int | None = None,
    *,
    layout: str | None = None,
    inplace: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Make multi-head latent attention's `(q, k, v)` from the up-projections.

    With R = `table.rotary_dim`, q comes back with its last R channels rotated. Each head of k is
    kv's first `nope` channels followed by the rotated k_pe. v is the rest of kv, as a view.

    Args:
        q: `[..., q_heads, nope + R]`, in `layout`.
        kv: `[..., kv_heads, nope + v_width]`.
        k_pe: `[..., R]`, shared by all heads. A head axis of size 1 is accepted.
        inplace: Overwrite q, and return it. k is always new.
        table, positions, layout, backend: As in `rotary_embedding`.
    """
    if not isinstance(table, RopeTable):
        raise wrong_type("table", table, "a RopeTable")
    settings = (table.cos, table.sin, table.style, layout, 0, False, inplace)
    outputs: tuple[Tensor, Tensor, Tensor] = execute(
        _validate.mla_rope, backend, (q, kv, k_pe), positions, None, settings
    )
    return outputs
