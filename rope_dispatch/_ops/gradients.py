"""What eager autograd and the registered ops share: saving a call, and applying its op's gradient rule."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.options import LEARNED, from_flat
from ..backends.base import Outputs
from . import OPS
from .call import Call, Forward, Op
from .tokens import DEFAULT_LAYOUTS

Apply = Callable[[Call], Any]
OP_NAMED = {op.name: op for op in OPS}


def inputs(call: Call, options: dict[str, Any]) -> dict[str, Tensor | None]:
    """What may get a gradient, by name: the activations, and the norms' parameters. `options` are flat."""
    named = {name: call.activations[place] for place, name in enumerate(call.op.activations)}
    return named | {name: options[name] for name in LEARNED if name in options}


def save(ctx: Any, call: Call, options: dict[str, Any]) -> None:
    """Keeps the flat options, the positions and the shapes, and an activation only if it has a norm."""
    values = dict(options)
    values.pop("is_axial", None)  # saved positions may come back as a copy that is not expanded
    values["layout"] = call.options.layout or DEFAULT_LAYOUTS[call.activations[0].ndim]
    values["positions"] = call.positions
    for name, tensor in zip(call.op.activations, call.activations, strict=True):
        if f"{name}_eps" in values:
            values[name] = tensor
    ctx.tensor_names = [name for name, value in values.items() if isinstance(value, Tensor)]
    ctx.save_for_backward(*[_saveable(values.pop(name)) for name in ctx.tensor_names])
    ctx.op_name, ctx.order, ctx.constants = call.op.name, call.order, values
    ctx.shapes = [None if tensor is None else tensor.shape for tensor in call.activations]


def _saveable(tensor: Tensor) -> Tensor:
    return tensor if torch.compiler.is_compiling() or not tensor.is_inference() else tensor.clone()


def input_gradients(ctx: Any, gradients: Sequence[Tensor | None], apply: Apply) -> dict[str, Tensor | None]:
    """The gradients of the saved call's `inputs`. An unused output's gradient may be None."""
    op = OP_NAMED[ctx.op_name]
    if op.gradient is None or all(gradient is None for gradient in gradients):
        return {}
    values = dict(ctx.constants)
    for name, tensor in zip(ctx.tensor_names, ctx.saved_tensors, strict=True):
        values[name] = tensor
    activations = tuple(values.get(name) for name in op.activations)
    call = Call(op, ctx.order, activations, values["positions"], None, from_flat(values))
    return op.gradient(Forward(call, ctx.shapes, apply), gradients)


def constant_outputs(op: Op, named_inputs: dict[str, Tensor | None], outputs: Outputs) -> list[Tensor]:
    """The outputs that depend on no input that requires grad."""
    learned = {name for name, tensor in named_inputs.items() if tensor is not None and tensor.requires_grad}
    pairs = zip(outputs, op.results, strict=False)
    return [output for output, names in pairs if output is not None and learned.isdisjoint(names)]
