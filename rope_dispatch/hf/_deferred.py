"""The result of a norm that has not run yet. A rotation can run it in its own launch."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._norm import HeadNorm


class Deferred:
    """Stands for a tensor. It has just what `_syntax` lets a method do with one that is not computed yet."""

    __slots__ = ("__weakref__", "_compute", "_records", "_value", "device", "dtype", "shape")

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device, compute: Callable[[], Tensor] | None
    ) -> None:
        self.shape = shape if isinstance(shape, torch.Size) else torch.Size(shape)
        self.dtype, self.device, self._compute = dtype, device, compute
        self._records = torch.is_grad_enabled()
        self._value: Tensor | None = None

    def value(self) -> Tensor:
        if self._value is None:
            if self._records == torch.is_grad_enabled():
                self._value = self._run()
            else:  # the method has entered or left `no_grad` since
                with torch.set_grad_enabled(self._records):
                    self._value = self._run()
            self._compute = None  # frees the inputs
        return self._value

    def _run(self) -> Tensor:
        assert self._compute is not None
        return self._compute()

    @property
    def is_waiting(self) -> bool:
        return self._value is None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def transpose(self, first: int, second: int) -> Any:
        return self.value().transpose(first, second)

    def reshaped(self, method: str, *args: Any) -> Any:
        """`view`, `reshape` or `unflatten`."""
        # Our results have their inputs' strides, where the model's own may be contiguous.
        if method == "view" and args and not isinstance(args[0], torch.dtype):
            method = "reshape"
        return getattr(self.value(), method)(*args)

    def view(self, *args: Any) -> Any:
        return self.reshaped("view", *args)

    def reshape(self, *args: Any) -> Any:
        return self.reshaped("reshape", *args)

    def unflatten(self, *args: Any) -> Any:
        return self.reshaped("unflatten", *args)

    def to(self, dtype: Any) -> Any:
        return self.value().to(dtype)

    def __getitem__(self, index: tuple[Any, ...]) -> Any:
        return self.value()[index]


class Normed(Deferred):
    """What `norm` makes of `heads`.

    Attributes:
        head_axis: The axis that the norm takes for the heads, if it has weights for each or spans them all.
    """

    __slots__ = ("_base", "head_axis", "heads", "norm")

    def __init__(
        self,
        heads: Tensor,
        norm: HeadNorm,
        head_axis: int | None,
        dtype: torch.dtype,
        compute: Callable[[], Tensor],
        base: "Normed | None" = None,
    ) -> None:
        # A decoding step makes four of these in each layer, so this does without the base's constructor.
        self.shape, self.dtype, self.device = heads.shape, dtype, heads.device
        self._compute, self._records, self._value = compute, torch.is_grad_enabled(), None
        self.heads, self.norm, self.head_axis, self._base = heads, norm, head_axis, base

    @property
    def is_waiting(self) -> bool:
        return self._value is None and (self._base is None or self._base.is_waiting)

    @property
    def root(self) -> "Normed":
        """The result as the norm returned it."""
        return self if self._base is None else self._base.root

    def fits(self, layout: str) -> bool:
        """Whether a rotation that takes `heads` in this layout can run the norm."""
        return self.is_waiting and (self.head_axis is None or layout[self.head_axis] == "h")

    def transpose(self, first: int, second: int) -> Any:
        if max(first, second) >= len(self.shape) - 1:
            return super().transpose(first, second)
        axis = second if self.head_axis == first else first if self.head_axis == second else self.head_axis
        heads = self.heads.transpose(first, second)
        return Normed(heads, self.norm, axis, self.dtype, lambda: self.value().transpose(first, second), self)

    def reshaped(self, method: str, *args: Any) -> Any:
        """The norm still waits if each row stays whole, or is split into heads, which makes it a norm across them."""
        if not args or isinstance(args[0], torch.dtype):
            return super().reshaped(method, *args)
        # The norm's input may have strides that its result would not have, so `view` could fail on it.
        heads = self.heads.unflatten(*args) if method == "unflatten" else self.heads.reshape(*args)
        norm, old, new = self.norm, self.shape, heads.shape
        if self.head_axis is None and new[-1:] == old[-1:]:
            axis = None
        elif self.head_axis is None and len(new) > 2 and new[-2] * new[-1] == old[-1]:
            norm, axis = dataclasses.replace(norm, across_heads=True), len(new) - 2
        elif self.head_axis == len(old) - 2 and new[-2:] == old[-2:]:
            axis = len(new) - 2
        else:
            return super().reshaped(method, *args)
        return Normed(heads, norm, axis, self.dtype, lambda: getattr(self.value(), method)(*args), self)

    def to(self, dtype: Any) -> Any:
        """Models cast the result back to the input's dtype, since autocast may have widened it."""
        if dtype is not self.heads.dtype:
            return self if dtype is self.dtype else super().to(dtype)
        return Normed(self.heads, self.norm, self.head_axis, dtype, lambda: self.value().to(dtype), self)

    def __getitem__(self, index: tuple[Any, ...]) -> Any:
        first_axis, slices = (self.ndim - len(index) + 1, index[1:]) if index[0] is ... else (0, index)
        cuts = [(axis, it) for axis, it in enumerate(slices, first_axis) if not _is_everything(it)]
        if len(cuts) != 1 or len(slices) > self.ndim or cuts[0][1].step is not None:
            return super().__getitem__(index)
        ((axis, cut),) = cuts
        start, stop, _ = cut.indices(self.shape[axis])
        return Part(self, axis, start, max(start, stop))


class Part(Deferred):
    """A run of the tokens or channels of a norm's result."""

    __slots__ = ("axis", "start", "stop", "whole")

    def __init__(self, whole: Normed, axis: int, start: int, stop: int) -> None:
        shape = resized(whole.shape, axis, stop - start)
        super().__init__(shape, whole.dtype, whole.device, lambda: whole.value().narrow(axis, start, stop - start))
        self.whole, self.axis, self.start, self.stop = whole, axis, start, stop

    @property
    def is_of_channels(self) -> bool:
        return self.axis == self.ndim - 1

    def fits(self, layout: str) -> bool:
        return layout[self.axis] != "h" and self.whole.fits(layout)


class Joined(Deferred):
    """Streams of tokens, such as text and image, that each have a norm of their own."""

    __slots__ = ("dim", "parts")

    def __init__(self, parts: Sequence[Normed], dim: int) -> None:
        shape = resized(parts[0].shape, dim, sum(part.shape[dim] for part in parts))
        super().__init__(shape, parts[0].dtype, parts[0].device, lambda: torch.cat([it.value() for it in parts], dim))
        self.parts, self.dim = parts, dim


def computed(value: Any) -> Any:
    return value.value() if isinstance(value, Deferred) else value


def resized(shape: Sequence[int], axis: int, size: int) -> list[int]:
    return [*shape[:axis], size, *shape[axis + 1 :]]


def _is_everything(cut: slice) -> bool:
    return cut.start is None and cut.stop is None and cut.step is None
