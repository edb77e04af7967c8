"""Calls that write the caller's tensors, as compilers see them: in place, to `q_out` and `k_out`, and to their scales.

Each op has a variant NAME_into. Inductor (2.9 to 2.16) misplaces some views that an op writes, so the variant gets
whole buffers, and takes the views itself. `targets` has "name/buffer/dtype/dimensions" for each, and `geometry` their
offsets from their buffers' own, their sizes and their strides.

Only AOTAutograd knows which buffer a tensor lies in. So Dynamo gets a second variant, NAME_writing, whose buffers are
the targets themselves, and AOTAutograd decomposes that. No stored program holds it.
"""

from __future__ import annotations  # torch 2.9 cannot compile a `|` in the signature of an inner function

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.checks import name_of
from .._ops import APPEND_KV, APPEND_MLA, APPLY_COS_SIN, MLA_ROPE, ROTARY_EMBEDDING
from .._ops.call import Call, Checked, Op
from ..backends._torch.internals import FakeTensor, free_symbols, hidden_from_dynamo, in_export
from ..backends.base import Outputs
from . import registered, registered_caches
from .arguments import PARAMETER_NAMES, arguments_of, empty_results, launched
from .graph_inputs import guard_offsets_of_aliases
from .library import LIBRARY, register
from .schemas import INTO, SCHEMAS
from .written_buffers import copy_to, place_in_buffer, stand_in

OPS = {op.name: op for op in (ROTARY_EMBEDDING, APPLY_COS_SIN, MLA_ROPE, APPEND_KV, APPEND_MLA)}
_OUTPUTS = "q_out", "k_out", "q_scales", "k_scales"  # these are never parameters
_OF_INTO = "inplace", "q_scale", "q_min_scale", "q_power_of_two", "k_scale", "k_min_scale", "k_power_of_two"
# By op: what a variant's arguments hold from `inplace` on, with a place in front for each of `_OUTPUTS`.
_NAMES = {name: (*_OUTPUTS, *_OF_INTO, *PARAMETER_NAMES[name]) for name in OPS}
_FIRST = len(_OUTPUTS)


def run(call: Call, checked: Checked) -> Outputs:
    op, names = call.op, _NAMES[call.op.name]
    explicit = (registered_caches if op.is_inference else registered).explicit(call, checked)
    arguments = arguments_of(explicit, names)
    overwritten = [name for name in op.activations if name in checked.written]
    written = [name for name in _OUTPUTS if arguments[names.index(name)] is not None] + overwritten
    targets = [arguments[names.index(name)] for name in written]
    rest = [None if name in written else arguments[place] for place, name in enumerate(names)][_FIRST + 1 :]
    if torch.compiler.is_dynamo_compiling() and not in_export():
        new = _WRITING[op.name](targets, [], " ".join(written), False, *rest)
    else:
        new = _into(op, dict(zip(written, targets, strict=True)), {}, rest)

    results: list[Tensor | None] = []
    for place, inputs in enumerate(op.results[:2]):
        name = checked.target(inputs[0]) or inputs[0]
        if name not in checked.operands or (place == 1 and call.options.omits_k):
            results.append(None)
        elif name in checked.written or (op.is_inference and name not in checked.changed):
            results.append(checked.operands[name].tensor)
        else:
            results.append(new[place])
    return tuple(results) if op.view_result is None else (*results, op.view_result(*call.activations))


def _writing(op: Op, targets: list[Tensor], _geometry: Any, written: str, _inplace: bool, *rest: Any) -> Any:
    by_name = dict(zip(written.split(), targets, strict=True))
    if isinstance(targets[0], FakeTensor):
        guard_offsets_of_aliases(targets)
    leader = by_name.get(op.activations[0], rest[len(_OF_INTO) - 1])
    layout = rest[_NAMES[op.name].index("layout") - _FIRST - 1]
    letters = layout if leader.ndim == len(layout) else layout.replace("h", "")
    tokens = free_symbols(*(size for size, letter in zip(leader.shape, letters, strict=True) if letter in "bst"))
    # The heads and the channels are the model's constants, but a graph must serve any token count, layer or start.
    constants = free_symbols(*(size for target in targets for size in (*target.shape, *target.stride()))) - tokens
    places = {name: place_in_buffer(target, constants) for name, target in by_name.items()}
    if not all(places[name] for name in places if name not in _OUTPUTS):  # a call is in place for all or for none
        places = {name: places[name] for name in places if name in _OUTPUTS}
    return _into(op, by_name, places, rest)


