"""Calls of `megatron.core.fusions.fused_mla_yarn_rope_apply`."""

from typing import Any

import torch
from torch import Tensor

from .._base.checks import check_int
from .._base.options import Options, TableGroup
from .._base.tracing import needs_grad
from .._ops.mla import MLA_ROPE, MLA_ROPE_BACKWARD
from .._packing import packed_positions
from .._routes import execute
from ._shared import bridge
from ._shared.arguments import flag, not_implemented, require_tensor, sequence_count, shape_of, without_gradient
from ._shared.gradients import is_plain_eager, save_arguments, saved_arguments
from ._shared.originals import other_names_from
from ._shared.overwrite import overwrite
from ._shared.replay import replayed

__all__ = ["fused_apply_mla_rope_for_kv", "fused_apply_mla_rope_for_q"]
__getattr__ = other_names_from(__name__, "megatron.core.fusions.fused_mla_yarn_rope_apply")

_Q_NAMES = {"q": "t", "table.cos": "cos", "table.sin": "sin"}
_KV_NAMES = _Q_NAMES | {"q": "kv", "k_pe": "k_pos_emb"}


@replayed("t")
def fused_apply_mla_rope_for_q(
    t: Tensor,
    cos: Tensor,
    sin: Tensor,
    qk_head_dim: int,
    emb_dim: int,
    cu_seqlens_q: Tensor | None = None,
    cp_rank: int = 0,
    cp_size: int = 1,
    rotary_interleaved: bool = False,
) -> Tensor:
    """Rotate the last emb_dim channels of each head in place, and return t. It may be a leaf or a chunk.

    Pair j is read from channels 2j and 2j + 1 of those, and written to j and j + emb_dim / 2.

    Args:
        t: `[S, B, heads, qk_head_dim + emb_dim]`, or `[T, heads, qk_head_dim + emb_dim]` with `cu_seqlens_q`.
        cos, sin: `[max_positions, 1, 1, emb_dim]`. The two halves of a row are equal, so only the first is read.
        cu_seqlens_q: `[B + 1]`: where each whole sequence starts, then where the last one ends.
        cp_rank, cp_size: Each packed sequence is cut into 2 * cp_size chunks. This rank holds chunk cp_rank from
            the start, then chunk cp_rank from the end. Without `cu_seqlens_q` they have no effect.
        rotary_interleaved: Must be False.
    """
    table = _table(cos, sin, emb_dim, rotary_interleaved)
    _check_heads("t", t, "qk_head_dim + emb_dim", check_int("qk_head_dim", qk_head_dim, 0) + emb_dim, cu_seqlens_q)
    positions = 0 if cu_seqlens_q is None else _positions("cu_seqlens_q", cu_seqlens_q, "t", t, cp_rank, cp_size)
    return overwrite(_rotate, t, qk_head_dim, positions, *table)


