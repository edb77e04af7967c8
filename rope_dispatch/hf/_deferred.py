"""The result of a norm that has not run yet. A rotation can run it in its own launch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._norm import HeadNorm


class Deferred:
    """Stands for a tensor. It has just what `_syntax` lets a method do with one before the rotation."""

    __slots__ = ("_compute", "_value", "dtype")

    def __init__(self, dtype: torch.dtype, compute: Callable[[], Tensor]) -> None:
        self.dtype, self._compute = dtype, compute
        self._value: Tensor | None = None

    def value(self) -> Tensor:
        if self._value is None:
            self._value = self._compute()
        return self._value

    @property
    def shape(self) -> torch.Size:
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def transpose(self, first: int, second: int) -> Any:
        return self.value().transpose(first, second)

    def __getitem__(self, index: tuple[slice, ...]) -> Any:
        return self.value()[index]


class Normed(Deferred):
    """`module(heads)`, where the module is known to compute `norm`."""

    __slots__ = ("_module", "heads", "norm")

    def __init__(
        self,
        heads: Tensor,
        module: Callable[[Tensor], Tensor],
        norm: HeadNorm,
        dtype: torch.dtype,
        compute: Callable[[], Tensor] | None = None,
    ) -> None:
        super().__init__(dtype, compute or functools.partial(_run, module, heads, dtype, torch.is_grad_enabled()))
        self.heads, self._module, self.norm = heads, module, norm

    @property
    def shape(self) -> torch.Size:
        return self.heads.shape

    @property
    def device(self) -> torch.device:
        return self.heads.device

    def transpose(self, first: int, second: int) -> Any:
        if max(first, second) >= self.heads.ndim - 1:
            return super().transpose(first, second)
        heads = self.heads.transpose(first, second)
        return Normed(heads, self._module, self.norm, self.dtype, lambda: self.value().transpose(first, second))

    def __getitem__(self, index: tuple[slice, ...]) -> Any:
        if len(index) >= self.heads.ndim or self._value is not None:
            return super().__getitem__(index)
        return Normed(self.heads[index], self._module, self.norm, self.dtype)


class Joined(Deferred):
    """Streams of tokens, such as text and image, that each have a norm of their own."""

    __slots__ = ("dim", "parts")

    def __init__(self, parts: Sequence[Normed], dim: int) -> None:
        super().__init__(parts[0].dtype, lambda: torch.cat([part.value() for part in parts], dim))
        self.parts, self.dim = parts, dim

    @property
    def shape(self) -> torch.Size:
        sizes = list(self.parts[0].shape)
        sizes[self.dim] = sum(part.shape[self.dim] for part in self.parts)
        return torch.Size(sizes)

    @property
    def device(self) -> torch.device:
        return self.parts[0].device


def computed(value: Any) -> Any:
    return value.value() if isinstance(value, Deferred) else value


def cat(parts: Sequence[Any], dim: int) -> Any:
    if all(type(part) is Normed and part.dtype == parts[0].dtype for part in parts):
        return Joined(parts, dim)
    return torch.cat([computed(part) for part in parts], dim)


def _run(module: Callable[[Tensor], Tensor], heads: Tensor, dtype: torch.dtype, records: bool) -> Tensor:
    """The method may have entered `no_grad` or left autocast since it called the norm."""
    with torch.set_grad_enabled(records):
        return module(heads).to(dtype)
