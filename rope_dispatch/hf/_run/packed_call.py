"""A call in diffusers' manner: its arguments go by their order, and its tables may be packed in one of them."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .._common.findings import Variant
from .deferred import HEADS, Deferred, Joined, Normed, computed
from .joins import cat_rotated
from .launch import LaunchSpec, Planes, Planner, planes_of
from .pending import Pending

Packing = Literal["cos, sin", "(cos, sin)", "complex"]


class Convention(NamedTuple):
    """One way to call a rotation function."""

    activations: int  # q, or q and k
    packing: Packing
    table_head_axis: int | None  # where 4-D tables have their axis for the heads
    is_headless: bool  # the activations are [batch, sequence, channel], and so not yet split into heads


class PackedCall:
    """The call's keyword arguments are literals of the source, and were part of the probe."""

    def __init__(self, convention: Convention, variant: Variant, keep_dtype: bool) -> None:
        self._convention, self._planner = convention, Planner(variant, keep_dtype)
        self._style = variant.style

    def rotate(self, pending: Pending | None, attention: object, args: tuple[Any, ...], literals: object) -> Any:
        """None if the call is left to the model's function."""
        if pending is None:
            own = Pending()
            return own.now(self.rotate(own, attention, args, literals))
        count, packing, axis, is_headless = self._convention
        given = args[count:]
        if packing != "cos, sin":
            given = () if len(given) != 1 else given * 2 if packing == "complex" else given[0]
        if (tables := self._cos_and_sin(given)) is None:
            return None
        q, k = args[0], args[1] if count == 2 else None
        if not isinstance(q, HEADS) or (count == 2 and not isinstance(k, HEADS)) or (is_headless and q.ndim != 3):
            return None
        tables = pending.shared(_beside_heads, tables, q.device, None if is_headless else axis)
        if is_headless:
            heads = getattr(attention, "heads", None)
            return self._rotate_headless(pending, tables, q, heads if type(heads) is int else 0)
        if (spec := self._planner.spec(q, k, *tables)) is None:
            return None
        planes = pending.shared(planes_of, tables, *self._planner.reading, spec.dtype)
        if k is not None:
            return pending.rotate(spec, planes, q), pending.rotate(spec, planes, k)
        if type(q) is Joined and spec.layout[q.dim] in "st" and q.is_waiting:
            return _rotate_each_stream(pending, spec, planes, q)
        return pending.rotate(spec, planes, q)

    def _cos_and_sin(self, given: object) -> Planes | None:
        if not isinstance(given, (tuple, list)) or len(given) != 2 or not type(given[0]) is type(given[1]) is Tensor:
            return None
        (cos, sin), (_, _, axis, is_headless) = given, self._convention
        fits = cos.ndim in (2, 3) if axis is None else cos.ndim == 4 and (is_headless or cos.shape[axis] == 1)
        return (cos, sin) if fits and cos.shape == sin.shape else None

    def _rotate_headless(self, pending: Pending, tables: Planes, q: Any, head_count: int) -> Deferred | None:
        """Splits the channels into heads that each have their own angles, or else takes them as one wide head."""
        q, shape, has_heads = q if isinstance(q, Normed) else computed(q), q.shape, tables[0].ndim == 4
        count = tables[0].shape[1] if has_heads else 1
        if count == 0 or shape[-1] % count:
            return None
        heads = Deferred(torch.Size((*shape[:2], count, shape[-1] // count)), q.dtype, q.device, None)
        cos, sin = (table[:, 0] for table in tables) if has_heads else tables
        if (spec := self._planner.spec(heads, None, cos, sin)) is None:
            return None
        # Neighbouring pairs may be split into heads anywhere, and the kernels' norms are tuned for the model's heads.
        may_split = isinstance(q, Normed) and self._style == "interleaved" and spec.rotary_dim == shape[-1]
        if may_split and not has_heads and head_count and spec.rotary_dim % (2 * head_count) == 0:
            count, spec = head_count, spec._replace(rotary_dim=spec.rotary_dim // head_count)
        planes = pending.shared(_by_head, pending.shared(planes_of, tables, *self._planner.reading, spec.dtype), count)
        rotated = pending.rotate(spec, planes, q.unflatten(-1, (count, shape[-1] // count)))
        return Deferred(shape, rotated.dtype, rotated.device, lambda: rotated.value().flatten(2))


def _beside_heads(cos: Tensor, sin: Tensor, device: torch.device, idle_axis: int | None) -> Planes:
    """The tables on the heads' device, and without their axis of size 1 for the heads."""
    if cos.is_cpu:  # CogView4 leaves it to the rotation function to move them
        cos, sin = cos.to(device), sin.to(device)
    return (cos, sin) if idle_axis is None else (cos.squeeze(idle_axis), sin.squeeze(idle_axis))


def _by_head(cos: Tensor, sin: Tensor, count: int) -> Planes:
    """As [batch or 1, sequence, head, column]."""
    if cos.ndim == 4:
        return cos.transpose(1, 2), sin.transpose(1, 2)
    cos, sin = cos.unflatten(-1, (count, -1)), sin.unflatten(-1, (count, -1))
    return (cos, sin) if cos.ndim == 4 else (cos[None], sin[None])


def _rotate_each_stream(pending: Pending, spec: LaunchSpec, planes: Planes, joined: Joined) -> Any:
    """Each stream has its own norm, so the streams are joined after the rotation and not before it."""
    runs = pending.shared(_cut, planes, tuple([stream.shape[joined.dim] for stream in joined.streams]))
    rotated = [pending.rotate(spec, rows, stream) for stream, rows in zip(joined.streams, runs, strict=True)]
    return cat_rotated(rotated, joined.dim, joined.shape, are_private=True)


def _cut(cos: Tensor, sin: Tensor, lengths: tuple[int, ...]) -> list[Planes]:
    return list(zip(cos.split_with_sizes(lengths, -2), sin.split_with_sizes(lengths, -2), strict=True))
