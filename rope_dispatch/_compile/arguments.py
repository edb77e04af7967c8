"""The way between a call and the arguments of its registered op."""

import re
from typing import Any

from torch import Tensor

from .._base.options import flat, from_flat
from .._ops.call import OWN_ANGLES, Call, Op
from .schemas import OWN_ANGLES_POSITIONS, SCHEMAS, SPELLINGS

# A registered op is never in place, and an op that lacks one of the others derives it or has no use for it.
_MAY_BE_LEFT_OUT = "inplace", "inverse", "rotary_offset", "is_axial", "rotary_dim"
_PARAMETER = re.compile(r" (\w+)(?:=\w+)?(?:,|\) ->)")
# By op: what each of its parameters holds, with options under their flat names.
PARAMETER_NAMES = {
    op: tuple(SPELLINGS.get(op, {}).get(name, name) for name in _PARAMETER.findall(schema.partition(" (")[0]))
    for op, schema in SCHEMAS.items()
}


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
        values["first_position"] = OWN_ANGLES_POSITIONS[op.name] if call.positions is OWN_ANGLES else call.positions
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
        has_own_angles = op.name in OWN_ANGLES_POSITIONS and values["first_position"] == OWN_ANGLES_POSITIONS[op.name]
        positions = OWN_ANGLES if has_own_angles else values["first_position"]
    if positions is OWN_ANGLES and values["cos"] is not None and values["cos"].ndim:
        values = values | {"rotary_dim": 2 * values["cos"].shape[-1]}
    activations = tuple(values.get(name) for name in op.activations)
    return Call(op, values["backend"], activations, positions, values.get("slots"), from_flat(values))


def empty_results(call: Call) -> Any:
    """What a fake kernel returns."""
    return call.op.validate(call).allocate(*call.activations)
