"""Calls of `flash_attn.layers.rotary`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._base.checks import FLOAT_DTYPES, INDEX_DTYPES, check_device, check_int, check_tensor
from .._base.options import own_angles
from .._base.tracing import is_traced, needs_grad
from .._config.fields import check_positive
from .._dispatch import Device
from .._ops import APPLY_COS_SIN
from .._ops.call import OWN_ANGLES
from .._packing import packed_positions
from ..backends._torch import devices
from ..backends._torch.internals import version_of
from ._shared import bridge
from ._shared.arguments import flag, sequence_count, shape_of, without_gradient
from ._shared.gradients import is_plain_eager
from ._shared.originals import other_names_from
from ._shared.overwrite import autograd_forbids_writing, overwrite
from ._shared.replay import replayed

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
]
__getattr__ = other_names_from(__name__, "flash_attn.layers.rotary")

_NAMES = {"q": "x", "table.cos": "cos", "table.sin": "sin"}
_QKV_NAMES = _NAMES | {"q": "qkv", "k": "qkv"}
_K_NAMES = {"q": "qkv", "cos": "cos_k", "sin": "sin_k", "table.cos": "cos_k", "table.sin": "sin_k"}
_KV_NAMES = _NAMES | {"q": "kv"}


@replayed("x", first_position="seqlen_offsets")
def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotate the first rotary_dim channels of each head of x. It is differentiable in x alone.

    Args:
        x: `[B, S, heads, head_dim]`, or `[T, heads, head_dim]` with `cu_seqlens`.
        cos, sin: `[max_positions, rotary_dim / 2]`.
        interleaved: Pair channel 2j with 2j + 1, rather than j with j + rotary_dim / 2.
        inplace: Overwrite x. It may be a leaf or a chunk; go on with the returned tensor then.
        seqlen_offsets: The position of each sequence's first token: an int, or a `[B]` tensor.
        cu_seqlens: `[B + 1]`: where each sequence starts, then where the last one ends.
        max_seqlen: Required with `cu_seqlens`. Its value has no effect.
    """
    shape = shape_of("x", x)
    if len(shape) != (4 if cu_seqlens is None else 3):
        raise ValueError(
            f"x must be [batch, sequence, heads, head_dim], or [tokens, heads, head_dim] with cu_seqlens, "
            f"got {list(shape)} {'without' if cu_seqlens is None else 'with'} cu_seqlens"
        )
    if cu_seqlens is not None and max_seqlen is None:
        raise ValueError("max_seqlen is needed with cu_seqlens")
    positions = (
        _positions("x", x, seqlen_offsets) if cu_seqlens is None else _packed_positions(x, cu_seqlens, seqlen_offsets)
    )
    rotation = positions, _style(interleaved), without_gradient(cos), without_gradient(sin)
    inplace = flag("inplace", inplace)
    if inplace and x.requires_grad and (is_dynamo_compiling() or autograd_forbids_writing(x)):
        return overwrite(_rotate, x, *rotation)
    return _rotate(x, inplace, False, *rotation)


apply_rotary_emb_func = apply_rotary_emb


@replayed("x", "cos", "sin")
def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Return x rotated by each token's own angles, in the dtype that the three promote to. All three get gradients.

    Args:
        x: `[B, S, heads, head_dim]` or `[T, heads, head_dim]`.
        cos, sin: `[S, rotary_dim / 2]`, `[B, S, rotary_dim / 2]`, or another shape that broadcasts over x's tokens.
        interleaved: As in `apply_rotary_emb`.
    """
    if len(shape := shape_of("x", x)) not in (3, 4):
        raise ValueError(
            f"x must be [batch, sequence, heads, head_dim] or [tokens, heads, head_dim], got {list(shape)}"
        )
    cos, sin = _for_each_token("cos", cos, shape[:-2]), _for_each_token("sin", sin, shape[:-2])
    dtype = torch.promote_types(check_tensor("x", x, FLOAT_DTYPES).dtype, cos.dtype)
    table, layout = own_angles(cos, sin, _style(interleaved), 2 * cos.shape[-1]), "bshd" if x.ndim == 4 else "thd"
    widens_to_fp32 = dtype is not x.dtype and dtype is torch.float32
    if widens_to_fp32 and is_plain_eager(x, cos, sin) and not needs_grad((x, cos, sin)):
        tensors: tuple[Tensor | None, ...] = x, None, torch.empty_like(x, dtype=dtype), None
    else:
        tensors = x.to(dtype), None
    result: Tensor = bridge.run(_NAMES, APPLY_COS_SIN, tensors, table, OWN_ANGLES, layout=layout)[0]
    return result


@replayed("qkv", first_position="seqlen_offsets")
def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotate q and k where they lie in qkv, and return qkv. It may be a leaf or a chunk, as in `apply_rotary_emb`.

    Args:
        qkv: `[B, S, 3, heads, head_dim]`, or `[B, S, num_heads_q + 2 * kv_heads, head_dim]`.
        cos_k, sin_k: k's own, shaped as cos and sin. They take a second launch.
        cos, sin, interleaved, seqlen_offsets: As in `apply_rotary_emb`.
    """
    shape = shape_of("qkv", qkv)
    if len(shape) == 4 and num_heads_q is not None:
        num_heads_q = check_int("num_heads_q", num_heads_q, minimum=0)
        if shape[2] < num_heads_q or (shape[2] - num_heads_q) % 2:
            raise ValueError(f"qkv must have num_heads_q = {num_heads_q} + 2 * kv_heads heads, got {list(shape)}")
    elif len(shape) != 5 or shape[2] != 3:
        raise ValueError(
            "qkv must be [batch, sequence, 3, heads, head_dim], or with num_heads_q "
            f"[batch, sequence, heads, head_dim], got {list(shape)}"
        )
    planes = [without_gradient(cos), without_gradient(sin)]
    if cos_k is not None or sin_k is not None:
        planes += [_plane_of_k("cos", cos_k, cos), _plane_of_k("sin", sin_k, sin)]
    positions = _positions("qkv", qkv, seqlen_offsets)
    return overwrite(_rotate_qkv, qkv, num_heads_q, positions, _style(interleaved), *planes)


