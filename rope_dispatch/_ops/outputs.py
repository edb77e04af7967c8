"""The tensors that a caller gives for the results, their scales, and q's factor."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.checks import FLOAT_DTYPES, check_device, check_tensor
from .._base.options import Options
from .._paging.sinks import NEED_A_SCALE, group_scales
from ..backends.features import CODES
from ..backends.job import GroupScales, Operand, channels_per_element
from .call import Call
from .tokens import TokenGrid


class Finish(NamedTuple):
    """What lies between an activation's rotation and its dense result, as `Segment` and `Sink` have it."""

    scale: Tensor | None = None
    group_scales: GroupScales | None = None
    factor: Operand | None = None


def given_outputs(call: Call, operands: dict[str, Operand], q_front: int = 0) -> dict[str, Operand]:
    """By their own names. `q_front` counts the channels that are joined in front of q."""
    outputs = {}
    for place, output in enumerate(call.activations[len(call.op.activations) :]):
        if output is None:
            continue
        label = call.op.given_outputs[place]
        name = label[: -len("_out")]
        if name not in operands:
            raise ValueError(f"{label} is given, but {name} is None")
        source = operands[name].tensor
        check_tensor(label, output, (*FLOAT_DTYPES, *CODES), sharded=True)
        check_device(label, output, name, source.device)
        width, packed = source.shape[-1] + (q_front if name == "q" else 0), channels_per_element(output.dtype)
        if width % packed:
            raise ValueError(f"{label} holds two channels in each element, but {name}'s result has {width}")
        shape = [*source.shape[:-1], width // packed]
        if output.ndim != len(shape) or list(output.shape) != shape:
            raise ValueError(f"{label} must have the shape of {name}'s result, {shape}, got {list(output.shape)}")
        outputs[label] = Operand(output, operands[name].axes)
    return outputs


def finishes(
    grid: TokenGrid, options: Options, operands: dict[str, Operand], given: dict[str, Operand]
) -> dict[str, Finish]:
    """Of q and of k."""
    factor = None
    if options.q_factor is not None:
        if "q" not in operands:
            raise ValueError("q_factor is given, but q is None")
        factor = grid.factor(options.q_factor)
    stand_in = None if options.result_dtype is None else getattr(torch, options.result_dtype)
    of_q = options.q_scale, options.q_scales, options.q_min_scale, options.q_power_of_two
    of_k = options.k_scale, options.k_scales, options.k_min_scale, options.k_power_of_two
    return {
        "q": Finish(*_scales("q", operands.get("q"), given.get("q_out"), stand_in, *of_q), factor),
        "k": Finish(*_scales("k", operands.get("k"), given.get("k_out"), None, *of_k)),
    }


def _scales(
    name: str, source: Operand | None, output: Operand | None, stand_in: Any, scale: Any, scales: Any, *rules: Any
) -> tuple[Tensor | None, GroupScales | None]:
    """`stand_in` is the dtype of a new tensor that takes the output's place."""
    dtype, label = stand_in if output is None else output.tensor.dtype, f"{name}_scale"
    if scale is None and scales is None:
        if dtype in NEED_A_SCALE:
            raise ValueError(
                f"{name}_out has dtype {dtype} and no scale, so small values would be stored as zeros; pass {label}"
            )
        return None, None
    if source is None or dtype not in CODES:
        found = "there is none" if dtype is None else f"it is {dtype}"
        raise ValueError(f"{label} is for an fp8 {name}_out, int8 or fp4, but {found}")
    if scales is not None:
        return scale, group_scales(label, output or source, f"{name}_out", scale, scales, *rules)
    tensor, heads = check_tensor(label, scale, [torch.float32]), source.size(2)
    check_device(label, tensor, name, source.tensor.device)
    if tensor.ndim > 1 or tensor.numel() == 0 or heads % tensor.numel() != 0:
        raise ValueError(
            f"{label} must have shape [] or [n], where n divides {name}'s {heads} heads, got {list(tensor.shape)}"
        )
    return tensor, None


def finishing_tensors(options: Options) -> dict[str, Any]:
    """By the names that error messages give them."""
    fixed = {"q_factor": options.q_factor, "q_scale": options.q_scale, "k_scale": options.k_scale}
    return fixed | {"q_scale.scales": options.q_scales, "k_scale.scales": options.k_scales}


def written_names(changed: list[str], outputs: dict[str, Operand], options: Options) -> list[str]:
    """The given outputs, the changed activations that have none if the call is in place, and the dynamic scales."""
    overwritten = [name for name in changed if options.inplace and f"{name}_out" not in outputs]
    scales = ("q_scale.scales", options.q_scales), ("k_scale.scales", options.k_scales)
    return [*outputs, *overwritten, *[name for name, tensor in scales if tensor is not None]]
