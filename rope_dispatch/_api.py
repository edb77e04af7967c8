"""The public ops. They run on every decoding step, so they only pack their arguments as `Options`."""

from typing import Any, Literal, overload

from torch import Tensor
from torch.compiler import is_compiling
from typing_extensions import TypeVar

from ._base.checks import check_flag, wrong_type
from ._base.options import own_angles
from ._cache import KVCache, MLACache
from ._norm import AnyNorm, norm_group
from ._ops import APPEND_KV, APPEND_MLA, APPLY_COS_SIN, MLA_ROPE, ROTARY_EMBEDDING
from ._ops.call import OWN_ANGLES
from ._routes import execute
from ._scales import DynamicScales, finishing_options
from ._table import RopeTable

Given = TypeVar("Given", Tensor, None, Tensor | None, default=None)  # its result is None only if it is


def rotary_embedding(
    q: Tensor,
    k: Given,
    table: RopeTable,
    positions: Tensor | int | None = None,
    *,
    layout: str | None = None,
    rotary_offset: int | None = None,
    inverse: bool = False,
    q_norm: AnyNorm | None = None,
    k_norm: AnyNorm | None = None,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
    q_scale: Tensor | DynamicScales | None = None,
    k_scale: Tensor | DynamicScales | None = None,
    q_factor: Tensor | None = None,
    inplace: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Given]:
    """Rotate each head of q and k by its token's position, with norms if they are given. Gradients flow.

    Args:
        q, k: Tensors in `layout`, each with its own strides and head count. k may be None.
        table: The angles, and which channels pair up.
        positions: None for 0..S-1, an int n for n..n+S-1, or an int32 or int64 tensor: `[T]` for
            "thd", otherwise `[B, S]`, `[1, S]` or `[S]`. In a tensor, -1 rotates as position 0.
            For a table with A `axes`, also `[A, T]`, `[A, B, S]` or `[A, 1, S]`. A table without
            rows also takes float32, which has no padding value and no bound.
        layout: "thd", "bshd", "bhsd" or "sbhd". With a tensor of positions it may be left out, and
            then means "thd" or "bshd", unless q or k is a transposed view.
        rotary_offset: The first of the `table.rotary_dim` channels that rotate. Others pass through. It defaults
            to 0, or to the end of each head for a table from the config of a model that rotates there.
        inverse: Apply the transposed rotation.
        q_norm, k_norm: Norms to apply in the same launch: a `HeadNorm`, or a `torch.nn.RMSNorm` or `LayerNorm`
            over one head or all of them.
        q_out, k_out: Tensors to write the results to, with any strides, in any dtype that a cache may have.
            Quantised ones hold codes, as a cache does. They cannot record a gradient.
        q_scale, k_scale: What a quantised output is divided by: an fp32 tensor of n entries, each for a run of
            neighbouring heads, or a `DynamicScales`, which the call fills.
        q_factor: An fp32 tensor with an entry for each token, shaped as positions of one axis. It multiplies all of
            q after the norm and the rotation, and has no gradient.
        inplace: Overwrite q and k, and return them. One that has an output is left alone.
        backend: "auto", a backend's name, or a comma-separated order of names.

    Returns:
        `(q, k)`, rotated, each in its input's shape. They are new tensors, unless `inplace` or an output is given.
        k is None if it was None.

    Raises:
        TypeError, ValueError: An argument has the wrong type, dtype, shape, device or value, or a tensor that the
            call writes overlaps another. Nothing has been written.
        IndexError: A position is outside the table. An accelerator reports that later: see `check_indices`.
        RuntimeError: An output would need a gradient, autograd forbids the write in place, or a storage was freed.
        BackendUnavailableError: No backend that was asked for can take the call.

    Example:
        >>> table = rd.RopeTable.build(64, max_positions=128)
        >>> q, k = torch.randn(2, 8, 5, 64), torch.randn(2, 2, 5, 64)  # 2 sequences of 5 tokens
        >>> q, k = rd.rotary_embedding(q, k, table, torch.arange(5), layout="bhsd", q_norm=torch.nn.RMSNorm(64))
        >>> q.shape, k.shape
        (torch.Size([2, 8, 5, 64]), torch.Size([2, 2, 5, 64]))
    """
    if not isinstance(table, RopeTable):
        raise wrong_type("table", table, "a RopeTable")
    if rotary_offset is None:
        rotary_offset = table._offset_in(q, k) if table._rotates_end else 0
    options: tuple[Any, ...] = table._group(), layout, rotary_offset, inverse, inplace
    is_finished = q_scale is not None or k_scale is not None or q_factor is not None
    if q_norm is not None or k_norm is not None or is_finished:
        options += None, norm_group("q_norm", q_norm, q), norm_group("k_norm", k_norm, k)
    if is_finished:
        options += None, None, None, *finishing_options(q_scale, k_scale, q_factor)
    tensors = (q, k) if q_out is None and k_out is None else (q, k, q_out, k_out)
    return execute(ROTARY_EMBEDDING, backend, tensors, positions, None, options)  # type: ignore[no-any-return]


