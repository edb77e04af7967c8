"""Results in traced code that remember how they were made. Each turns back into its tensor when it is used."""

from typing import Any

import torch
from torch import Tensor

from .._read.syntax import METADATA

_METADATA = *METADATA, "size", "dim"


class Remembering:
    """Stands for `value`."""

    def __init__(self, value: Tensor) -> None:
        self.value, self.is_read = value, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value if name in _METADATA else plain(self), name)

    def __getitem__(self, index: Any) -> Any:
        return plain(self)[index]

    def to(self, *args: Any, **kwargs: Any) -> Any:
        return plain(self).to(*[plain(argument) for argument in args], **kwargs)


class OwnNormed(Remembering):
    """`module(heads)`, as the model computes it. `key` is the norm's name in its `Fusion`."""

    def __init__(self, value: Tensor, heads: Tensor, key: str, module: Any) -> None:
        super().__init__(value)
        self.heads, self.key, self.module = heads, key, module

    def transpose(self, first: int, second: int) -> Any:
        value = self.value.transpose(first, second)
        if max(first % value.ndim, second % value.ndim) == value.ndim - 1:
            return value
        return OwnNormed(value, self.heads.transpose(first, second), self.key, self.module)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        value = super().to(*args, **kwargs)
        is_kept = value.device == self.heads.device and value.dtype in (self.heads.dtype, self.value.dtype)
        return OwnNormed(value, self.heads, self.key, self.module) if is_kept else value


def plain(value: Any) -> Any:
    if not isinstance(value, Remembering):
        return value
    value.is_read = True
    return value.value


def cat(parts: list[Any], dim: int) -> Tensor:
    return torch.cat([plain(part) for part in parts], dim)


def tensors_among(values: Any) -> list[Tensor]:
    """In the order of `form_of`."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, (tuple, list)):
            tensors += tensors_among(value)
    return tensors
