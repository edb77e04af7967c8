"""For the routes that cannot write the caller's tensors: they make new results, which are then copied."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._base.access import check_access, check_distinct
from .._base.options import changed
from .._base.tracing import has_address, needs_grad
from .._compile.saved_copy import saved_copy
from .._compile.written_buffers import copy_to
from .._ops.call import Call, Checked
from ..backends._reference.codes import FP4
from ..backends._reference.quantization import encoded
from ..backends._torch.internals import in_forward_ad, in_onnx_export
from ..backends.base import Outputs
from ..backends.features import CODES
from ..backends.job import Sink, arithmetic_dtype

# The options that only a given output has use for.
_OF_OUTPUTS = [f"{name}_{field}" for name in "qk" for field in ("scale", "scales", "min_scale", "power_of_two")]

Write = Callable[[Tensor, Tensor], Tensor]


def converts(checked: Checked) -> bool:
    """Whether a given output has another dtype than its input."""
    operands = checked.operands
    pairs = [(operands[f"{name}_out"], operands[name]) for name in "qk" if f"{name}_out" in operands]
    return any([output.tensor.dtype != source.tensor.dtype for output, source in pairs])  # noqa: C419


def check_targets(checked: Checked) -> None:
    """As far as a compiler or a transform lets their memory be seen."""
    if torch.compiler.is_compiling():
        check_distinct({name: operand.tensor for name, operand in checked.operands.items()}, checked.written)
    else:
        check_access({name: it for name, it in checked.tensors().items() if has_address(it)}, checked.written)


def out_of_place(route: Callable[[Call, Checked], Outputs], call: Call, checked: Checked) -> Outputs:
    """Copies the route's results to the given outputs, or over the inputs of a call in place."""
    check_targets(checked)
    return written(call, checked, route(call, checked))


def written(call: Call, checked: Checked, results: Sequence[Tensor | None], write: Write = copy_to) -> Outputs:
    """A result that an output could be given for may be wider than its input, and is then rounded once."""
    outputs = list(results)
    for place, label in enumerate(call.op.given_outputs):
        if label in checked.operands and checked.operands[label].tensor.dtype in CODES and _has_tangent(results[place]):
            raise RuntimeError(f"{label} is quantised and has no derivative, but its result has a forward-mode tangent")
    for place, inputs in enumerate(call.op.results):
        if (result := outputs[place]) is None or inputs[0] not in checked.operands:
            continue
        name = checked.target(inputs[0])
        target = checked.operands[name or inputs[0]].tensor
        if name is None:
            is_wide = place < len(call.op.given_outputs) and result.dtype != target.dtype
            outputs[place] = result.to(target.dtype) if is_wide else result
        elif target.dtype in CODES:
            sink = checked.segments(*checked.allocate(*call.activations))[place].sinks[0]
            outputs[place] = _write_codes(sink, result, write)
        else:
            outputs[place] = write(target, result.to(target.dtype))
    return tuple(outputs)


def _has_tangent(result: Any) -> bool:
    return in_forward_ad() and forward_ad.unpack_dual(result).tangent is not None


def _write_codes(sink: Sink, result: Tensor, write: Write) -> Tensor:
    target, heads, form = sink.operand.tensor, sink.operand.axes[2], sink.group_scales
    has_plain_scales = form is None or (form.operand.tensor.dtype == torch.float32 and not form.power_of_two)
    if (target.dtype == FP4 or not has_plain_scales) and in_onnx_export():
        raise NotImplementedError("ONNX has no bit casts, so an output exports only as int8 or fp8 with fp32 scales")
    usual = result.ndim - 2  # the ONNX tracer takes no negative axis here
    codes, scales = encoded([result.movedim(heads, usual)], sink, as_bytes=False)
    if form is not None and scales is not None:
        write(form.operand.tensor, scales.movedim(usual, heads))
    return write(target, codes.movedim(usual, heads))


def without_writes(call: Call, checked: Checked) -> Call:
    """The call that makes new results. A gradient may need the activations as they were, so it gets copies."""
    op, needs_autograd = call.op, needs_grad(checked.tensors().values())
    inputs = [
        saved_copy(call.activations[place]) if needs_autograd and name in checked.written else call.activations[place]
        for place, name in enumerate(op.activations)
    ]
    if converts(checked):
        inputs = [None if heads is None else heads.to(arithmetic_dtype(heads.dtype)) for heads in inputs]
    changes: dict[str, Any] = {"inplace": False} | dict.fromkeys(_OF_OUTPUTS)
    return Call(op, call.order, tuple(inputs), call.positions, call.slots, changed(call.options, changes))
