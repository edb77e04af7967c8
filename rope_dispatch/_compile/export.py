"""Calls in ordinary PyTorch ops, for programs that run without rope_dispatch."""

import warnings
from typing import Any

import torch
from torch import Tensor

from .._base.options import changed, flat
from .._base.tracing import is_traced_for_onnx
from .._ops import composite
from .._ops.call import Call, Checked, Op
from ..backends.base import Outputs


def plain_results(call: Call) -> Outputs:
    """What `run_decompositions` puts in an op's place. The graph's later views rely on the fake kernel's strides."""
    checked = call.op.validate(call)
    pairs = zip(composite.run(call, checked), checked.allocate(*call.activations), strict=True)
    return tuple(None if result is None or like is None else _laid_out(result, like) for result, like in pairs)


def _laid_out(result: Tensor, like: Tensor) -> Tensor:
    order = like.dim_order()
    return result.permute(order).contiguous().permute([order.index(dim) for dim in range(like.ndim)])


def refuse_in_onnx(op: Op) -> None:
    """The exporters would drop a write to a cache that is not an output."""
    if is_traced_for_onnx() or (torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()):
        raise NotImplementedError(
            f"{op.name} cannot be exported to ONNX, which has no cache to write in place; "
            "rotate with rotary_embedding, and return the keys and values from the model"
        )


def validate_for_onnx(call: Call) -> Checked:
    """Under `is_traced_for_onnx`, where an int that the caller took from a shape comes as a 0-D tensor."""
    # The tracer warns of each size that is compared. We compare them only to validate, or where they are widths.
    warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=r"rope_dispatch\.")
    widths = {name: int(value) for name, value in flat(call.options).items() if _is_size(value)}
    first: Any = call.positions
    positions = int(first) if _is_size(first) else first
    checked = call.op.validate(call._replace(positions=positions, options=changed(call.options, widths)))
    if _is_size(first) and checked.rotation is not None:
        checked.rotation.positions = first  # unlike a width, it changes from run to run
    return checked


def _is_size(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0 and value.dtype == torch.int64
