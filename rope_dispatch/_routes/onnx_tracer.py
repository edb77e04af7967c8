"""Calls under `torch.onnx.export(dynamo=False)`, which has to trace ordinary PyTorch ops."""

import gc
import warnings
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._base.access import check_access
from .._base.options import changed, flat
from .._base.overlap import overlapping_pairs
from .._base.tracing import has_address
from .._compile.library import no_onnx_form, register
from .._ops import composite
from .._ops.call import Call
from ..backends._torch.internals import PLAIN_TENSORS, trace_as, without_jit_tracing
from ..backends.base import Outputs
from .copies import converts, without_writes, written

_outdated = register("outdated(Tensor tensor) -> Tensor", lambda tensor: tensor.clone(), torch.empty_like)


def run(call: Call) -> Outputs:
    if call.op.is_inference:
        raise no_onnx_form(call.op.name)
    # The tracer warns of each size that is compared. We compare only widths, or to validate.
    warnings.filterwarnings("ignore", "Converting a tensor to a Python|torch.tensor results", module=r"rope_dispatch\.")
    first, widths = call.positions, {name: int(value) for name, value in flat(call.options).items() if _is_size(value)}
    call = call._replace(positions=int(first) if _is_size(first) else first, options=changed(call.options, widths))
    checked = call.op.validate(call)
    check_access(checked.tensors(), checked.written)
    plain = without_writes(call, checked) if converts(checked) else call
    of_plain = checked if plain is call else call.op.validate(plain)
    if _is_size(first) and of_plain.rotation is not None:
        of_plain.rotation.positions = first  # unlike a width, it changes from run to run
    return written(call, checked, composite.run(plain, of_plain), _write)


def _is_size(value: object) -> bool:
    """The tracer gives each size as a tensor."""
    return isinstance(value, Tensor) and value.ndim == 0 and value.dtype == torch.int64


def _write(target: Tensor, result: Tensor) -> Tensor:
    """In place of `copy_`, after which other views of the target would silently export with their old values."""
    torch.onnx.register_custom_op_symbolic("rope_dispatch::outdated", _refuse_outdated, 9)  # type: ignore[attr-defined]
    outdated = _outdated(result.detach())
    with without_jit_tracing():
        target.data.copy_(result.detach())
        # A tensor does not know its views.
        alive = [it for it in gc.get_objects() if type(it) in PLAIN_TENSORS and has_address(it)]
        views = [it for it in alive if it.untyped_storage() is target.untyped_storage()]
        views = [it for it in views if overlapping_pairs([target, it], {0})]
    for view in views:
        trace_as(view, outdated)
    trace_as(target, result)
    return target


def _refuse_outdated(*node: Any) -> NoReturn:
    raise NotImplementedError(
        "the model rotates a tensor in place and then reads another view of it, which dynamo=False cannot export; "
        "read the tensors that the rotation returns, or export with dynamo=True"
    )
