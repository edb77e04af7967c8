"""For the routes that cannot write the caller's tensors: they make new results, which are then copied."""

from collections.abc import Callable
from typing import Any

import torch

from .._base.access import check_access, check_distinct
from .._base.checks import name_of
from .._base.options import changed
from .._base.tracing import has_address, needs_grad
from .._compile.saved_copy import saved_copy
from .._ops.call import Call, Checked
from ..backends.base import Outputs
from ..backends.features import FP8


def out_of_place(route: Callable[[Call, Checked], Outputs], call: Call, checked: Checked) -> Outputs:
    """Copies the route's results to the given outputs, or over the inputs of a call in place.

    Inductor (2.9 to 2.16) loses the offsets of views that a custom op mutates, so no op mutates q or k.
    """
    tensors, targets = checked.tensors(), [checked.target(inputs[0]) for inputs in call.op.results]
    if torch.compiler.is_compiling():
        check_distinct({name: operand.tensor for name, operand in checked.operands.items()}, checked.written)
    else:
        check_access({name: tensor for name, tensor in tensors.items() if has_address(tensor)}, checked.written)
    outputs = list(route(call, checked))
    for place, name in enumerate(targets):
        if name is not None and (output := outputs[place]) is not None:
            outputs[place] = tensors[name].copy_(output)
    return tuple(outputs)


def without_writes(call: Call, checked: Checked) -> Call:
    """The call that makes new results. A gradient may need the activations as they were, so it gets copies."""
    op, needs_autograd = call.op, needs_grad(checked.tensors().values())
    inputs = tuple(
        saved_copy(call.activations[place]) if needs_autograd and name in checked.written else call.activations[place]
        for place, name in enumerate(op.activations)
    )
    changes: dict[str, Any] = {"inplace": False}
    if "q_out" in checked.operands and (dtype := checked.operands["q_out"].tensor.dtype) in FP8:
        changes["result_dtype"] = name_of(dtype)
    return Call(op, call.order, inputs, call.positions, call.slots, changed(call.options, changes))
