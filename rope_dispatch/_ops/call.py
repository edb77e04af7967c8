"""An op, a call of it, and what validation makes of the call."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.options import FIRST_OPTION_BY_TOKEN, Options, changed
from .._base.tracing import needs_grad
from ..backends.base import Backend, Outputs
from ..backends.job import ComputedAngles, Job, Norm, Operand, Rotation, Segment, StoredAngles
from .tokens import TokenGrid

# As a call's positions: its cos and sin are each token's own, and no table. `signature.h` knows this value too.
OWN_ANGLES = ...
# Runs a call from the members of its `CallKey`.
Apply = Callable[["Op", Any, tuple[Any, ...], Any, Any, tuple[Any, ...]], Any]


class Call(NamedTuple):
    """A public call's arguments, before validation."""

    op: "Op"
    order: Any  # of backends
    activations: tuple[Any, ...]  # the op's, and then its `given_outputs` if there is any
    positions: Any
    slots: Any
    options: Options
    explains: bool = False  # it returns the choice of backend, and runs nothing
    # An observer's list, whose last entry is this call's. If it is launched as it is, and may be replayed, that entry
    # becomes its backend and its jobs.
    launches: list[tuple[Backend, tuple[Job, ...]] | None] | None = None


class Checked(NamedTuple):
    """A valid call."""

    grid: TokenGrid
    operands: dict[str, Operand]  # the activations and the given outputs, by name
    rotation: Rotation | None
    rotary_offset: int
    others: dict[str, Any]  # the indices, the table and the cache, by name
    written: list[str]
    allocate: Callable[..., Outputs]  # as in `Prepared`
    segments: Callable[..., list[Segment]]  # of its one job, from the outputs
    norms: dict[str, Norm]  # by their activation's name
    slots: Operand | None = None
    changed: Sequence[str] = ()  # of an op with a cache: the results that are not simply their inputs
    source_slots: Operand | None = None
    dtype: torch.dtype | None = None  # the job's, unless that is the leading tensor's
    jobs: Callable[..., list[Job]] | None = None  # in place of `segments`, for a call that needs several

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
            changes |= {f"{name}_eps": norm.eps, f"{name}_weight_offset": norm.weight_offset, f"{name}_channels": None}
        return changed(options, changes)


class Forward(NamedTuple):
    """What a gradient rule knows of the forward pass."""

    order: Any
    table: Any  # the fields of a `TableGroup`
    positions: Any
    layout: str
    rotary_offset: int
    inverse: bool
    norms: Sequence[Any]  # the fields of q's `NormGroup` and of k's, or None
    normed: Sequence[Tensor | None]  # q and k, where they have a norm
    shapes: Sequence[Any]  # of all the activations
    learned: Container[str]  # the flat names of the norms' parameters that need a gradient
    apply: Apply
    q_factor: Tensor | None = None

    def transposed(
        self, op: "Op", activations: Outputs, rotary_offset: int = 0, norms: Sequence[Any] = (), has_q: bool = False
    ) -> Any:
        """Runs an op with the forward pass's rotation transposed. `has_q` says that the op's q is that pass's."""
        options = self.table, self.layout, rotary_offset, not self.inverse, False, None, *norms
        if has_q and self.q_factor is not None:
            options = *options, *[None] * (FIRST_OPTION_BY_TOKEN - len(options)), self.q_factor
        return self.apply(op, self.order, activations, self.positions, None, options)


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    activations: tuple[str, ...]
    validate: Callable[[Call], Checked]
    # For each result, the inputs that it depends on. A result takes its first input's sharding, and with `inplace` its
    # memory.
    results: tuple[tuple[str, ...], ...] = ()
    given_outputs: tuple[str, ...] = ()  # each is an activation's name and "_out". No registered op has them
    # Looks at the tensors' values, which validation may not. Returns whether like calls may go without that.
    check_values: Callable[[Call, Checked], bool] | None = None

    is_inference: bool = False  # it refuses to be differentiated
    # From the results' gradients to the inputs', by name. An unused result's gradient may be None.
    gradient: Callable[[Forward, Sequence[Tensor | None]], dict[str, Tensor | None]] | None = None
    # Makes the last result from the activations, if that is a view of one. A registered op may not return a view.
    view_result: Callable[..., Tensor] | None = None