@replayed("kv", first_position="seqlen_offsets")
def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Like `apply_rotary_emb_qkv_`, for the k of `[B, S, 2, heads, head_dim]`."""
    _check_kv(kv)
    positions = _positions("kv", kv, seqlen_offsets)
    return overwrite(_rotate_kv, kv, positions, _style(interleaved), without_gradient(cos), without_gradient(sin))


class RotaryEmbedding(nn.Module):
    """Rotates in place by an fp32 table that grows on demand. It adds nothing to a `state_dict`.

    Args:
        dim: The channels of each head that rotate.
        base: Pair j turns by `base ** (-2j / dim)` at each position. `inv_freq` holds those values, stays fp32
            when the module is cast, and may be overwritten.
        interleaved: As in `apply_rotary_emb`.
        scale_base: Turns xPos on. With a table of L rows, pair j at position p is multiplied in q, and divided in
            k, by `((2j + 0.4 dim) / (1.4 dim)) ** ((p - L // 2) / scale_base)`.
    """

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Device = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = check_int("dim", dim, minimum=2), check_positive("base", base)
        self.interleaved = flag("interleaved", interleaved)
        self.scale_base = None if scale_base is None else check_positive("scale_base", scale_base)
        self._make_frequencies(device)
        self._rows = 0
        self._kept: Tensor | None = None
        self._kept_from: tuple[Tensor, tuple[int, int]] | None = None  # `inv_freq` and its stamp
        self._captured: list[Tensor] = []  # CUDA graphs point at these, so they outlive a longer table

    def _make_frequencies(self, device: Device) -> None:
        is_deferred = torch.empty(0).is_meta or torch.empty(0, device=device).is_meta
        with torch.inference_mode(False):
            if is_deferred:  # loaders fill a model's other buffers with whatever was in memory
                self.inv_freq = self._default_frequencies("cpu")
            else:
                self.register_buffer("inv_freq", self._default_frequencies(device), persistent=False)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        if name == "inv_freq":  # a subclass may register its own, whether or not ours is a buffer
            vars(self).pop(name, None)
        super().register_buffer(name, tensor, persistent)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "RotaryEmbedding":
        """The frequencies follow a move, but not a cast, `to_empty` or the meta device, which would lose them."""
        frequencies = self.inv_freq
        super()._apply(fn, recurse)
        if not isinstance(frequencies, nn.Parameter):
            device = fn(frequencies.new_empty(0)).device
            if frequencies.is_meta:  # the caller's own, whose values are the caller's to fill in
                self.inv_freq = torch.full_like(frequencies, torch.nan, device=device)
            else:
                self.inv_freq = frequencies if device.type == "meta" else frequencies.to(device)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_kept": None, "_kept_from": None})  # a stamp does not outlast a copy
        if self.inv_freq.is_meta and "_kept_from" not in state:  # stored files may have no values for it
            del self.inv_freq
            self._make_frequencies("meta")

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotate and return qkv, as `apply_rotary_emb_qkv_` does. Given kv, qkv is q alone, and both are returned.

        Args:
            seqlen_offset: The position of each sequence's first token: an int, or a `[B]` tensor.
            max_seqlen: The table grows to this length. Left out, it grows to fit an int offset, but not a tensor.
        """
        if len(shape := shape_of("qkv", qkv)) < 4:
            raise ValueError(f"qkv must start with [batch, sequence], and end in [heads, head_dim], got {list(shape)}")
        if max_seqlen is not None:
            rows = check_int("max_seqlen", max_seqlen, minimum=1)
        elif isinstance(seqlen_offset, Tensor):
            if (rows := self._rows) == 0:
                raise ValueError("max_seqlen is needed with a tensor seqlen_offset, until a call has made the table")
        else:
            rows = max(1, shape[1] + check_int("seqlen_offset", seqlen_offset))
        cos, sin, *of_k = self._table(rows, qkv.device, max_seqlen is not None).unbind()
        if kv is None:
            cos_k, sin_k = of_k or (None, None)
            return apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q)
        # q and kv each take a launch. After these checks only a position can be bad, so the longer one goes first:
        # it then raises before anything is written.
        _check_kv(kv)
        check_device("kv", check_tensor("kv", kv, FLOAT_DTYPES), "qkv", check_tensor("qkv", qkv, FLOAT_DTYPES).device)
        if len(shape) != 4 or (kv.shape[0], kv.shape[-1]) != (shape[0], shape[-1]):
            raise ValueError(f"beside kv {list(kv.shape)}, qkv must be q alone, got {list(shape)}")
        style = _style(self.interleaved)
        of_q = _positions("qkv", qkv, seqlen_offset), style, cos, sin
        of_kv = _positions("kv", kv, seqlen_offset), style, *(of_k or (cos, sin))
        if shape[1] > kv.shape[1]:
            return overwrite(_rotate, qkv, *of_q), overwrite(_rotate_kv, kv, *of_kv)
        kv = overwrite(_rotate_kv, kv, *of_kv)
        return overwrite(_rotate, qkv, *of_q), kv

    def _table(self, rows: int, device: torch.device, was_asked_for: bool) -> Tensor:
        """`[2, L, dim / 2]`: cos and sin. With xPos, k's two follow."""
        rows, kept, traced = max(rows, self._rows), self._kept, is_traced()
        # Dynamo compiles again whenever the attribute changes, and an int offset would change it at each step.
        if not traced or was_asked_for or self.scale_base is not None:
            self._rows = rows
        capturing = not traced and devices.is_capturing(device)
        if kept is not None and kept.shape[1] == rows and kept.device == device and self._is_current(traced):
            if capturing and all(kept is not table for table in self._captured):
                self._captured.append(kept)
            return kept
        if traced or capturing:  # the graph makes its own, which has no values yet
            return self._new_table(rows, device)
        with torch.inference_mode(False):
            self._kept, self._kept_from = self._new_table(rows, device), (self.inv_freq, _stamp(self.inv_freq))
        return self._kept

    def _is_current(self, traced: bool) -> bool:
        """Whether the kept table was made from the frequencies as they are now. A tracer sees only a replacement."""
        assert self._kept_from is not None
        frequencies, stamp = self._kept_from
        return frequencies is self.inv_freq and (traced or stamp == _stamp(frequencies))

    def _new_table(self, rows: int, device: torch.device) -> Tensor:
        channels, positions = self._even_channels(device), torch.arange(rows, dtype=torch.float32, device=device)
        angles = positions[:, None] * self._frequencies(device)
        table = torch.stack([angles.cos(), angles.sin()])
        if self.scale_base is None:
            return table
        decay = ((channels / self.dim + 0.4) / 1.4) ** ((positions[:, None] - rows // 2) / self.scale_base)
        return torch.cat([table * decay, table / decay])

    def _frequencies(self, device: torch.device) -> Tensor:
        given = self.inv_freq.to(device, torch.float32)
        if self.inv_freq.dtype is torch.float32:
            return given
        # FSDP casts buffers behind a module's back. What is only a rounded default gets its digits back.
        default, rounding = self._default_frequencies(device), torch.finfo(self.inv_freq.dtype)
        is_default = torch.isclose(given, default, rounding.eps, rounding.eps * rounding.smallest_normal)
        return torch.where(is_default, default, given)

    def _default_frequencies(self, device: Device) -> Tensor:
        frequencies: Tensor = self.base ** (self._even_channels(device) / -self.dim)
        return frequencies

    def _even_channels(self, device: Device) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device)


def _stamp(tensor: Tensor) -> tuple[int, int]:
    """A value that changes when the tensor is written in place, or by `tensor.data = ...`."""
    return 0 if tensor.is_inference() else version_of(tensor), tensor.data_ptr()


def _rotate(
    x: Tensor, inplace: bool, inverse: bool, positions: Tensor | int, style: str, cos: Tensor, sin: Tensor
) -> Tensor:
    table, layout = (cos, sin, style), "bshd" if x.ndim == 4 else "thd"
    return bridge.rotate(_NAMES, x, None, table, positions, layout, inplace=inplace, inverse=inverse)[0]


def _rotate_qkv(
    qkv: Tensor, inplace: bool, inverse: bool, q_heads: int, positions: Tensor | int, style: str, *planes: Tensor
) -> Tensor:
    qkv = qkv if inplace else qkv.clone()
    if qkv.ndim == 5:
        q, k = qkv.select(2, 0), qkv.select(2, 1)
    else:
        q, k = qkv.narrow(2, 0, q_heads), qkv.narrow(2, q_heads, (qkv.shape[2] - q_heads) // 2)
    table, has_k_table = (*planes[:2], style), len(planes) == 4
    bridge.rotate(_QKV_NAMES, q, None if has_k_table else k, table, positions, "bshd", inplace=True, inverse=inverse)
    if has_k_table:
        bridge.rotate(_K_NAMES, k, None, (*planes[2:], style), positions, "bshd", inplace=True, inverse=inverse)
    return qkv


def _rotate_kv(
    kv: Tensor, inplace: bool, inverse: bool, positions: Tensor | int, style: str, cos: Tensor, sin: Tensor
) -> Tensor:
    kv, table = kv if inplace else kv.clone(), (cos, sin, style)
    bridge.rotate(_KV_NAMES, kv.select(2, 0), None, table, positions, "bshd", inplace=True, inverse=inverse)
    return kv


def _style(interleaved: bool) -> str:
    return "interleaved" if flag("interleaved", interleaved) else "half"


def _check_kv(kv: Tensor) -> None:
    if len(shape := shape_of("kv", kv)) != 5 or shape[2] != 2:
        raise ValueError(f"kv must be [batch, sequence, 2, heads, head_dim], got {list(shape)}")


def _plane_of_k(name: str, own: Tensor | None, of_q: Tensor) -> Tensor:
    """k's own cos or sin, or else q's. k is rotated second, so it is checked here, before q is written."""
    if own is not None:
        shape = shape_of(name, of_q)
        check_device(f"{name}_k", check_tensor(f"{name}_k", own, [of_q.dtype]), name, of_q.device)
        if own.shape != shape:
            raise ValueError(f"{name}_k must have {name}'s shape, {list(shape)}, got {list(own.shape)}")
    return without_gradient(of_q if own is None else own)


def _for_each_token(name: str, plane: Tensor, tokens: torch.Size) -> Tensor:
    shape = check_tensor(name, plane, FLOAT_DTYPES).shape
    fits = 2 <= len(shape) <= len(tokens) + 1  # a replay takes the first dimension to count tokens
    for dim in range(1, len(shape)):
        fits = fits and (shape[-1 - dim] == tokens[-dim] or shape[-1 - dim] == 1)
    if not fits:
        raise ValueError(
            f"{name} must be [..., sequence, rotary_dim / 2], and broadcast over x's {list(tokens)} tokens, "
            f"got {list(shape)}"
        )
    return plane.expand(*tokens, -1)


def _positions(name: str, x: Tensor, offsets: int | Tensor) -> Tensor | int:
    if not isinstance(offsets, Tensor):
        return _check_int_offset(offsets)
    firsts = _check_offsets(offsets, name, x, x.shape[0]).unsqueeze(1)
    return firsts if x.shape[1] == 1 else firsts + torch.arange(x.shape[1], device=x.device)


def _packed_positions(x: Tensor, cu_seqlens: Tensor, offsets: int | Tensor) -> Tensor:
    batch = sequence_count("cu_seqlens", cu_seqlens, "x", x)
    if isinstance(offsets, Tensor):
        firsts: Tensor | None = _check_offsets(offsets, "x", x, batch)
    else:  # adding the int afterwards would move the padding too
        first = _check_int_offset(offsets)
        firsts = None if first == 0 else cu_seqlens.new_full((batch,), first, dtype=torch.int64)
    return packed_positions(cu_seqlens, x.shape[0], firsts)[0]


def _check_int_offset(offset: int) -> int:
    if (offset := check_int("seqlen_offsets", offset)) < 0:
        raise IndexError(f"seqlen_offsets must be at least 0, got {offset}")
    return offset


def _check_offsets(offsets: Tensor, name: str, x: Tensor, batch: int) -> Tensor:
    check_device("seqlen_offsets", check_tensor("seqlen_offsets", offsets, INDEX_DTYPES), name, x.device)
    if offsets.ndim != 1 or offsets.shape[0] != batch:
        raise ValueError(f"seqlen_offsets must be an int or have shape [{batch}], got {list(offsets.shape)}")
    return offsets