def apply_cos_sin(
    q: Tensor,
    k: Given,
    cos: Tensor,
    sin: Tensor,
    *,
    layout: str,
    style: str = "half",
    rotary_dim: int | None = None,
    rotary_offset: int | None = None,
    q_norm: AnyNorm | None = None,
    k_norm: AnyNorm | None = None,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
    q_scale: Tensor | DynamicScales | None = None,
    k_scale: Tensor | DynamicScales | None = None,
    q_factor: Tensor | None = None,
    inplace: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Given]:
    """Like `rotary_embedding`, but with each token's own cos and sin in place of a table and positions.

    Args:
        cos, sin: `[T, pairs]` for "thd", otherwise `[B, S, pairs]`, `[1, S, pairs]` or `[S, pairs]`,
            with one column for each pair. Doubled columns raise, so of transformers' pass the first half. With as
            many dimensions as q they are in its `layout`, and their batch and head axes may have size 1.
        style: Which channels pair up, as in `RopeTable`.
        rotary_dim: Twice the columns of cos and sin. Stating it skips the check for doubled columns.
        q, k, layout, rotary_offset, q_norm, k_norm, q_out, k_out, q_scale, k_scale, q_factor, inplace, backend: As in
            `rotary_embedding`.

    Returns:
        `(q, k)`, as from `rotary_embedding`.

    Raises:
        ValueError: cos and sin hold each angle twice.
        TypeError, ValueError, RuntimeError, BackendUnavailableError: As in `rotary_embedding`.

    Example:
        >>> q = torch.tensor([[[1.0, 2.0]]])  # 1 token, 1 head and 1 pair
        >>> cos, sin = torch.tensor([[0.0]]), torch.tensor([[1.0]])  # a quarter turn
        >>> rd.apply_cos_sin(q, None, cos, sin, layout="thd")
        (tensor([[[-2.,  1.]]]), None)
    """
    angles = (cos, sin, style) if rotary_dim is None else own_angles(cos, sin, style, rotary_dim)
    options: tuple[Any, ...] = angles, layout, 0 if rotary_offset is None else rotary_offset, False, inplace
    is_finished = q_scale is not None or k_scale is not None or q_factor is not None
    if q_norm is not None or k_norm is not None or is_finished:
        options += None, norm_group("q_norm", q_norm, q), norm_group("k_norm", k_norm, k)
    if is_finished:
        options += None, None, None, *finishing_options(q_scale, k_scale, q_factor)
    tensors = (q, k) if q_out is None and k_out is None else (q, k, q_out, k_out)
    return execute(APPLY_COS_SIN, backend, tensors, OWN_ANGLES, None, options)  # type: ignore[no-any-return]


