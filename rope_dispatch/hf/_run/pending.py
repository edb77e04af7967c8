"""Rotations that have not run yet. One may still gain a partner, a norm behind it, or a place for its result."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .deferred import Deferred, Heads, KeptNorm, Normed, NormedSlice, computed, differ_only_along
from .launch import LaunchSpec, narrowed_dtype
from .planes import Planes, padded

Made = TypeVar("Made")


@dataclasses.dataclass(slots=True, eq=False)
class LaunchInputs:
    """All that a launch needs to rotate one tensor."""

    spec: LaunchSpec
    planes: Planes
    argument: Heads  # as the model passed it
    heads: Tensor  # the argument, or what its norm reads
    norm: KeptNorm | None
    out: Tensor | None = None

    def can_share_a_launch(self, other: "LaunchInputs") -> bool:
        ours, theirs, spec = self.heads, other.heads, self.spec
        return (
            self.planes is other.planes
            and type(ours) is type(theirs) is Tensor
            and ours.dtype is theirs.dtype
            and spec == other.spec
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
        piece, spec, planes = self.inputs.argument, self.inputs.spec, self.inputs.planes
        if not piece.is_of_channels:
            if planes[0].ndim == len(spec.layout) or spec.layout[piece.axis] == "b":
                return None
            planes = self._pending.shared(padded, planes, piece.start, piece.whole.shape[piece.axis] - piece.stop)
        spec = spec._replace(dtype=dtype or spec.dtype)
        return self.replaced(spec=spec, planes=planes, argument=piece.whole, heads=piece.whole.heads)

    def transpose(self, first: int, second: int) -> Any:
        shape = list(self.shape)
        shape[first], shape[second] = shape[second], shape[first]
        return Deferred(torch.Size(shape), self.dtype, self.device, lambda: self.value().transpose(first, second))

    def _run(self) -> Tensor:
        first, second = self._pending.take_with_partner(self)
        q, k = first.inputs, None if second is None else second.inputs
        assert q is not None
        k_heads, k_norm, k_out = (None, None, None) if k is None else (k.heads, k.norm, k.out)
        outputs = () if q.out is None and k_out is None else (q.out, k_out)
        results = q.spec.launch(q.planes, q.heads, k_heads, q.norm, k_norm, outputs)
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
    """What waits in one call of an attention method. The references are weak, so they keep no activation alive."""

    def __init__(self) -> None:
        self.rotations: list[weakref.ref[Rotated]] = []
        self._shared: dict[object, tuple[object, Any]] = {}
        self._norms: list[weakref.ref[Normed]] = []

    def shared(self, make: Callable[..., Made], tables: tuple[Any, ...], *options: object) -> Made:
        """`make(*tables, *options)`. Until a launch, k's rotation gets what q's got, so that the two can share it."""
        if (key := (make, *map(id, tables), options)) not in self._shared:
            self._shared[key] = tables, make(*tables, *options)  # holding the tables keeps their ids theirs
        made: Made = self._shared[key][1]
        return made

    def rotate(self, spec: LaunchSpec, planes: Planes, argument: Heads) -> Rotated:
        fused = argument.fusable(spec.layout) if isinstance(argument, Deferred) else None
        if fused is None:
            heads = computed(argument)
            return Rotated(self, LaunchInputs(spec, planes, heads, heads, None))
        if type(argument) is NormedSlice and argument.is_of_channels:
            spec = spec._replace(offset=spec.offset + argument.start)
        if self._norms:
            normed: Any = argument.whole if type(argument) is NormedSlice else argument
            self._norms = [reference for reference in self._norms if reference() is not (normed.origin or normed)]
        return Rotated(self, LaunchInputs(spec, planes, argument, *fused))

    def take_with_partner(self, rotated: Rotated) -> tuple[Rotated, Rotated | None]:
        """A rotation that is about to run, and one that can share its launch, in the order of the model's calls."""
        assert rotated.inputs is not None
        self._shared.clear()  # once nothing waits, the method may write to the tables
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
        self.rotations, self._shared = [], {}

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
