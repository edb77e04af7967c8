"""The public ops. They run on every decoding step, so they only pack their arguments as `Options`."""

from typing import Any, overload

from torch import Tensor
from torch.compiler import is_compiling

from ._base.checks import wrong_type
from ._cache import KVCache, MLACache
from ._norm import HeadNorm, norm_group
from ._ops import APPEND_KV, APPEND_MLA, APPLY_COS_SIN, MLA_ROPE, ROTARY_EMBEDDING
from ._ops.call import OWN_ANGLES
from ._routes import execute
from ._table import RopeTable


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
    q_norm: HeadNorm | None = None,
    k_norm: HeadNorm | None = None,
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
    q_norm: HeadNorm | None = None,
    k_norm: HeadNorm | None = None,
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
    q_norm: HeadNorm | None = None,
    k_norm: HeadNorm | None = None,
    inplace: bool = False,
    backend: str | None = None,
) -> Any:
    """Rotate each head of q and k by its token's position, and return `(q, k)`.

    Args:
        q, k: Tensors in `layout`, each with its own strides and head count. k may be None.
        table: The angles, and which channels pair up.
        positions: None for 0..S-1, an int n for n..n+S-1, or an int32 or int64 tensor: `[T]` for
            "thd", otherwise `[B, S]`, `[1, S]` or `[S]`. In a tensor, -1 rotates as position 0.
            For a table with A `axes`, also `[A, T]`, `[A, B, S]` or `[A, 1, S]`.
        layout: "thd", "bshd", "bhsd" or "sbhd". With a tensor of positions it may be left out, and
            then means "thd" or "bshd".
        rotary_offset: The first of the `table.rotary_dim` channels that rotate. Others pass through.
        inverse: Apply the transposed rotation.
        q_norm, k_norm: RMSNorm over each head, before the rotation.
        inplace: Overwrite q and k, and return them.
        backend: "auto", a backend's name, or a comma-separated order of names.
    """
    if not isinstance(table, RopeTable):
        raise wrong_type("table", table, "a RopeTable")
    options: tuple[Any, ...] = table._group(), layout, rotary_offset, inverse, inplace
    if q_norm is not None or k_norm is not None:
        options += None, norm_group("q_norm", q_norm), norm_group("k_norm", k_norm)
    return execute(ROTARY_EMBEDDING, backend, (q, k), positions, None, options)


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
    q_norm: HeadNorm | None = None,
    k_norm: HeadNorm | None = None,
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
    q_norm: HeadNorm | None = None,
    k_norm: HeadNorm | None = None,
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
    q_norm: HeadNorm | None = None,
    k_norm: HeadNorm | None = None,
    inplace: bool = False,
    backend: str | None = None,
) -> Any:
    """Like `rotary_embedding`, but with each token's own cos and sin in place of a table and positions.

    Args:
        cos, sin: `[T, pairs]` for "thd", otherwise `[B, S, pairs]`, `[1, S, pairs]` or `[S, pairs]`,
            with one column for each pair. Of transformers' cos and sin, pass the first half.
        style: Which channels pair up, as in `RopeTable`.
        q, k, layout, rotary_offset, q_norm, k_norm, inplace, backend: As in `rotary_embedding`.
    """
    options: tuple[Any, ...] = (cos, sin, style), layout, rotary_offset, False, inplace
    if q_norm is not None or k_norm is not None:
        options += None, norm_group("q_norm", q_norm), norm_group("k_norm", k_norm)
    return execute(APPLY_COS_SIN, backend, (q, k), OWN_ANGLES, None, options)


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
    q_norm: HeadNorm | None = None,
    k_norm: HeadNorm | None = None,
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
    q_norm: HeadNorm | None = None,
    k_norm: HeadNorm | None = None,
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
    q_norm: HeadNorm | None = None,
    k_norm: HeadNorm | None = None,
    inplace: bool = False,
    backend: str | None = None,
) -> Any:
    """Normalise and rotate q and k, store k and v in the cache, and return `(q or None, k)`. For inference only.

    Args:
        k, v: The new tokens' keys and values, in `layout`.
        cache: Where they go. They are rounded once, to its dtype; an fp8 cache divides by its scales and saturates.
        slots: An int32 or int64 tensor, `[T]` or `[B, S]`, as made by `cache.slots`. A token with a
            negative slot is rotated as usual but not stored.
        table: Leave it out to store without rotating; q and k then come back as they are, or only normalised.
        positions: A tensor as in `rotary_embedding`. Required with a table, and refused without.
        q: Queries to rotate in the same launch.
        layout: As in `rotary_embedding`. Left out, it means "thd" or "bshd".
        rotary_offset, q_norm, k_norm, inplace, backend: As in `rotary_embedding`.
    """
    if not isinstance(cache, KVCache):
        raise wrong_type("cache", cache, "a KVCache")
    if table is not None and not isinstance(table, RopeTable):
        raise wrong_type("table", table, "a RopeTable or None")
    cache_group = cache._compiled_group if is_compiling() else cache._eager_group
    options: tuple[Any, ...]
    options = None if table is None else table._group(), layout, rotary_offset, False, inplace, cache_group
    if q_norm is not None or k_norm is not None:
        options += norm_group("q_norm", q_norm), norm_group("k_norm", k_norm)
    return execute(APPEND_KV, backend, (k, v, q), positions, slots, options)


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
    options = table._group(), layout, 0, False, inplace
    outputs: tuple[Tensor, Tensor, Tensor] = execute(MLA_ROPE, backend, (q, kv, k_pe), positions, None, options)
    return outputs


@overload
def append_mla(
    latent: Tensor,
    k_pe: Tensor,
    cache: MLACache,
    slots: Tensor,
    table: RopeTable | None = None,
    positions: Tensor | None = None,
    *,
    q: Tensor,
    layout: str | None = None,
    inplace: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]: ...


@overload
def append_mla(
    latent: Tensor,
    k_pe: Tensor,
    cache: MLACache,
    slots: Tensor,
    table: RopeTable | None = None,
    positions: Tensor | None = None,
    *,
    q: Tensor | None = None,
    layout: str | None = None,
    inplace: bool = False,
    backend: str | None = None,
) -> tuple[Tensor | None, Tensor]: ...


def append_mla(
    latent: Tensor,
    k_pe: Tensor,
    cache: MLACache,
    slots: Tensor,
    table: RopeTable | None = None,
    positions: Tensor | None = None,
    *,
    q: Tensor | None = None,
    layout: str | None = None,
    inplace: bool = False,
    backend: str | None = None,
) -> Any:
    """Rotate k_pe and the end of q, store `latent` and k_pe, and return `(q or None, k_pe)`. For inference only.

    Args:
        latent, k_pe: `[..., rank]` and `[..., table.rotary_dim]`, in `layout` less its head axis. A
            head axis of size 1 is accepted.
        q: `[..., heads, width]`. Its last `table.rotary_dim` channels rotate in the same launch.
        layout: Left out, it means "thd" for slots of `[T]`, and "bshd" for `[B, S]`.
        inplace: Overwrite q and k_pe, and return them.
        cache, slots, table, positions, backend: As in `append_kv`.
    """
    if not isinstance(cache, MLACache):
        raise wrong_type("cache", cache, "an MLACache")
    if table is not None and not isinstance(table, RopeTable):
        raise wrong_type("table", table, "a RopeTable or None")
    cache_group = cache._compiled_group if is_compiling() else cache._eager_group
    options = None if table is None else table._group(), layout, 0, False, inplace, cache_group
    return execute(APPEND_MLA, backend, (latent, k_pe, q), positions, slots, options)
