"""What a patched attention processor calls in place of one call of its rotation function."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._base.tracing import is_traced, may_be_transformed
from ..backends._support.notices import warn_caller
from ..backends._support.torch_internals import pytree
from ..backends.faults import is_capturing
from ._deferred import Deferred, Joined, Normed, computed
from ._dtypes import narrowed
from ._packed_tables import PackedTables, packed
from ._stand_in import StandIn, are_usable_tables
from ._variant import REPEATED_COLUMNS, Variant

Packing = Literal["cos, sin", "(cos, sin)", "complex"]


class Convention(NamedTuple):
    """One way to call a rotation function."""

    activations: int  # q, or q and k
    packing: Packing
    table_head_axis: int | None  # where 4-D tables have an axis of size 1 for the heads
    is_headless: bool  # the activations are [batch, sequence, channel], which we take as one wide head


class CallSite:
    """Leaves to the function any call that no probe has covered. The keyword arguments are literals of the source."""

    def __init__(self, identity: object, variants: Mapping[Convention, Variant], keep_dtype: bool) -> None:
        self._identity, self._keep_dtype = identity, keep_dtype
        self._has_reported = False
        self._ways = [
            (convention, variant, StandIn(_never_called, variant._replace(columns="single"), keep_dtype))
            for convention, variant in variants.items()
        ]

    def __call__(self, attention: object, function: Callable[..., Any], /, *args: Any, **literals: Any) -> Any:
        rotated = None
        if not is_compiling() and identity_of(function) == self._identity and not may_be_transformed():
            for way in self._ways:
                if (rotated := self._rotate(*way, args, (id(attention), id(self)))) is not None:
                    break
            else:
                self._report_unserved(function, args)
        if rotated is None:
            rotated = function(*[computed(it) for it in args], **literals)
        return narrowed(rotated) if self._keep_dtype else rotated

    def _report_unserved(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        """`patch` cannot see the tables, such as LTX-2's split ones, which have angles for each head."""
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
                packed(*tables, variant.columns, convention.table_head_axis, torch.float32, id(attention))
                return

    def _rotate(
        self, convention: Convention, variant: Variant, stand_in: StandIn, args: tuple[Any, ...], reader: object
    ) -> Any:
        activations, tables = args[: convention.activations], _cos_and_sin(convention, args[convention.activations :])
        if tables is None or not all(isinstance(it, Tensor | Deferred) for it in activations):
            return None
        q, k = activations[0], activations[1] if len(activations) > 1 else None
        if (convention.is_headless and q.ndim != 3) or not are_usable_tables(variant, *tables, q):
            return None
        dtype = torch.float64 if q.dtype == torch.float64 else torch.float32
        if variant.promotes and tables[0].dtype != dtype:
            return None
        copy = packed(*tables, variant.columns, convention.table_head_axis, dtype, reader)
        if (planes := copy.planes()) is None:
            return None
        if convention.is_headless:
            rotated = stand_in.rotate(computed(q).unsqueeze(2), None, *planes)
            return None if rotated is None else rotated.squeeze(2)
        if isinstance(q, Joined) and k is None:
            return _rotate_each_stream(stand_in, q, copy, *planes)
        q, k = (it if isinstance(it, Normed) else computed(it) for it in (q, k))
        return stand_in.rotate(q, k, *planes)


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
    fits = cos.ndim in (2, 3) if axis is None else cos.ndim == 4 and cos.shape[axis] == 1
    return (cos, tables[1]) if fits else None


def _rotate_each_stream(
    stand_in: StandIn, joined: Joined, copy: PackedTables, cos: Tensor, sin: Tensor
) -> Tensor | None:
    """Each stream has its own norm, so the streams are joined after the rotation and not before it."""
    layout = stand_in.layout_of(joined.parts[0].ndim, cos, None)
    lengths = tuple(part.shape[joined.dim] for part in joined.parts)
    if layout is None or layout[joined.dim] not in "st" or sum(lengths) != cos.shape[-2]:
        return stand_in.rotate(joined.value(), None, cos, sin)  # type: ignore[no-any-return]
    rotated = [stand_in.rotate(part, None, *it) for part, it in zip(joined.parts, copy.streams(lengths), strict=True)]
    return None if any(it is None for it in rotated) else torch.cat(rotated, joined.dim)


def _never_called(*args: object) -> None:
    raise AssertionError("a call site falls back to its own function")