@overload
def append_kv(  # type: ignore[overload-overlap]
    k: Tensor,
    v: Tensor | None,
    cache: KVCache | None,
    slots: Tensor | None,
    table: RopeTable | None = None,
    positions: Tensor | None = None,
    *,
    q: Given = ...,
    layout: str | None = None,
    rotary_offset: int | None = None,
    q_norm: AnyNorm | None = None,
    k_norm: AnyNorm | None = None,
    v_norm: AnyNorm | None = None,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
    q_scale: Tensor | DynamicScales | None = None,
    q_factor: Tensor | None = None,
    return_k: Literal[True] = True,
    inplace: bool = False,
    backend: str | None = None,
) -> tuple[Given, Tensor]: ...


@overload
def append_kv(
    k: Tensor,
    v: Tensor | None,
    cache: KVCache | None,
    slots: Tensor | None,
    table: RopeTable | None = None,
    positions: Tensor | None = None,
    *,
    q: Given = ...,
    layout: str | None = None,
    rotary_offset: int | None = None,
    q_norm: AnyNorm | None = None,
    k_norm: AnyNorm | None = None,
    v_norm: AnyNorm | None = None,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
    q_scale: Tensor | DynamicScales | None = None,
    q_factor: Tensor | None = None,
    return_k: bool,
    inplace: bool = False,
    backend: str | None = None,
) -> tuple[Given, Tensor | None]: ...


def append_kv(
    k: Tensor,
    v: Tensor | None,
    cache: KVCache | None,
    slots: Tensor | None,
    table: RopeTable | None = None,
    positions: Tensor | None = None,
    *,
    q: Tensor | None = None,
    layout: str | None = None,
    rotary_offset: int | None = None,
    q_norm: AnyNorm | None = None,
    k_norm: AnyNorm | None = None,
    v_norm: AnyNorm | None = None,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
    q_scale: Tensor | DynamicScales | None = None,
    q_factor: Tensor | None = None,
    return_k: bool = True,
    inplace: bool = False,
    backend: str | None = None,
) -> Any:
    """Normalise and rotate q and k, and store k and v in the cache. For inference only.

    Args:
        k, v: The new tokens' keys and values, in `layout`. v is None if the cache's is.
        cache: Where they go. They are rounded once, to its dtype; a quantised one divides by scales and saturates.
            With None here and for `slots`, nothing is stored, as in an engine's warm-up run.
        slots: An int32 or int64 tensor, `[T]` or `[B, S]`, as made by `cache.slots`. A token with a
            negative slot is rotated as usual but not stored.
        table: Leave it out to store without rotating; q and k then come back as they are, or only normalised.
        positions: A tensor as in `rotary_embedding`. Required with a table, and refused without.
        q: Queries to rotate in the same launch.
        layout: As in `rotary_embedding`. Left out, it means "thd" or "bshd".
        v_norm: A norm for the values that are stored. v itself is never written.
        k_out: A tensor of k's dtype to write its result to.
        return_k: If False, k goes to the cache alone, and None is returned for it.
        rotary_offset, q_norm, k_norm, q_out, q_scale, q_factor, inplace, backend: As in `rotary_embedding`.

    Returns:
        `(q, k)`, normalised and rotated. q is None if it was left out, and k is None with `return_k=False`.

    Raises:
        IndexError: A slot is past the cache, or a position is outside the table. An accelerator reports that later:
            see `check_indices`.
        RuntimeError: An input or a norm's weight requires grad. Call it under `torch.no_grad()`.
        TypeError, ValueError, BackendUnavailableError: As in `rotary_embedding`.

    Example:
        >>> table = rd.RopeTable.build(64, max_positions=128)
        >>> cache = rd.KVCache(torch.zeros(32, 2, 64), torch.zeros(32, 2, 64))  # 32 slots
        >>> q, k, v = torch.randn(3, 12, 64).split([8, 2, 2], dim=1)  # 3 tokens
        >>> slots, positions = torch.tensor([16, 17, 18]), torch.arange(3)
        >>> q, k = rd.append_kv(k, v, cache, slots, table, positions, q=q)
        >>> torch.equal(cache.k[slots], k), torch.equal(cache.v[slots], v)
        (True, True)
    """
    if isinstance(cache, KVCache):
        cache_group = cache._group() if is_compiling() else cache._eager_group
    elif cache is None:
        cache_group = None
    else:
        raise wrong_type("cache", cache, "a KVCache")
    if table is not None and not isinstance(table, RopeTable):
        raise wrong_type("table", table, "a RopeTable or None")
    if rotary_offset is None:
        rotary_offset = table._offset_in(k, q) if table is not None and table._rotates_end else 0
    options: tuple[Any, ...]
    options = None if table is None else table._group(), layout, rotary_offset, False, inplace, cache_group
    is_finished = return_k is not True or q_scale is not None or q_factor is not None
    if q_norm is not None or k_norm is not None or v_norm is not None or is_finished:
        options += norm_group("q_norm", q_norm, q), norm_group("k_norm", k_norm, k), norm_group("v_norm", v_norm, v)
    if is_finished:
        options += None, _omits_k(return_k), *finishing_options(q_scale, None, q_factor)
    tensors = (k, v, q) if q_out is None and k_out is None else (k, v, q, q_out, k_out)
    return execute(APPEND_KV, backend, tensors, positions, slots, options)


