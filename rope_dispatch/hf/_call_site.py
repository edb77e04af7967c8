"""What a patched attention processor calls in place of one call of its rotation function."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._base.tracing import is_traced, may_be_transformed
from ..backends._support.devices import is_capturing
from ..backends._support.notices import warn_caller
from ..backends._support.torch_internals import pytree
from ._deferred import Deferred, Joined, Normed, computed
from ._dtypes import narrowed
from ._joins import cat
from ._packed_tables import PackedTables, packed
from ._pending import Angles, Pending
from ._stand_in import StandIn, are_usable_tables, as_source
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


class CallSite:
    """Leaves to the function any call that no probe has covered. The keyword arguments are literals of the source."""

    def __init__(self, identity: object, variants: Mapping[Convention, Variant], keep_dtype: bool) -> None:
        self._identity, self._keep_dtype = identity, keep_dtype
        self._has_reported = False
        self._ways = [
            (convention, variant, StandIn(_never_called, variant._replace(columns="single"), keep_dtype))
            for convention, variant in variants.items()
        ]

    def __call__(
        self, pending: Pending, attention: object, function: Callable[..., Any], /, *args: Any, **literals: Any
    ) -> Any:
        """The results may be waiting."""
        if not is_compiling() and identity_of(function) == self._identity and not may_be_transformed():
            for way in self._ways:
                if (rotated := self._rotate(pending, attention, *way, args)) is not None:
                    return rotated
            self._report_unserved(function, args)
        rotated = function(*[computed(it) for it in args], **literals)
        return narrowed(rotated) if self._keep_dtype else rotated

    def _report_unserved(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        """`patch` cannot see the tables, so it may have listed this module as patched."""
        tensors = [it for it in pytree.tree_leaves(args) if isinstance(it, Tensor | Deferred)]
        if not self._has_reported and tensors and not is_capturing(tensors[0].device) and not is_traced():
            self._has_reported = True
            name = getattr(function, "func", function).__name__
            shapes = ", ".join(str(list(it.shape)) for it in tensors)
            warn_caller(
                f"rope_dispatch leaves a call of {name} to the model, since it cannot serve its "
                f"tables; the call's shapes are {shapes}"
            )

    def look_ahead(self, attention: object, arguments: Iterable[object]) -> None:
        """Starts the check of doubled tables before the projections, which keep the GPU busy while the host waits."""
        pairs = [it for it in arguments if type(it) is tuple and len(it) == 2]
        if not pairs or is_traced() or may_be_transformed():
            return
        for convention, variant, _ in self._ways:
            tables = _cos_and_sin(convention._replace(packing="cos, sin"), pairs[0])
            if variant.columns in REPEATED_COLUMNS and tables and are_usable_tables(variant, *tables, tables[0]):
                packed(*tables, variant.columns, convention.idle_axis, torch.float32, id(attention))
                return

    def _rotate(
        self,
        pending: Pending,
        attention: object,
        convention: Convention,
        variant: Variant,
        stand_in: StandIn,
        args: tuple[Any, ...],
    ) -> Any:
        activations, tables = args[: convention.activations], _cos_and_sin(convention, args[convention.activations :])
        if tables is None or not all(isinstance(it, Tensor | Deferred) for it in activations):
            return None
        q, k = activations[0], activations[1] if len(activations) > 1 else None
        # CogView4 makes its tables on the CPU, and leaves it to the rotation function to move them.
        beside = tables[0] if tables[0].is_cpu and not is_capturing(q.device) else q
        if (convention.is_headless and q.ndim != 3) or not are_usable_tables(variant, *tables, beside):
            return None
        dtype = torch.float64 if q.dtype == torch.float64 else torch.float32
        if variant.promotes and tables[0].dtype != dtype:
            return None
        copy = packed(*tables, variant.columns, convention.idle_axis, dtype, (id(attention), id(self)))
        if (planes := copy.planes(q.device)) is None:
            return None
        angles = Angles(tables, (convention, variant.columns, variant.style, variant.negates_sin), copy.padded)
        if convention.is_headless:
            return _rotate_headless(pending, stand_in, angles, q, getattr(attention, "heads", None), *planes)
        is_joined = isinstance(q, Joined) and k is None
        if is_joined and (rotated := _rotate_each_stream(pending, stand_in, angles, q, copy, planes[0])) is not None:
            return rotated
        q, k = as_source(q), as_source(k)
        if (plan := stand_in.plan(q, k, *planes)) is None:
            return None
        results = [pending.rotate(stand_in.launch, plan, angles, it) for it in (q, k) if it is not None]
        return results[0] if k is None else tuple(results)


def identity_of(function: object) -> object:
    """A function that is defined inside a processor is a new object at each call, so its code stands for it."""
    if isinstance(function, functools.partial):
        return identity_of(function.func), function.args, function.keywords
    return getattr(function, "__code__", None)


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
    pending: Pending, stand_in: StandIn, angles: Angles, joined: Joined, copy: PackedTables, cos: Tensor
) -> Any:
    """Each stream has its own norm, so the streams are joined after the rotation and not before it."""
    layout = stand_in.layout_of(joined.ndim, cos, None)
    lengths = tuple(part.shape[joined.dim] for part in joined.parts)
    if layout is None or layout[joined.dim] not in "st" or sum(lengths) != cos.shape[-2] or not joined.is_waiting:
        return None
    rotated = []
    for place, (part, planes) in enumerate(zip(joined.parts, copy.streams(lengths), strict=True)):
        if (plan := stand_in.plan(part, None, *planes)) is None:
            return None
        rows = Angles(angles.given, (angles.reading, lengths, place))
        rotated.append(pending.rotate(stand_in.launch, plan, rows, part))
    return cat(rotated, joined.dim)


def _rotate_headless(
    pending: Pending, stand_in: StandIn, angles: Angles, q: Any, head_count: object, cos: Tensor, sin: Tensor
) -> Deferred | None:
    """Splits the channels into heads that each have their own angles, or else takes them as one wide head."""
    q = q if isinstance(q, Normed) else computed(q)
    shape, pairs = q.shape, cos.shape[-1]
    # Neighbouring pairs may be split into heads anywhere, and the kernels' norms are tuned for the model's heads.
    may_split = isinstance(q, Normed) and stand_in.variant.style == "interleaved" and 2 * pairs == shape[-1]
    if cos.ndim == 4:
        cos, sin = cos.transpose(1, 2), sin.transpose(1, 2)
    else:
        count = head_count if may_split and type(head_count) is int and head_count and pairs % head_count == 0 else 1
        cos, sin = cos.unflatten(-1, (count, -1)), sin.unflatten(-1, (count, -1))
    count = cos.shape[-2]
    if shape[-1] % count:
        return None
    heads = q.unflatten(-1, (count, shape[-1] // count))
    if (plan := stand_in.plan(heads, None, cos[..., 0, :], sin[..., 0, :])) is None:
        return None
    if count > 1:
        plan = plan._replace(cos=cos if cos.ndim == 4 else cos[None], sin=sin if sin.ndim == 4 else sin[None])
    rotated = pending.rotate(stand_in.launch, plan, angles._replace(padded=None), heads)
    return Deferred(shape, rotated.dtype, rotated.device, lambda: rotated.value().flatten(2))


def _never_called(*args: object) -> None:
    raise AssertionError("a call site falls back to its own function")
