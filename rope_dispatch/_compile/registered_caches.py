"""The appends and `gather` as PyTorch's compilers see them. They write at most the cache, and return new tensors.

An empty result stands for one that is absent, or that is the input as it was.
"""

from __future__ import annotations  # torch 2.9 cannot compile a `|` in the signature of an inner function

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.options import CacheGroup, Options
from .._ops import APPEND_KV, APPEND_MLA, GATHER
from .._ops.call import Call, Checked, Op
from .._paging.sinks import sinks_of
from ..backends._reference.indexing import paged_slots
from ..backends._torch.internals import FakeTensor
from ..backends.base import CallKey, Outputs
from .arguments import PARAMETER_NAMES, Reader, arguments_of, empty_results, launched
from .copied_caches import refuse_misplaced_copies
from .graph_inputs import guard_offsets_of_aliases, pin_if_inputs_overlap, refuse_unknown_offsets
from .library import register
from .pool import PACKED_GEOMETRY, UNKNOWN_GEOMETRY, has_e8m0, unpooled, written_tensors
from .schemas import SCHEMAS

OPS = {op.name: op for op in (APPEND_KV, APPEND_MLA, GATHER)}
_CACHE, _GEOMETRY = Options._fields.index("cache"), CacheGroup._fields.index("geometry")


def run(call: Call, checked: Checked) -> Outputs:
    op = call.op
    q, k = _REGISTERED[op.name](*arguments_of(explicit(call, checked)))

    def result(output: Tensor, name: str) -> Tensor | None:
        if name in checked.changed:
            return output
        return checked.operands[name].tensor if name in checked.operands else None

    return result(q, op.results[0][0]), None if call.options.omits_k else result(k, op.results[1][0])


def explicit(call: Call, checked: Checked) -> Call:
    """As `arguments_of` takes it."""
    slots, cache = call.slots, call.options.cache
    if checked.slots is not None and checked.slots.page_table is not None and cache is not None:  # no schema has one
        slots = paged_slots(checked.slots, sinks_of(unpooled(cache))[0].operand)
    return Call(call.op, call.order, call.activations, call.positions, slots, checked.explicit(call.options))


def out_of_pool(cache: CacheGroup, fingerprint: object) -> CacheGroup:
    """On fake tensors, this also keeps the graph from being reused for another layer by mistake."""
    views = unpooled(cache)
    written = written_tensors(views)
    if cache.geometry in (UNKNOWN_GEOMETRY, PACKED_GEOMETRY):
        refuse_unknown_offsets(written_tensors(cache))
        if has_e8m0(views) and not torch.compiler.is_exporting():
            raise NotImplementedError("a cache with e8m0 scales must be wrapped outside the compiled code")
    if isinstance(views.k, FakeTensor):
        refuse_misplaced_copies()
        guard_offsets_of_aliases(written)
    if isinstance(fingerprint, torch.SymInt):
        pin_if_inputs_overlap(written, fingerprint)
    return views


def kernel_of(op: Op, names: Sequence[str], outputs_of: Callable[[CallKey], Outputs]) -> Callable[..., Outputs]:
    """For an op with these parameters, which may have a cache."""
    key_of = Reader(op, names).key
    fingerprint = names.index("cache_fingerprint") if "cache_fingerprint" in names else len(names)

    def run_op(*arguments: Any) -> Outputs:
        key = key_of(arguments)
        activations, options = key[2], key[5]
        if (cache := options[_CACHE]) is not None and (cache[_GEOMETRY] is not None or outputs_of is not launched):
            cache = out_of_pool(CacheGroup(*cache), arguments[fingerprint] if fingerprint < len(arguments) else 0)
            key = *key[:5], (*options[:_CACHE], cache, *options[_CACHE + 1 :])
        given, empty = (id(None), *map(id, activations)), activations[0].new_empty
        q, k = outputs_of(key)[:2]
        return empty(0) if id(q) in given else q, empty(0) if id(k) in given else k

    return run_op


def _register(op: Op) -> Any:
    names = PARAMETER_NAMES[op.name]
    return register(SCHEMAS[op.name], kernel_of(op, names, launched), kernel_of(op, names, empty_results))


_REGISTERED = {name: _register(op) for name, op in OPS.items()}