def _omits_k(return_k: bool) -> bool | None:
    return None if check_flag("return_k", return_k) else True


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
    """Make multi-head latent attention's `(q, k, v)` from the up-projections. Gradients flow.

    R is `table.rotary_dim`, and `nope` counts the channels of a head of q that do not rotate.

    Args:
        q: `[..., q_heads, nope + R]`, in `layout`.
        kv: `[..., kv_heads, nope + v_width]`.
        k_pe: `[..., R]`, shared by all heads. A head axis of size 1 is accepted.
        inplace: Overwrite q, and return it. k is always new.
        table, positions, layout, backend: As in `rotary_embedding`.

    Returns:
        `(q, k, v)`. q has its last R channels rotated. Each head of k is kv's first `nope` channels followed by the
        rotated k_pe. v is the rest of kv, as a view.

    Raises:
        ValueError: The table has a Hadamard transform.
        TypeError, ValueError, IndexError, RuntimeError, BackendUnavailableError: As in `rotary_embedding`.

    Example:
        >>> table = rd.RopeTable.build(64, max_positions=128, style="interleaved")
        >>> q, kv, k_pe = torch.randn(3, 4, 128 + 64), torch.randn(3, 4, 128 + 128), torch.randn(3, 64)  # 3 tokens
        >>> q, k, v = rd.mla_rope(q, kv, k_pe, table, torch.arange(3))
        >>> k.shape, v.shape
        (torch.Size([3, 4, 192]), torch.Size([3, 4, 128]))
    """
    if not isinstance(table, RopeTable):
        raise wrong_type("table", table, "a RopeTable")
    options = table._group(), layout, 0, False, inplace
    outputs: tuple[Tensor, Tensor, Tensor] = execute(MLA_ROPE, backend, (q, kv, k_pe), positions, None, options)
    return outputs


@overload
def append_mla(  # type: ignore[overload-overlap]
    latent: Tensor,
    k_pe: Tensor | None,
    cache: MLACache | None,
    slots: Tensor | None,
    table: RopeTable | None = None,
    positions: Tensor | None = None,
    *,
    q: Given = ...,
    layout: str | None = None,
    q_nope: Tensor | None = None,
    q_norm: AnyNorm | None = None,
    latent_norm: AnyNorm | None = None,
    q_out: Tensor | None = None,
    q_scale: Tensor | DynamicScales | None = None,
    q_factor: Tensor | None = None,
    return_k: Literal[True] = True,
    inplace: bool = False,
    backend: str | None = None,
) -> tuple[Given, Tensor]: ...


