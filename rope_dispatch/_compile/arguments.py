"""An op's schema, and the way between a call and the arguments of its registered op."""

from typing import Any

from torch import Tensor

from .._base.options import SCHEMA_TYPES, flat, from_flat
from .._ops import OPS
from .._ops.call import OWN_ANGLES, Call, Op

# Besides activations and options, a schema may name `positions`, `first_position`, `slots`, `backend` and this.
_FINGERPRINT = "SymInt cache_fingerprint=0"  # see `_compile/pool.py`
# An op that writes a cache writes these too. Each has its alias in the schema.
_WRITTEN_SCALES = {"cache_k_scales": "c", "cache_v_scales": "d"}
# A registered op is never in place, and an op that lacks one of the others derives it or has no use for it.
_MAY_BE_LEFT_OUT = "inplace", "inverse", "rotary_offset", "is_axial", "rotary_dim"


def _names(op: Op) -> tuple[str, ...]:
    names = [parameter.split()[-1] for parameter in op.parameters.split(",")] + list(op.later_parameters)
    return tuple(op.spellings.get(name, name) for name in names)


# By op: what each of its parameters holds, with options under their flat names.
PARAMETER_NAMES = {op.name: _names(op) for op in OPS}


def schema_of(op: Op) -> str:
    later = [_later_parameter(op, name) for name in op.later_parameters]
    return f"{op.name}({', '.join([op.parameters, *later])}) -> ({', '.join(['Tensor'] * result_count(op))})"


def _later_parameter(op: Op, name: str) -> str:
    if name == "cache_fingerprint":
        return _FINGERPRINT
    if name in _WRITTEN_SCALES and "!" in op.parameters:
        return f"Tensor({_WRITTEN_SCALES[name]}!)? {name}=None"
    return f"{'Tensor' if name in op.activations else SCHEMA_TYPES[op.spellings.get(name, name)]}? {name}=None"


def result_count(op: Op) -> int:
    return len(op.results) - (op.view_result is not None)


def arguments_of(call: Call) -> list[Any]:
    """For a call whose options are `Checked.explicit`, and whose positions are not None if it has a table."""
    op, values, names = call.op, flat(call.options), PARAMETER_NAMES[call.op.name]
    for name in values:
        if name not in names and name not in _MAY_BE_LEFT_OUT:
            raise NotImplementedError(f"torch.ops.rope_dispatch.{op.name} has no parameter for {name}")
    for name, activation in zip(op.activations, call.activations, strict=True):
        values[name] = activation
    values |= {"slots": call.slots, "backend": call.order, "first_position": 0, "cache_fingerprint": 0}
    if isinstance(call.positions, Tensor):
        values["positions"] = call.positions
    else:
        values["first_position"] = op.own_angles_position if call.positions is OWN_ANGLES else call.positions
    if isinstance(geometry := values.get("cache_geometry"), Tensor):
        values |= {"cache_geometry": None, "cache_fingerprint": geometry.shape[1]}
    return [values.get(name) for name in names]


def values_of(op: Op, arguments: tuple[Any, ...]) -> dict[str, Any]:
    """The dispatcher drops trailing arguments that have their default values."""
    names = PARAMETER_NAMES[op.name]
    return {names[place]: argument for place, argument in enumerate(arguments)}


def call_of(op: Op, values: dict[str, Any]) -> Call:
    positions = values["positions"]
    if positions is None and "first_position" in values:
        has_own_angles = op.own_angles_position is not None and values["first_position"] == op.own_angles_position
        positions = OWN_ANGLES if has_own_angles else values["first_position"]
    if positions is OWN_ANGLES and values["cos"] is not None and values["cos"].ndim:
        values = values | {"rotary_dim": 2 * values["cos"].shape[-1]}
    activations = tuple(values.get(name) for name in op.activations)
    return Call(op, values["backend"], activations, positions, values.get("slots"), from_flat(values))


def empty_results(call: Call) -> Any:
    """What a fake kernel returns."""
    return call.op.validate(call).allocate(*call.activations)
