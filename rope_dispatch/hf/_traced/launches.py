"""Puts our op in a graph, in the place of a rotation and its norms."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._base.tracing import may_be_transformed
from ..._dispatch import override
from ...backends._torch.internals import untraced
from .._common.findings import Reading
from .._run.launch import LaunchSpec, narrowed
from .._run.planes import planes_of, sources_of
from .choice import Planner
from .values import OwnNormed, Remembering, plain, tensors_among


class _Norm(NamedTuple):
    """All that a launch needs of a `KeptNorm`."""

    group: tuple[Any, ...]


class Waiting:
    """Takes a `Pending`'s place. A rotation of q alone runs at once, and again beside k's if it has not been read.

    Attributes:
        single: The latest such rotation's plan, tables, heads, norm and result.
    """

    def __init__(self) -> None:
        self.single: Any = None

    def settle(self) -> None:
        self.single = None

    def settle_norms(self) -> None:
        """Each norm has run."""

    def now(self, rotated: Any) -> Any:
        return plain(rotated)

    def watch(self, normed: Any) -> Any:
        """The norm's input may be overwritten before the rotation."""
        return plain(normed)

    def assign(self, target: Any, index: tuple[Any, ...], rotated: Any) -> Any:
        self.single = None
        plain(target)[index] = plain(rotated)
        return plain(target)


def launched(
    planner: Planner,
    waiting: Waiting | None,
    attention: nn.Module,
    function: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """A call's results, or None if the compiler is to keep the model's own ops."""
    normed = [(it.heads, it.key, it.module) if isinstance(it, OwnNormed) else None for it in args[:2]]
    values = [plain(argument) for argument in args]
    if (plan := untraced(Planner.plan, planner, attention, function, values, kwargs, normed)) is None:
        return None
    reading, spec, tensors = Reading(*plan[0]), LaunchSpec(*plan[1]), tensors_among([*values, *kwargs.values()])
    heads = [tensors[place] for place in reading.heads]
    inputs = [(heads[at], None) if norm is None else _unnormed(args[at], norm) for at, norm in enumerate(plan[2])]
    sources = sources_of(reading, tensors)
    length = heads[0].shape[0 if spec.layout == "thd" else spec.layout.index("s")]
    planes = planes_of(*sources, reading, length, spec.dtype, heads[0].device)
    if len(inputs) == 2:
        return _results(spec, planes, *inputs)
    if waiting is None or inputs[0][1] is None:
        return _results(spec, planes, inputs[0])[0]
    earlier, call = waiting.single, (plan[0], plan[1], length, heads[0].shape[0], inputs[0][0].dtype)
    if earlier is None or earlier[3].is_read or not _are_same(earlier[1], sources) or earlier[0] != call:
        waiting.single = call, sources, inputs[0], Remembering(_results(spec, planes, inputs[0])[0])
        return waiting.single[3]
    waiting.single = None
    earlier[3].value, k = _results(spec, planes, earlier[2], inputs[0])
    return k


def _results(spec: LaunchSpec, planes: Any, q: Any, k: Any = (None, None)) -> Any:
    results = (LaunchSpec.launch if may_be_transformed() else _by_op)(spec, planes, q[0], k[0], q[1], k[1])
    return narrowed(results) if spec.keep_dtype else results


def _by_op(spec: LaunchSpec, planes: Any, q: Tensor, k: Tensor | None, q_norm: Any, k_norm: Any) -> Any:
    """Its fake kernel validates. Tracing the front end would add as many guards as a whole block has, for each run."""
    of_q, of_k = [(None,) * 5 if norm is None else norm.group for norm in (q_norm, k_norm)]
    rotation = *planes, None, 0, spec.style, spec.layout, spec.offset, False, override.order
    norms = *of_q[:3], *of_k[:3], *of_q[3:], None, None, *of_k[3:], None, None
    results = torch.ops.rope_dispatch.apply_cos_sin(*spec.cast(q, k), *rotation, *norms, spec.by_channel or None)
    return results[0], None if k is None else results[1]


def _unnormed(normed: OwnNormed, norm: tuple[Any, ...]) -> tuple[Tensor, _Norm]:
    """`norm` has the fields of a `NormGroup`, and a name for each that is an attribute of the module."""
    fields = [getattr(normed.module, field) if isinstance(field, str) else field for field in norm]
    return normed.heads, _Norm(tuple(fields))


def _are_same(tables: tuple[Any, ...], others: tuple[Any, ...]) -> bool:
    return tables[0] is others[0] and tables[1] is others[1] and tables[2] is others[2]
