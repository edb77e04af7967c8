"""The appends and `gather` as PyTorch's compilers see them. They write at most the cache, and return new tensors.

An empty result stands for one that is absent, or that is the input as it was.
"""

from __future__ import annotations  # torch 2.9 cannot compile a `|` in the signature of an inner function

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base.options import CacheGroup
from .._ops import APPEND_KV, APPEND_MLA, GATHER
from .._ops.call import Call, Checked, Op
from .._ops.run import run_without_grad
from .._paging.sinks import sinks_of
from ..backends._reference.indexing import paged_slots
from ..backends._torch.internals import FakeTensor
from ..backends.base import Outputs
from .arguments import arguments_of, call_of, empty_results, values_of
from .copied_caches import refuse_misplaced_copies
from .graph_inputs import guard_offsets_of_aliases, pin_if_inputs_overlap, refuse_unknown_offsets
from .library import register
from .pool import PACKED_GEOMETRY, UNKNOWN_GEOMETRY, has_e8m0, unpooled, written_tensors
from .schemas import SCHEMAS

OPS = {op.name: op for op in (APPEND_KV, APPEND_MLA, GATHER)}


def run(call: Call, checked: Checked) -> Outputs:
    op, slots, cache = call.op, call.slots, call.options.cache
    if checked.slots is not None and checked.slots.page_table is not None and cache is not None:  # no schema has one
        slots = paged_slots(checked.slots, sinks_of(unpooled(cache))[0].operand)
    explicit = Call(op, call.order, call.activations, call.positions, slots, checked.explicit(call.options))
    q, k = _REGISTERED[op.name](*arguments_of(explicit))

    def result(output: Tensor, name: str) -> Tensor | None:
        if name in checked.changed:
            return output
        return checked.operands[name].tensor if name in checked.operands else None

    return result(q, op.results[0][0]), None if call.options.omits_k else result(k, op.results[1][0])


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


def _eager_call(op: Op, values: dict[str, Any]) -> Call:
    call = call_of(op, values)
    if call.options.cache is None:
        return call
    cache = out_of_pool(call.options.cache, values.get("cache_fingerprint"))
    return call._replace(options=call.options._replace(cache=cache))


def _register(op: Op) -> Any:
    def kernel(outputs_of: Callable[[Call], Outputs]) -> Callable[..., Outputs]:
        def run_op(*arguments: Any) -> Outputs:
            call = _eager_call(op, values_of(op, arguments))
            unchanged = None, *call.activations
            return tuple(
                arguments[0].new_empty(0) if any(output is given for given in unchanged) else output
                for output in outputs_of(call)
            )

        return run_op

    return register(SCHEMAS[op.name], kernel(run_without_grad), kernel(empty_results))


_REGISTERED = {name: _register(op) for name, op in OPS.items()}