def _into(op: Op, targets: dict[str, Tensor], places: dict[str, Any], rest: Sequence[Any]) -> Any:
    """A target with no buffer and offset in `places` is copied from a new tensor."""
    names, rest, inplace = _NAMES[op.name][_FIRST + 1 :], list(rest), False
    buffers: list[Tensor] = []
    geometry, described, fresh = [], [], {}
    for name, target in targets.items():
        if place := places.get(name):
            (buffer, offset), like, inplace = place, target, inplace or name not in _OUTPUTS
        elif name in _OUTPUTS:
            buffer = like = fresh[name] = stand_in(target)
            offset = 0
        else:
            rest[names.index(name)] = target
            continue
        index = next((index for index, other in enumerate(buffers) if other is buffer), len(buffers))
        buffers[index : index + 1] = [buffer]
        geometry += [offset, *like.shape, *like.stride()]
        described.append(f"{name}/{index}/{name_of(target.dtype)}/{like.ndim}")
    new = _INTO[op.name](buffers, geometry, " ".join(described), inplace, *rest)
    sources = {op.results[0][0]: new[0], op.results[1][0]: new[1]} | fresh
    for name, target in targets.items():
        if not places.get(name):
            copy_to(target, sources[name])
    return new


@functools.lru_cache(maxsize=256)
def _parsed(op_name: str, targets: str) -> list[tuple[int, int, torch.dtype, int, slice, slice]]:
    """For each target: its argument's place, its buffer's, its dtype, and where `geometry` has its three parts."""
    parsed, start = [], 0
    for name, buffer, dtype, ndim in (target.split("/") for target in targets.split()):
        middle, end = start + 1 + int(ndim), start + 1 + 2 * int(ndim)
        parts = start, slice(start + 1, middle), slice(middle, end)
        parsed.append((_NAMES[op_name].index(name), int(buffer), getattr(torch, dtype), *parts))
        start = end
    return parsed


def _kernel(op: Op, outputs_of: Callable[..., Outputs]) -> Callable[..., Outputs]:
    run_op, blank = registered_caches.kernel_of(op, _NAMES[op.name], outputs_of), [None] * _FIRST

    def run_into(buffers: list[Tensor], geometry: list[int], targets: str, *rest: Any) -> Outputs:
        arguments = [*blank, *rest]
        for place, index, dtype, offset, sizes, strides in _parsed(op.name, targets):
            buffer = buffers[index] if buffers[index].dtype is dtype else buffers[index].view(dtype)
            start = buffer.storage_offset() + geometry[offset]
            arguments[place] = buffer.as_strided(geometry[sizes], geometry[strides], start)
        return run_op(*arguments)

    return run_into


def _schema(op: Op, suffix: str) -> str:
    """An activation that is overwritten is among the targets, and None here."""
    parameters = SCHEMAS[op.name].removeprefix(f"{op.name}(")
    for name in op.activations:
        parameters = parameters.replace(f"Tensor {name},", f"Tensor? {name},")
    return f"{op.name}_{suffix}({INTO}, {parameters}"


def _register_writing(op: Op) -> Any:
    name = LIBRARY.define(_schema(op, "writing"), tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, hidden_from_dynamo(lambda *arguments: _writing(op, *arguments)), "CompositeImplicitAutograd")
    return getattr(torch.ops.rope_dispatch, name).default


_INTO = {
    name: register(_schema(op, "into"), _kernel(op, launched), _kernel(op, empty_results)) for name, op in OPS.items()
}
_WRITING = {name: _register_writing(op) for name, op in OPS.items()}
