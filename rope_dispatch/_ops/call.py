"""An op, a call of it, and what validation makes of the call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.options import Options, changed
from .._base.tracing import needs_grad
from ..backends.base import Outputs
from ..backends.job import ComputedAngles, Norm, Operand, Rotation, Segment, StoredAngles
from .tokens import TokenGrid

# As a call's positions: its cos and sin are each token's own, and no table. `signature.h` knows this value too.
OWN_ANGLES = ...


class Call(NamedTuple):
    """A public call's arguments, before validation."""

    op: "Op"
    order: Any  # of backends
    activations: tuple[Any, ...]  # the op's, and then its `given_outputs` if there is any
    positions: Any
    slots: Any
    options: Options


class Checked(NamedTuple):
    """A valid call."""

    grid: TokenGrid
    operands: dict[str, Operand]  # the activations and the given outputs, by name
    rotation: Rotation | None
    rotary_offset: int
    others: dict[str, Any]  # the indices, the table and the cache, by name
    written: list[str]
    allocate: Callable[..., Outputs]  # makes the outputs from a call's activations; holds no tensor
    segments: Callable[..., list[Segment]]  # from the outputs
    norms: dict[str, Norm]  # by their activation's name
    slots: Operand | None = None
    changed: Sequence[str] = ()  # of an op with a cache: the results that are not simply their inputs
    source_slots: Operand | None = None
    dtype: torch.dtype | None = None  # the job's, unless that is the leading tensor's

    def tensors(self) -> dict[str, Tensor]:
        named = self.others | {name: operand.tensor for name, operand in self.operands.items()}
        for name, norm in self.norms.items():
            named = named | {f"{name}_norm.weight": norm.weight, f"{name}_norm.bias": norm.bias}
        if self.slots is not None and (table := self.slots.page_table) is not None:
            named = named | {"slots": self.slots.tensor, "batch_indices": table.requests.tensor}
            named = named | {"kv_indices": table.pages, "kv_indptr": table.starts}
        return {name: value for name, value in named.items() if isinstance(value, Tensor)}

    def learns_angles(self) -> bool:
        angles = None if self.rotation is None else self.rotation.angles
        return isinstance(angles, StoredAngles) and needs_grad([angles.cos, angles.sin])

    def target(self, name: str) -> str | None:
        """The tensor that the caller gave for an activation's result: its output, or itself in place."""
        return f"{name}_out" if f"{name}_out" in self.written else name if name in self.written else None

    def explicit(self, options: Options) -> Options:
        """The options as a registered op takes them: out of place, with no default left, and each of its own type."""
        changes: dict[str, Any] = {"layout": self.grid.layout, "rotary_offset": self.rotary_offset, "inplace": False}
        if self.rotation is not None:
            angles, changes["axis_masks"] = self.rotation.angles, self.rotation.axis_masks
            if isinstance(angles, ComputedAngles):
                changes |= {"turns": angles.turns, "attention_factor": angles.amplitude}
            else:
                changes |= {"cos": angles.cos, "sin": angles.sin}
        for name, norm in self.norms.items():
            changes |= {f"{name}_eps": norm.eps, f"{name}_weight_offset": norm.weight_offset}
        return changed(options, changes)


class Forward(NamedTuple):
    """What a gradient rule knows of the forward pass."""

    call: Call  # with its layout named, and with only those activations that have a norm
    shapes: list[Any]  # of all the activations
    apply: Callable[[Call], Any]

    def transposed(self, op: "Op", activations: Outputs, rotary_offset: int = 0, norms: Sequence[Any] = ()) -> Any:
        """Runs an op with the forward pass's rotation transposed."""
        call, forward = self.call, self.call.options
        options = Options(forward.table, forward.layout, rotary_offset, not forward.inverse, False, None, *norms)
        return self.apply(Call(op, call.order, activations, call.positions, None, options))


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    activations: tuple[str, ...]
    validate: Callable[[Call], Checked]
    # For each result, the inputs that it depends on. It is sharded as the first, which it overwrites in place.
    results: tuple[tuple[str, ...], ...]

    # The op in `torch.ops.rope_dispatch`. Exported programs hold its schema, so a parameter may only become
    # optional, and `later_parameters` grow at its end.
    # Each parameter is an activation, an option's flat name, or a name in `_compile/arguments.py`.
    parameters: str
    later_parameters: tuple[str, ...] = ()  # each has a default
    spellings: Mapping[str, str] = field(default_factory=dict)  # parameters that name an option in another way
    own_angles_position: int | None = None  # the `first_position` that stands for `OWN_ANGLES`

    given_outputs: tuple[str, ...] = ()  # each is an activation's name and "_out". No registered op has them

    # From the results' gradients to the inputs', by name. An unused result's gradient may be None.
    gradient: Callable[[Forward, Sequence[Tensor | None]], dict[str, Tensor | None]] | None = None
    has_cache: bool = False  # such an op is for inference alone
    # Makes the last result from the activations, if that is a view of one. A registered op may not return a view.
    view_result: Callable[..., Tensor] | None = None
    # For results whose shapes would make the compiler guard on the token count: what it sees in their place,
    # from the results, and the same without memory, from the call.
    compiled_results: tuple[Callable[..., Outputs], Callable[[Call], Outputs]] | None = None
