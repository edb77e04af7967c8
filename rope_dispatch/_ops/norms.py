"""The checks of a call's norms."""

import math

from torch import Tensor

from .._base.checks import FLOAT_DTYPES, check_device, check_flag, check_real, check_tensor, one_of
from .._base.options import NormGroup, Options
from ..backends.job import Norm, Operand


def check_norms(
    options: Options, operands: dict[str, Operand], rotated: dict[str, Operand], q_front: int = 0
) -> dict[str, Norm]:
    """By their activation's name. `q_front` counts the channels that are joined in front of q."""
    norms = {}
    groups = ("q", options.q_norm), ("k", options.k_norm), ("v", options.v_norm), ("latent", options.latent_norm)
    for name, group in groups:
        if group is None:
            continue
        if name not in operands:
            raise ValueError(f"{name}_norm is given, but {name} is None")
        width = operands[name].tensor.shape[-1] + (q_front if name == "q" else 0)
        norms[name] = _check_norm(name, group, operands[name], width)
        if norms[name].after_rotation and name not in rotated:
            raise ValueError(f"{name}_norm has after_rotation=True, but this call does not rotate {name}")
    return norms


def _check_norm(name: str, group: NormGroup, operand: Operand, width: int) -> Norm:
    def flag(field: str, value: object) -> bool:
        return value is not None and check_flag(f"{name}_norm.{field}", value)

    # Dynamo gets `in` wrong for symbolic sizes.
    if group.channels is not None and group.channels != width and group.channels != operand.size(2) * width:
        raise ValueError(
            f"{name}_norm must normalise one of {name}'s {operand.size(2)} heads of {width} or all of them, "
            f"but its normalized_shape has {group.channels} channels"
        )
    return Norm(
        _check_parameter(name, "weight", group.weight, operand, width),
        check_real(f"{name}_norm.eps", group.eps, minimum=0),
        check_real(f"{name}_norm.weight_offset", group.weight_offset, -math.inf),
        _check_parameter(name, "bias", group.bias, operand, width),
        flag("centered", group.centered),
        flag("across_heads", group.across_heads),
        flag("after_rotation", group.after_rotation),
        bool(group.frozen_weight),
        bool(group.frozen_bias),
    )


def _check_parameter(name: str, field: str, value: object, operand: Operand, width: int) -> Tensor | None:
    if value is None:
        return None
    label, heads = f"{name}_norm.{field}", operand.size(2)
    parameter = check_tensor(label, value, FLOAT_DTYPES, sharded=True)
    check_device(label, parameter, name, operand.tensor.device)
    if parameter.ndim == 1 and (parameter.shape[0] == width or parameter.shape[0] == heads * width):
        return parameter
    if parameter.ndim == 2 and parameter.shape[0] == heads and parameter.shape[1] == width:
        return parameter
    shapes = one_of(dict.fromkeys([f"[{width}]", f"[{heads}, {width}]", f"[{heads * width}]"]))
    raise ValueError(
        f"{label} must have shape {shapes}, one entry for each channel of {name}'s heads, got {list(parameter.shape)}"
    )