@overload
def append_mla(
    latent: Tensor,
    k_pe: Tensor | None,
    cache: MLACache | None,
    slots: Tensor | None,
    table: RopeTable | None = None,
    positions: Tensor | None = None,
    *,
    q: Given = ...,
    layout: str | None = None,
    q_nope: Tensor | None = None,
    q_norm: AnyNorm | None = None,
    latent_norm: AnyNorm | None = None,
    q_out: Tensor | None = None,
    q_scale: Tensor | DynamicScales | None = None,
    q_factor: Tensor | None = None,
    return_k: bool,
    inplace: bool = False,
    backend: str | None = None,
) -> tuple[Given, Tensor | None]: ...


def append_mla(
    latent: Tensor,
    k_pe: Tensor | None,
    cache: MLACache | None,
    slots: Tensor | None,
    table: RopeTable | None = None,
    positions: Tensor | None = None,
    *,
    q: Tensor | None = None,
    layout: str | None = None,
    q_nope: Tensor | None = None,
    q_norm: AnyNorm | None = None,
    latent_norm: AnyNorm | None = None,
    q_out: Tensor | None = None,
    q_scale: Tensor | DynamicScales | None = None,
    q_factor: Tensor | None = None,
    return_k: bool = True,
    inplace: bool = False,
    backend: str | None = None,
) -> Any:
    """Rotate k_pe and the end of q, and store `latent` and k_pe in the cache. For inference only.

    Args:
        latent, k_pe: `[..., rank]` and `[..., table.rotary_dim]`, in `layout` less its head axis. A
            head axis of size 1 is accepted. k_pe is None if the cache's rope is.
        q: `[..., heads, width]`. Its last `table.rotary_dim` channels rotate in the same launch.
        layout: Left out, it means "thd" for slots of `[T]`, and "bshd" for `[B, S]`.
        q_nope: `[..., heads, N]`, joined in front of q before any norm. The result is N channels wider.
        latent_norm: A norm for the latent that is stored. `latent` itself is never written.
        inplace: Overwrite q and k_pe, and return them. With `q_nope` it needs `q_out`.
        cache, slots, table, positions, q_norm, q_out, q_scale, q_factor, return_k, backend: As in `append_kv`.

    Returns:
        `(q, k_pe)`, rotated. Each is None if it was None, and k_pe also with `return_k=False`.

    Raises:
        ValueError: The table has a Hadamard transform.
        TypeError, ValueError, IndexError, RuntimeError, BackendUnavailableError: As in `append_kv`.

    Example:
        >>> table = rd.RopeTable.build(64, max_positions=128, style="interleaved")
        >>> cache = rd.MLACache(torch.zeros(32, 512), torch.zeros(32, 64))  # 32 slots
        >>> q, latent, k_pe = torch.randn(3, 4, 512 + 64), torch.randn(3, 512), torch.randn(3, 64)  # 3 tokens
        >>> slots, positions = torch.tensor([16, 17, 18]), torch.arange(3)
        >>> q, k_pe = rd.append_mla(latent, k_pe, cache, slots, table, positions, q=q)
        >>> torch.equal(cache.latent[slots], latent), torch.equal(cache.rope[slots], k_pe)
        (True, True)
    """
    if isinstance(cache, MLACache):
        cache_group = cache._group() if is_compiling() else cache._eager_group
    elif cache is None:
        cache_group = None
    else:
        raise wrong_type("cache", cache, "an MLACache")
    if table is not None and not isinstance(table, RopeTable):
        raise wrong_type("table", table, "a RopeTable or None")
    options: tuple[Any, ...] = None if table is None else table._group(), layout, 0, False, inplace, cache_group
    is_finished = return_k is not True or q_scale is not None or q_factor is not None
    if q_norm is not None or latent_norm is not None or is_finished:
        options += norm_group("q_norm", q_norm, q, q_nope), None, None, norm_group("latent_norm", latent_norm, latent)
    if is_finished:
        options += _omits_k(return_k), *finishing_options(q_scale, None, q_factor)
    tensors = (latent, k_pe, q, q_nope) if q_out is None else (latent, k_pe, q, q_nope, q_out)
    return execute(APPEND_MLA, backend, tensors, positions, slots, options)
