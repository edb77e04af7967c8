"""The append functions as PyTorch's compilers see them. They write the cache alone, and return new tensors.

An empty result stands for one that is absent, or that is the input as it was.
"""

from __future__ import annotations  # torch 2.9 cannot compile a `|` in the signature of an inner function

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base.library import register
from .._ops import OPS
from .._ops.call import Call, Checked, Op
from .._ops.run import run_without_grad
from .._paging.graph_inputs import guard_offsets_of_aliases, pin_if_inputs_overlap, refuse_unknown_offsets
from .._paging.pool import UNKNOWN_GEOMETRY, unpooled
from ..backends._support.torch_internals import FakeTensor
from ..backends.base import Outputs
from .schema import arguments_of, call_of, empty_results, schema_of, values_of


def run(call: Call, checked: Checked) -> Outputs:
    op = call.op
    explicit = Call(op, call.order, call.activations, call.positions, call.slots, checked.explicit(call.options))
    q, k = _REGISTERED[op.name](*arguments_of(explicit))

    def result(output: Tensor, inputs: tuple[str, ...]) -> Tensor | None:
        if inputs[0] not in checked.operands:
            return None
        is_joined = any(name in checked.operands for name in inputs[1:])
        is_new = checked.rotation is not None or inputs[0] in checked.norms or is_joined
        return output if is_new else checked.operands[inputs[0]].tensor

    return result(q, op.results[0]), None if call.options.omits_k else result(k, op.results[1])


def _eager_call(op: Op, values: dict[str, Any]) -> Call:
    """The call with its cache out of its pool. On fake tensors, also keeps the graph from writing another layer."""
    call = call_of(op, values)
    if call.options.cache is None:
        return call
    cache = unpooled(call.options.cache)
    assert cache.v is not None
    if call.options.cache.geometry == UNKNOWN_GEOMETRY:
        refuse_unknown_offsets(cache.k, cache.v)
    if isinstance(cache.k, FakeTensor):
        guard_offsets_of_aliases((cache.k, cache.v))
    if isinstance(fingerprint := values.get("cache_fingerprint"), torch.SymInt):
        pin_if_inputs_overlap((cache.k, cache.v), fingerprint)
    return call._replace(options=call.options._replace(cache=cache))


def _register(op: Op) -> Any:
    def kernel(outputs_of: Callable[[Call], Outputs]) -> Callable[..., Outputs]:
        def run_op(*arguments: Any) -> Outputs:
            call = _eager_call(op, values_of(op, arguments))
            return tuple(
                arguments[0].new_empty(0) if output is None or any(output is it for it in call.activations) else output
                for output in outputs_of(call)
            )

        return run_op

    return register(schema_of(op), kernel(run_without_grad), kernel(empty_results))


_REGISTERED = {op.name: _register(op) for op in OPS if op.writes_cache}
