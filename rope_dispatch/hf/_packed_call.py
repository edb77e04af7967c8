"""A call in diffusers' manner: its arguments go by their order, and its tables are packed before they are read."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .._base.tracing import may_be_transformed
from ..backends._torch.devices import is_capturing
from ._deferred import Deferred, Joined, Normed, computed
from ._joins import cat
from ._packed_tables import PackedTables, packed
from ._pending import Angles, Pending
from ._rotator import Rotator, are_usable_tables, as_source
from ._variant import REPEATED_COLUMNS, Variant

Packing = Literal["cos, sin", "(cos, sin)", "complex"]


class Convention(NamedTuple):
    """One way to call a rotation function."""

    activations: int  # q, or q and k
    packing: Packing
    table_head_axis: int | None  # where 4-D tables have their axis for the heads
    is_headless: bool  # the activations are [batch, sequence, channel], and so not yet split into heads

    @property
    def idle_axis(self) -> int | None:
        """The tables' axis of size 1. Beside headless activations each head has its own angles, as in LTX-2."""
        return None if self.is_headless else self.table_head_axis


class PackedCall:
    """The call's keyword arguments are literals of the source, and were part of the probe."""

    def __init__(self, convention: Convention, variant: Variant, keep_dtype: bool) -> None:
        self._convention, self._variant = convention, variant
        self._rotator = Rotator(variant._replace(columns="single"), keep_dtype)

    def look_ahead(self, attention: object, pair: tuple[object, object]) -> bool:
        """Whether the pair is a doubled cos and sin, whose check has then been started."""
        convention, variant = self._convention, self._variant
        tables = _cos_and_sin(convention._replace(packing="cos, sin"), pair)
        if variant.columns not in REPEATED_COLUMNS or not tables or not are_usable_tables(variant, *tables, tables[0]):
            return False
        if tables[0].is_cuda:
            packed(*tables, variant.columns, convention.idle_axis, torch.float32, id(attention), tables[0].device)
        return True

    def rotate(self, pending: Pending | None, attention: object, args: tuple[Any, ...], literals: object) -> Any:
        """None if the call is not for us."""
        if pending is None:
            own = Pending()
            return own.now(self.rotate(own, attention, args, literals))
        convention, variant, rotator = self._convention, self._variant, self._rotator
        activations, tables = args[: convention.activations], _cos_and_sin(convention, args[convention.activations :])
        if tables is None or not all(isinstance(heads, Tensor | Deferred) for heads in activations):
            return None
        q, k = activations[0], activations[1] if len(activations) > 1 else None
        # CogView4 makes its tables on the CPU, and leaves it to the rotation function to move them.
        beside = tables[0] if tables[0].is_cpu and not is_capturing(q.device) else q
        if (convention.is_headless and q.ndim != 3) or not are_usable_tables(variant, *tables, beside):
            return None
        dtype = torch.float64 if q.dtype == torch.float64 else torch.float32
        if (variant.promotes and tables[0].dtype != dtype) or may_be_transformed():
            return None
        copy = packed(*tables, variant.columns, convention.idle_axis, dtype, (id(attention), id(self)), q.device)
        if (planes := copy.planes(q.device)) is None:
            return None
        angles = Angles(tables, (convention, variant.columns, variant.style, variant.negates_sin), copy.padded)
        if convention.is_headless:
            return _rotate_headless(pending, rotator, angles, q, getattr(attention, "heads", None), *planes)
        is_joined = isinstance(q, Joined) and k is None
        if is_joined and (rotated := _rotate_each_stream(pending, rotator, angles, q, copy, planes[0])) is not None:
            return rotated
        q, k = as_source(q), as_source(k)
        if (plan := rotator.plan(q, k, *planes)) is None:
            return None
        results = [pending.rotate(rotator.launch, plan, angles, heads) for heads in (q, k) if heads is not None]
        return results[0] if k is None else tuple(results)


def _cos_and_sin(convention: Convention, given: Any) -> tuple[Tensor, Tensor] | None:
    if convention.packing != "cos, sin" and len(given) != 1:
        return None
    tables = {"cos, sin": given, "(cos, sin)": given[0], "complex": given * 2}[convention.packing] if given else ()
    if not isinstance(tables, tuple | list) or len(tables) != 2 or any(type(it) is not Tensor for it in tables):
        return None
    cos, axis = tables[0], convention.table_head_axis
    fits = cos.ndim in (2, 3) if axis is None else cos.ndim == 4 and (convention.is_headless or cos.shape[axis] == 1)
    return (cos, tables[1]) if fits else None


def _rotate_each_stream(
    pending: Pending, rotator: Rotator, angles: Angles, joined: Joined, copy: PackedTables, cos: Tensor
) -> Any:
    """Each stream has its own norm, so the streams are joined after the rotation and not before it."""
    layout = rotator.layout_of(joined.ndim, cos, None)
    lengths = tuple(part.shape[joined.dim] for part in joined.parts)
    if layout is None or layout[joined.dim] not in "st" or sum(lengths) != cos.shape[-2] or not joined.is_waiting:
        return None
    rotated = []
    for place, (part, planes) in enumerate(zip(joined.parts, copy.streams(lengths), strict=True)):
        if (plan := rotator.plan(part, None, *planes)) is None:
            return None
        rows = Angles(angles.given, (angles.reading, lengths, place))
        rotated.append(pending.rotate(rotator.launch, plan, rows, part))
    return cat(rotated, joined.dim)


def _rotate_headless(
    pending: Pending, rotator: Rotator, angles: Angles, q: Any, head_count: object, cos: Tensor, sin: Tensor
) -> Deferred | None:
    """Splits the channels into heads that each have their own angles, or else takes them as one wide head."""
    q = q if isinstance(q, Normed) else computed(q)
    shape, pairs = q.shape, cos.shape[-1]
    # Neighbouring pairs may be split into heads anywhere, and the kernels' norms are tuned for the model's heads.
    may_split = isinstance(q, Normed) and rotator.variant.style == "interleaved" and 2 * pairs == shape[-1]
    if cos.ndim == 4:
        cos, sin = cos.transpose(1, 2), sin.transpose(1, 2)
    else:
        count = head_count if may_split and type(head_count) is int and head_count and pairs % head_count == 0 else 1
        cos, sin = cos.unflatten(-1, (count, -1)), sin.unflatten(-1, (count, -1))
    count = cos.shape[-2]
    if shape[-1] % count:
        return None
    heads = q.unflatten(-1, (count, shape[-1] // count))
    if (plan := rotator.plan(heads, None, cos[..., 0, :], sin[..., 0, :])) is None:
        return None
    if count > 1:
        plan = plan._replace(cos=cos if cos.ndim == 4 else cos[None], sin=sin if sin.ndim == 4 else sin[None])
    rotated = pending.rotate(rotator.launch, plan, angles._replace(padded=None), heads)
    return Deferred(shape, rotated.dtype, rotated.device, lambda: rotated.value().flatten(2))