def fused_apply_mla_rope_for_kv(
    kv: Tensor,
    k_pos_emb: Tensor,
    cos: Tensor,
    sin: Tensor,
    emb_dim: int,
    k_dim: int,
    v_dim: int,
    cu_seqlens_kv: Tensor | None = None,
    cp_rank: int = 0,
    cp_size: int = 1,
    rotary_interleaved: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return `(key, value)`. A head of key is kv's first k_dim channels, then k_pos_emb rotated. value is a view of kv.

    Args:
        kv: `[S, B, heads, k_dim + v_dim]`, or `[T, heads, k_dim + v_dim]` with `cu_seqlens_kv`.
        k_pos_emb: `[S, B, 1, emb_dim]` or `[T, 1, emb_dim]`.
        cos, sin, cu_seqlens_kv, cp_rank, cp_size, rotary_interleaved: As in `fused_apply_mla_rope_for_q`.
    """
    table, bounds = _table(cos, sin, emb_dim, rotary_interleaved), cu_seqlens_kv
    _check_heads("kv", kv, "k_dim + v_dim", check_int("k_dim", k_dim, 0) + check_int("v_dim", v_dim, 0), bounds)
    positions = 0 if bounds is None else _positions("cu_seqlens_kv", bounds, "kv", kv, cp_rank, cp_size)
    require_tensor("k_pos_emb", k_pos_emb)
    is_ordinary_training = needs_grad((kv, k_pos_emb)) and is_plain_eager(kv, k_pos_emb)
    outputs: tuple[Tensor, Tensor] = (_KeyAndValue.apply if is_ordinary_training else _key_and_value)(
        kv, k_pos_emb, k_dim + emb_dim, positions, *table
    )
    return outputs


def _key_and_value(kv: Tensor, k_pe: Tensor, width: int, positions: Tensor | int, *table: Any) -> tuple[Tensor, Tensor]:
    # The op needs a q. A call with an empty tensor is never replayed, so it gets one uninitialised head.
    q = kv.new_empty(*kv.shape[:-2], 1, width)
    _, key, value = bridge.run(_KV_NAMES, MLA_ROPE, (q, kv, k_pe), table, positions, layout=_layout(kv))
    return key, value


class _KeyAndValue(torch.autograd.Function):
    """Has a backward pass that can be replayed. The op's own cannot, as the unused q's gradient is empty there."""

    @staticmethod
    def forward(ctx: Any, kv: Tensor, k_pe: Tensor, width: int, *rotation: Any) -> tuple[Tensor, Tensor]:
        save_arguments(ctx, rotation)
        ctx.k_pe_shape = k_pe.shape
        return _key_and_value(kv, k_pe, width, *rotation)

    @staticmethod
    def backward(ctx: Any, key: Tensor, value: Tensor) -> tuple[Tensor | None, ...]:
        positions, *table = saved_arguments(ctx)
        options = Options(TableGroup(*table), _layout(key), inverse=True)
        _, kv, k_pe = execute(MLA_ROPE_BACKWARD, ctx.order, (key[..., :1, :], key, value), positions, None, options)
        return kv, k_pe.view(ctx.k_pe_shape), None, None, *[None] * len(table)


def _rotate(t: Tensor, inplace: bool, inverse: bool, offset: int, positions: Tensor | int, *table: Any) -> Tensor:
    options: dict[str, Any] = {"rotary_offset": offset, "inverse": inverse, "inplace": inplace}
    return bridge.rotate(_Q_NAMES, t, None, table, positions, _layout(t), **options)[0]


def _layout(heads: Tensor) -> str:
    return "sbhd" if heads.ndim == 4 else "thd"


def _table(cos: Tensor, sin: Tensor, emb_dim: int, rotary_interleaved: bool) -> bridge.Group:
    if flag("rotary_interleaved", rotary_interleaved):
        raise not_implemented("rotary_interleaved", rotary_interleaved, "Megatron's kernels refuse it too")
    if check_int("emb_dim", emb_dim, minimum=2) % 2:
        raise ValueError(f"emb_dim must be even, got {emb_dim}")
    return _plane("cos", cos, emb_dim), _plane("sin", sin, emb_dim), "interleaved_to_half"


def _plane(name: str, plane: Tensor, emb_dim: int) -> Tensor:
    shape = shape_of(name, plane)
    if len(shape) < 2 or shape[-1] != emb_dim or plane.numel() != shape[0] * emb_dim:
        raise ValueError(f"{name} must be [max_positions, 1, 1, emb_dim = {emb_dim}], got {list(shape)}")
    return without_gradient(plane).flatten(1)[:, : emb_dim // 2]


def _check_heads(name: str, heads: Tensor, formula: str, width: int, bounds: Tensor | None) -> None:
    shape = shape_of(name, heads)
    if len(shape) != (4 if bounds is None else 3) or shape[-1] != width:
        tokens = "sequence, batch" if bounds is None else "packed tokens"
        raise ValueError(f"{name} must be [{tokens}, heads, {formula} = {width}], got {list(shape)}")


def _positions(name: str, bounds: Tensor, heads_name: str, heads: Tensor, rank: int, ranks: int) -> Tensor:
    count = sequence_count(name, bounds, heads_name, heads)
    if check_int("cp_rank", rank, minimum=0) >= check_int("cp_size", ranks, minimum=1):
        raise ValueError(f"cp_rank must be below cp_size = {ranks}, got {rank}")
    own_bounds, names = bounds if ranks == 1 else bounds // ranks, {"cu_seqlens": f"{name} // cp_size"}
    places, rows = bridge.in_callers_names(names, packed_positions, own_bounds, heads.shape[0])
    if ranks == 1 or count == 0:
        return places
    lengths = (own_bounds[1:] - own_bounds[:-1]).long()[rows]
    chunk = lengths // 2
    shifts = torch.where(places < chunk, rank * lengths // 2, (2 * ranks - 1 - rank) * lengths // 2 - chunk)
    return torch.where(rows < 0, places, places + shifts)
