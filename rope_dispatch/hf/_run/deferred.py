"""The result of a norm that has not run yet. A rotation can run the norm in its own launch."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._norm import HeadNorm, norm_group
from .record import note_unfused

_COMPUTED = "a norm's result was needed before the rotation, or in a shape or dtype that its launch cannot make"


class KeptNorm(HeadNorm):
    """A norm module's `HeadNorm`, which lasts from call to call, as do the two that derive from it."""

    @functools.cached_property
    def group(self) -> tuple[Any, ...] | None:
        return norm_group("norm", self)

    @functools.cached_property
    def over_all_heads(self) -> "KeptNorm":
        return dataclasses.replace(self, across_heads=True)

    @functools.cached_property
    def behind_rotation(self) -> "KeptNorm":
        return dataclasses.replace(self, after_rotation=True)


class Deferred:
    """Stands for a tensor. It has just the members that a rewritten method may use without computing it."""

    __slots__ = ("__weakref__", "_compute", "_grad_mode", "_value", "device", "dtype", "shape")

    def __init__(
        self, shape: torch.Size, dtype: torch.dtype, device: torch.device, compute: Callable[[], Tensor] | None
    ) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        self._compute, self._grad_mode = compute, torch.is_grad_enabled()
        self._value: Tensor | None = None

    def value(self) -> Tensor:
        if self._value is None:
            if self._grad_mode == torch.is_grad_enabled():
                self._value = self._run()
            else:  # the method has entered or left `no_grad` since
                with torch.set_grad_enabled(self._grad_mode):
                    self._value = self._run()
            self._compute = None  # frees the inputs
        return self._value

    def _run(self) -> Tensor:
        assert self._compute is not None
        return self._compute()

    def fusable(self, layout: str) -> tuple[Tensor, KeptNorm] | None:
        """The heads and the norm that make this value, if a rotation that takes them in `layout` can run the norm."""
        return None

    @property
    def is_waiting(self) -> bool:
        return self._value is None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def transpose(self, first: int, second: int) -> Any:
        return self.value().transpose(first, second)

    def _reshaped(self, method: str, *args: Any) -> Any:
        return getattr(self.value(), method)(*args)

    def view(self, *args: Any) -> Any:
        # Our results have their inputs' strides, where the model's own may be contiguous, so a view could fail.
        return self.value().view(*args) if not args or isinstance(args[0], torch.dtype) else self.reshape(*args)

    def reshape(self, *args: Any) -> Any:
        return self._reshaped("reshape", *args)

    def unflatten(self, *args: Any) -> Any:
        return self._reshaped("unflatten", *args)

    def to(self, *target: Any, **options: Any) -> Any:
        match (*target, *options.values()) if options.keys() <= {"dtype"} else ():
            case (torch.dtype() as dtype,):
                return self._cast(dtype)
            case (Tensor() | Deferred() as other,):
                return self.to(other.device, other.dtype)
            case (torch.device() as device, torch.dtype() as dtype) if device == self.device:
                return self._cast(dtype)
        return self.value().to(*map(computed, target), **options)

    def _cast(self, dtype: torch.dtype) -> Any:
        return self if dtype is self.dtype else self.value().to(dtype)

    def __getitem__(self, index: tuple[Any, ...]) -> Any:
        return self.value()[index]


Heads = Tensor | Deferred
HEADS = Deferred, Tensor  # `isinstance` is three times as fast with a tuple


