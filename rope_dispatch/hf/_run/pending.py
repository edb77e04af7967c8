"""Rotations that have not run yet. One may still gain a partner, a norm behind it, or a place for its result."""

import dataclasses
import weakref
from typing import Any

import torch
from torch import Tensor

from .deferred import Deferred, Heads, KeptNorm, Normed, NormedSlice, computed, differ_only_along
from .launch import LaunchSpec, narrowed_dtype
from .packed_tables import PackedTables, Planes


@dataclasses.dataclass(slots=True, eq=False)
class LaunchInputs:
    """All that a launch needs to rotate one tensor."""

    spec: LaunchSpec
    tables: Planes  # what the spec's cos and sin are views of
    packed: PackedTables | None  # the owner of `tables`, if they are its whole planes
    argument: Heads  # as the model passed it
    heads: Tensor  # the argument, or what its norm reads
    norm: KeptNorm | None
    out: Tensor | None = None

    def can_share_a_launch(self, other: "LaunchInputs") -> bool:
        if self.tables[0] is not other.tables[0] or self.tables[1] is not other.tables[1]:
            return False
        ours, theirs, spec = self.heads, other.heads, self.spec
        return (
            type(ours) is type(theirs) is Tensor
            and ours.dtype is theirs.dtype
            and (spec is other.spec or (spec[2:] == other.spec[2:] and spec.cos.shape == other.spec.cos.shape))
            and differ_only_along(spec.layout.index("h"), ours.shape, theirs.shape)
        )


class Rotated(Deferred):
    """The result of a rotation. `inputs` is None once that has run."""

    __slots__ = ("_pending", "inputs")

    def __init__(self, pending: "Pending", inputs: LaunchInputs) -> None:
        argument, spec = inputs.argument, inputs.spec
        dtype = narrowed_dtype(spec.dtype, argument.device) if spec.keep_dtype else spec.dtype
        super().__init__(argument.shape, dtype, argument.device, None)
        self._pending = pending
        self.inputs: LaunchInputs | None = inputs
        pending.rotations.append(weakref.ref(self))

    def replaced(self, **changes: Any) -> "Rotated":
        """Another rotation takes this one's place. `result_flow` has shown that nothing reads this one later."""
        assert self.inputs is not None
        self._pending.rotations = [reference for reference in self._pending.rotations if reference() is not self]
        return Rotated(self._pending, dataclasses.replace(self.inputs, **changes))

    def of_the_whole(self, dtype: torch.dtype | None = None) -> "Rotated | None":
        """For a rotated `NormedSlice`: the norm's whole result, with that slice rotated. None if no launch makes it."""
        assert self.inputs is not None and isinstance(self.inputs.argument, NormedSlice)
        piece, spec, tables = self.inputs.argument, self.inputs.spec, self.inputs.tables
        if not piece.is_of_channels:
            if self.inputs.packed is None or spec.layout[piece.axis] == "b":
                return None
            tables = self.inputs.packed.padded(piece.start, piece.whole.shape[piece.axis] - piece.stop)
            spec = spec._replace(cos=tables[0], sin=tables[1])
        spec = spec._replace(dtype=dtype or spec.dtype)
        return self.replaced(spec=spec, tables=tables, argument=piece.whole, heads=piece.whole.heads)

    def transpose(self, first: int, second: int) -> Any:
        shape = list(self.shape)
        shape[first], shape[second] = shape[second], shape[first]
        return Deferred(torch.Size(shape), self.dtype, self.device, lambda: self.value().transpose(first, second))

    def _run(self) -> Tensor:
        first, second = self._pending.take_with_partner(self)
        q, k = first.inputs, None if second is None else second.inputs
        assert q is not None
        k_heads, k_norm, k_out = (None, None, None) if k is None else (k.heads, k.norm, k.out)
        results = q.spec.launch(q.heads, k_heads, q.norm, k_norm, q.out, k_out)
        first._finish(results[0])
        if second is not None:
            second._finish(results[1])
        assert self._value is not None
        return self._value

    def _finish(self, result: Any) -> None:
        assert self.inputs is not None
        if type(piece := self.inputs.argument) is NormedSlice and piece.is_of_channels:
            result = result[..., piece.start : piece.stop].contiguous()
        self._value, self.inputs = result if result.dtype is self.dtype else result.to(self.dtype), None


class Pending:
    """What waits in one call of an attention method. The references are weak, so they keep no activation alive.

    Attributes:
        packed: The tables of the waiting rotations, so that k's call need not look for those that q's has found.
    """

    def __init__(self) -> None:
        self.rotations: list[weakref.ref[Rotated]] = []
        self.packed: dict[object, tuple[Planes, PackedTables]] = {}
        self._norms: list[weakref.ref[Normed]] = []

    def rotate(self, spec: LaunchSpec, tables: Planes, argument: Heads, packed: PackedTables | None = None) -> Rotated:
        fused = argument.fusable(spec.layout) if isinstance(argument, Deferred) else None
        if fused is None:
            heads = computed(argument)
            return Rotated(self, LaunchInputs(spec, tables, packed, heads, heads, None))
        if type(argument) is NormedSlice and argument.is_of_channels:
            spec = spec._replace(offset=spec.offset + argument.start)
        if self._norms:
            normed: Any = argument.whole if type(argument) is NormedSlice else argument
            self._norms = [reference for reference in self._norms if reference() is not (normed.origin or normed)]
        return Rotated(self, LaunchInputs(spec, tables, packed, argument, *fused))

    def take_with_partner(self, rotated: Rotated) -> tuple[Rotated, Rotated | None]:
        """A rotation that is about to run, and one that can share its launch, in the order of the model's calls."""
        assert rotated.inputs is not None
        self.packed.clear()  # once nothing waits, the method may write to the tables
        is_earlier = True
        for reference in self.rotations:
            if (other := reference()) is rotated:
                is_earlier = False
            elif other is not None and other.inputs is not None and rotated.inputs.can_share_a_launch(other.inputs):
                return (other, rotated) if is_earlier else (rotated, other)
        return rotated, None

    def settle(self) -> None:
        """Runs the rotations, before a statement that could change their inputs or the mode that they run in."""
        for reference in self.rotations:
            computed(reference())
        self.rotations, self.packed = [], {}

    def settle_norms(self) -> None:
        """Runs the watched norms that no rotation has taken, before a statement that could change their inputs."""
        for reference in self._norms:
            computed(reference())

    def now(self, rotated: Any) -> Any:
        return tuple([computed(heads) for heads in rotated]) if type(rotated) is tuple else computed(rotated)

    def watch(self, normed: Any) -> Any:
        """Notes a norm whose input the method might overwrite."""
        if isinstance(normed, Normed):
            self._norms.append(weakref.ref(normed))
        return normed

    def assign(self, target: Any, index: tuple[Any, ...], rotated: Any) -> Any:
        """`target` after `target[index] = rotated`, which is the rotation of `target[index]`."""
        piece = inputs.argument if (inputs := inputs_of(rotated)) else None
        if type(piece) is NormedSlice and piece.whole is target and (whole := rotated.of_the_whole(target.dtype)):
            return whole
        self.settle()
        self.settle_norms()
        target = computed(target)
        target[index] = computed(rotated)
        return target


def inputs_of(value: object) -> LaunchInputs | None:
    """None unless the value is the result of a rotation that still waits."""
    return value.inputs if type(value) is Rotated else None
