"""Rotations that have not run yet. One may still gain a partner, a norm behind it, or a place for its result."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._norm import HeadNorm
from ._deferred import Deferred, Normed, Part, computed, resized
from ._dtypes import narrowed_dtype
from ._plan import Plan

Source = Tensor | Normed | Part


class Angles(NamedTuple):
    """Tells whether two rotations turn alike."""

    given: tuple[Tensor, Tensor]  # the model's own cos and sin
    reading: object  # what was made of them
    # Gives cos and sin with so many rows before and after them that leave a token as it is.
    padded: Callable[[int, int], tuple[Tensor, Tensor]] | None = None

    def match(self, other: "Angles") -> bool:
        return self.given[0] is other.given[0] and self.given[1] is other.given[1] and self.reading == other.reading


class Rotation(NamedTuple):
    """All that a launch needs for one tensor."""

    launch: Callable[..., tuple[Tensor, Tensor | None]]  # `Rotator.launch`
    plan: Plan
    angles: Angles
    source: Source
    norm_after: HeadNorm | None = None
    out: Tensor | None = None

    @property
    def heads(self) -> Tensor:
        """A norm needs all of a head's channels, even if only some of them rotate."""
        source = self.source
        if isinstance(source, Part):
            heads = source.whole.heads
            return (
                heads if source.is_of_channels else heads.narrow(source.axis, source.start, source.shape[source.axis])
            )
        return source.heads if isinstance(source, Normed) else source

    @property
    def norm(self) -> HeadNorm | None:
        source = self.source.whole if isinstance(self.source, Part) else self.source
        return source.norm if isinstance(source, Normed) else self.norm_after

    def can_share_a_launch(self, other: "Rotation") -> bool:
        if not self.angles.match(other.angles) or self.plan[2:] != other.plan[2:]:
            return False
        ours, theirs, head_axis = self.heads, other.heads, self.plan.layout.index("h")
        return (
            type(ours) is type(theirs) is Tensor
            and ours.dtype == theirs.dtype
            and self.plan.cos.shape == other.plan.cos.shape
            and resized(ours.shape, head_axis, 0) == resized(theirs.shape, head_axis, 0)
        )


class Rotated(Deferred):
    """The result of `rotation`, which is None once that has run."""

    __slots__ = ("_pending", "rotation")

    def __init__(self, pending: "Pending", rotation: Rotation) -> None:
        source, plan = rotation.source, rotation.plan
        dtype = narrowed_dtype(plan.dtype, source.device) if plan.keep_dtype else plan.dtype
        super().__init__(source.shape, dtype, source.device, None)
        self._pending = pending
        self.rotation: Rotation | None = rotation
        pending.rotations.append(weakref.ref(self))

    def replaced(self, **changes: Any) -> "Rotated":
        """Another rotation takes this one's place. `_result_flow` has shown that nothing reads this one later."""
        assert self.rotation is not None
        self._pending.rotations = [it for it in self._pending.rotations if it() is not self]
        return Rotated(self._pending, self.rotation._replace(**changes))

    def with_norm_after(self, norm: HeadNorm, dtype: torch.dtype) -> "Rotated":
        assert self.rotation is not None
        after = dataclasses.replace(norm, after_rotation=True)
        return self.replaced(norm_after=after, plan=self.rotation.plan._replace(dtype=dtype))

    def of_the_whole(self, dtype: torch.dtype | None = None) -> "Rotated | None":
        """For the rotation of a `Part`: the norm's whole result, with that part rotated. None if we cannot do that."""
        assert self.rotation is not None
        part, plan, angles = self.rotation.source, self.rotation.plan, self.rotation.angles
        assert isinstance(part, Part)
        if not part.is_of_channels:
            if angles.padded is None or plan.layout[part.axis] == "b":
                return None
            rows = part.start, part.whole.shape[part.axis] - part.stop
            cos, sin = angles.padded(*rows)
            plan, angles = plan._replace(cos=cos, sin=sin), angles._replace(reading=(angles.reading, rows))
        return self.replaced(source=part.whole, plan=plan._replace(dtype=dtype or plan.dtype), angles=angles)

    def transpose(self, first: int, second: int) -> Any:
        shape = list(self.shape)
        shape[first], shape[second] = shape[second], shape[first]
        return Deferred(shape, self.dtype, self.device, lambda: self.value().transpose(first, second))

    def _run(self) -> Tensor:
        group = self._pending.launched_with(self)
        q, k = [*(it.rotation for it in group), None][:2]
        assert q is not None
        if k is None:
            results = q.launch(q.plan, q.heads, None, q.norm, None, q.out)
        else:
            results = q.launch(q.plan, q.heads, k.heads, q.norm, k.norm, q.out, k.out)
        for member, result in zip(group, results, strict=False):
            assert result is not None
            member._finish(result)
        assert self._value is not None
        return self._value

    def _finish(self, result: Tensor) -> None:
        assert self.rotation is not None
        if isinstance(part := self.rotation.source, Part) and part.is_of_channels:
            result = result[..., part.start : part.stop].contiguous()
        self._value, self.rotation = result if result.dtype == self.dtype else result.to(self.dtype), None


class Pending:
    """What waits in one call of an attention method. The references are weak, so they keep no activation alive."""

    def __init__(self) -> None:
        self.rotations: list[weakref.ref[Rotated]] = []
        self._norms: list[weakref.ref[Normed]] = []

    def rotate(self, launch: Callable[..., Any], plan: Plan, angles: Angles, source: Source) -> Rotated:
        if not isinstance(source, Tensor) and not source.fits(plan.layout):
            source = source.value()
        elif isinstance(source, Part) and source.is_of_channels:
            plan = plan._replace(offset=plan.offset + source.start)
        if self._norms and not isinstance(source, Tensor):
            root = (source.whole if isinstance(source, Part) else source).root
            self._norms = [it for it in self._norms if it() is not root]
        return Rotated(self, Rotation(launch, plan, angles, source))

    def launched_with(self, rotated: Rotated) -> list[Rotated]:
        """It and a partner, if it has one, in the order of the model's calls."""
        assert rotated.rotation is not None
        waiting = [it for reference in self.rotations if (it := reference()) is not None and it.rotation is not None]
        for other in waiting:
            if other is not rotated and other.rotation and rotated.rotation.can_share_a_launch(other.rotation):
                return [other, rotated] if rotated in waiting[waiting.index(other) :] else [rotated, other]
        return [rotated]

    def settle(self) -> None:
        """Runs the rotations, before a statement that could change their inputs or the mode that they run in."""
        if self.rotations:
            for reference in self.rotations:
                computed(reference())
            self.rotations = []

    def settle_norms(self) -> None:
        """Runs the watched norms that no rotation has taken, before a statement that could change their inputs."""
        for reference in self._norms:
            computed(reference())

    def now(self, rotated: Any) -> Any:
        return tuple([computed(it) for it in rotated]) if type(rotated) is tuple else computed(rotated)

    def watch(self, normed: Any) -> Any:
        """Notes a norm whose input the method might overwrite."""
        if isinstance(normed, Normed):
            self._norms.append(weakref.ref(normed))
        return normed

    def assign(self, target: Any, index: tuple[Any, ...], rotated: Any) -> Any:
        """`target` after `target[index] = rotated`, which is the rotation of `target[index]`."""
        part = rotated.rotation.source if isinstance(rotated, Rotated) and rotated.rotation else None
        if isinstance(part, Part) and part.whole is target and (whole := rotated.of_the_whole(target.dtype)):
            return whole
        self.settle()
        self.settle_norms()
        target = computed(target)
        target[index] = computed(rotated)
        return target