class Normed(Deferred):
    """What `norm` makes of `heads`.

    Attributes:
        head_axis: The axis that the norm takes for the heads, if it has weights for each or spans them all.
        origin: The result as the norm returned it, if this is a view or a cast of that.
    """

    __slots__ = ("head_axis", "heads", "norm", "origin")

    def __init__(
        self,
        heads: Tensor,
        norm: KeptNorm,
        head_axis: int | None,
        dtype: torch.dtype,
        compute: Callable[[], Tensor],
        base: "Normed | None" = None,
    ) -> None:
        # Each layer makes two or more of these in a step, so this does without the base's constructor.
        self.shape, self.dtype, self.device = heads.shape, dtype, heads.device
        self._compute, self._grad_mode, self._value = compute, torch.is_grad_enabled(), None
        self.heads, self.norm, self.head_axis = heads, norm, head_axis
        self.origin: Normed | None = base and (base.origin or base)

    @property
    def is_waiting(self) -> bool:
        return (self.origin or self)._value is None

    def _run(self) -> Tensor:
        note_unfused(_COMPUTED)
        return super()._run()

    def fusable(self, layout: str) -> tuple[Tensor, KeptNorm] | None:
        if (self.origin or self)._value is None and (self.head_axis is None or layout[self.head_axis] == "h"):
            return self.heads, self.norm
        return None

    def transpose(self, first: int, second: int) -> Any:
        if len(self.shape) - 1 <= (first if first > second else second):
            return super().transpose(first, second)
        axis = second if self.head_axis == first else first if self.head_axis == second else self.head_axis
        heads = self.heads.transpose(first, second)
        return Normed(heads, self.norm, axis, self.dtype, lambda: self.value().transpose(first, second), self)

    def _reshaped(self, method: str, *args: Any) -> Any:
        """The norm still waits if each row stays whole, or is split into heads, which makes it a norm across them."""
        heads = getattr(self.heads, method)(*args)
        norm, old, new = self.norm, self.shape, heads.shape
        if self.head_axis is None and new[-1:] == old[-1:]:
            axis = None
        elif self.head_axis is None and len(new) > 2 and new[-2] * new[-1] == old[-1]:
            norm, axis = norm.over_all_heads, len(new) - 2
        elif self.head_axis == len(old) - 2 and new[-2:] == old[-2:]:
            axis = len(new) - 2
        else:
            return super()._reshaped(method, *args)
        return Normed(heads, norm, axis, self.dtype, lambda: getattr(self.value(), method)(*args), self)

    def _cast(self, dtype: torch.dtype) -> Any:
        """Models cast the result back to the input's dtype, since autocast may have widened it."""
        # A launch casts before the norm. That costs an RMSNorm only one rounding, where the dtype has fp32's range.
        may_come_first = dtype is self.heads.dtype or (dtype is torch.bfloat16 and not self.norm.centered)
        if dtype is self.dtype or not may_come_first:
            return super()._cast(dtype)
        return Normed(self.heads, self.norm, self.head_axis, dtype, lambda: self.value().to(dtype), self)

    def __getitem__(self, index: tuple[Any, ...]) -> Any:
        first_axis, slices = (self.ndim - len(index) + 1, index[1:]) if index[0] is ... else (0, index)
        cuts = [(axis, cut) for axis, cut in enumerate(slices, first_axis) if cut != slice(None)]
        if len(cuts) != 1 or len(slices) > self.ndim or cuts[0][1].step is not None:
            return super().__getitem__(index)
        ((axis, cut),) = cuts
        start, stop, _ = cut.indices(self.shape[axis])
        return NormedSlice(self, axis, start, max(start, stop))


class NormedSlice(Deferred):
    """A run of the tokens or channels of a norm's result."""

    __slots__ = ("axis", "is_of_channels", "start", "stop", "whole")

    def __init__(self, whole: Normed, axis: int, start: int, stop: int) -> None:
        shape = resized(whole.shape, axis, stop - start)
        super().__init__(shape, whole.dtype, whole.device, lambda: whole.value().narrow(axis, start, stop - start))
        self.whole, self.axis, self.start, self.stop = whole, axis, start, stop
        self.is_of_channels = axis == len(shape) - 1

    def fusable(self, layout: str) -> tuple[Tensor, KeptNorm] | None:
        whole = None if layout[self.axis] == "h" else self.whole.fusable(layout)
        if whole is None or self.is_of_channels:  # a norm needs all of a head's channels
            return whole
        return whole[0].narrow(self.axis, self.start, self.stop - self.start), whole[1]


class Joined(Deferred):
    """Streams of tokens, such as text and image, that each have a norm of their own."""

    __slots__ = ("dim", "streams")

    def __init__(self, streams: Sequence[Normed], dim: int, shape: torch.Size) -> None:
        super().__init__(shape, streams[0].dtype, streams[0].device, lambda: cat_now(streams, dim))
        self.streams, self.dim = streams, dim


def computed(value: Any) -> Any:
    return value.value() if isinstance(value, Deferred) else value


def cat_now(parts: Sequence[Any], dim: int) -> Tensor:
    return torch.cat([computed(part) for part in parts], dim)


def resized(shape: Sequence[int], axis: int, size: int) -> torch.Size:
    sizes = list(shape)
    sizes[axis] = size
    return torch.Size(sizes)


def differ_only_along(axis: int, shape: torch.Size, other: torch.Size) -> bool:
    return shape == other or (len(shape) == len(other) and resized(shape, axis, other[axis]) == other)
