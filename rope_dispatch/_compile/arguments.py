"""The way between a call and the arguments of its registered op."""

import re
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from .._base.options import Options, TableGroup, flat, from_flat, named
from .._ops import run as executor
from .._ops.call import OWN_ANGLES, Call, Op
from ..backends.base import CallKey
from .schemas import OWN_ANGLES_POSITIONS, SCHEMAS, SPELLINGS

# An op that lacks one of these derives it or has no use for it.
_MAY_BE_LEFT_OUT = "inplace", "inverse", "rotary_offset", "is_axial", "rotary_dim"
_ROTARY_DIM = TableGroup._fields.index("rotary_dim")
_PARAMETER = re.compile(r" (\w+)(?:=\w+)?(?:,|\) ->)")
# By op: what each of its parameters holds, with options under their flat names.
PARAMETER_NAMES = {
    op: tuple(SPELLINGS.get(op, {}).get(name, name) for name in _PARAMETER.findall(schema.partition(" (")[0]))
    for op, schema in SCHEMAS.items()
}


def arguments_of(call: Call, names: Sequence[str] = ()) -> list[Any]:
    """For a call whose options are `Checked.explicit`, and whose positions are not None if it has a table."""
    op, values, names = call.op, flat(call.options), names or PARAMETER_NAMES[call.op.name]
    for name in values:
        if name not in names and name not in _MAY_BE_LEFT_OUT:
            raise NotImplementedError(f"torch.ops.rope_dispatch.{op.name} has no parameter for {name}")
    for place, activation in enumerate(call.activations):
        values[(*op.activations, *op.given_outputs)[place]] = activation
    values |= {"slots": call.slots, "backend": call.order, "first_position": 0, "cache_fingerprint": 0}
    if isinstance(call.positions, Tensor):
        values["positions"] = call.positions
    else:
        values["first_position"] = OWN_ANGLES_POSITIONS[op.name] if call.positions is OWN_ANGLES else call.positions
    if isinstance(geometry := values.get("cache_geometry"), Tensor):
        values |= {"cache_geometry": None, "cache_fingerprint": geometry.shape[1]}
    return [values.get(name) for name in names]


class Reader:
    """The inverse of `arguments_of`. It runs whenever a graph does, so it finds each argument's place beforehand."""

    def __init__(self, op: Op, names: Sequence[str] = (), for_dynamo: bool = False) -> None:
        names, defaults = names or PARAMETER_NAMES[op.name], Options._field_defaults
        # The dispatcher drops trailing defaults. Behind those come the options that the op lacks, and a last None.
        self._padding = *[None] * len(names), *defaults.values(), None
        places = {name: len(names) + place for place, name in enumerate(defaults)}
        places |= {name: place for place, name in enumerate(names)}

        def getter(wanted: Sequence[Any]) -> Callable[[Sequence[Any]], Any]:
            found = [places.get(name, -1) for name in wanted]
            if for_dynamo or len(found) == 1:
                return lambda values: tuple([values[place] for place in found])
            return itemgetter(*found)

        self._op, self._own_angles = op, OWN_ANGLES_POSITIONS.get(op.name)
        self._members = getter(("backend", "positions", "first_position", "slots"))
        self._activations = getter([*op.activations, *(name for name in op.given_outputs if name in names)])
        self._options, self._groups = getter(Options._fields), []
        of_names: tuple[Any, ...] = from_flat({name: name for name in names})
        for field, group in enumerate(of_names):
            if isinstance(group, tuple):
                keys = [places[name] for name in filter(None, group) if from_flat({name: name})[field]]
                self._groups.append((field, keys[0], keys[-1], getter(group)))

    def key(self, arguments: tuple[Any, ...]) -> CallKey:
        values = arguments + self._padding[len(arguments) :]
        order, positions, first_position, slots = self._members(values)
        options = [*self._options(values)]
        for field, first_key, last_key, members in self._groups:  # one of two members shows that a group is there
            if values[first_key] is not None or values[last_key] is not None:
                options[field] = members(values)
        if positions is None:
            positions = first_position
            if self._own_angles is not None and first_position == self._own_angles:
                positions, table = OWN_ANGLES, options[0]
                if table is not None and table[0] is not None and table[0].ndim:
                    options[0] = *table[:_ROTARY_DIM], 2 * table[0].shape[-1], *table[_ROTARY_DIM + 1 :]
        return self._op, order, self._activations(values), positions, slots, tuple(options)


def call_of(key: CallKey) -> Call:
    op, order, activations, positions, slots, options = key
    return Call(op, order, activations, positions, slots, named(options))


def launched(key: CallKey) -> Any:
    """What a kernel returns."""
    if not torch.is_grad_enabled():  # as in a compiled graph, which is spared the context's time
        return executor.run(*key)
    with torch.no_grad():
        return executor.run(*key)


def empty_results(key: CallKey) -> Any:
    """What a fake kernel returns."""
    return key[0].validate(call_of(key)).allocate(*key[2])
