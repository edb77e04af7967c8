"""The form of a call: all that is known of its arguments without reading a tensor's values."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._common.findings import UnprovenError
from .deferred import Deferred

TensorForm = tuple[torch.Size, torch.dtype]
# A tensor's shape and dtype, an option's type and value, or a sequence's type and its members' entries.
Entry = tuple[Any, Any]
Form = tuple[tuple[Entry, ...], tuple[str, ...]]  # the arguments, and the keywords of the last of them

_OPTIONS = frozenset((type(None), bool, int, float, str, torch.dtype, torch.device))


def form_of(args: Sequence[Any], kwargs: Mapping[str, Any], tensors: list[Any]) -> Form:
    """Appends the call's tensors to `tensors`. Raises `UnprovenError` for an argument that has no form."""
    if not kwargs:
        return _entries(args, tensors), ()
    return _entries((*args, *kwargs.values()), tensors), tuple(kwargs)


def _entries(values: Iterable[Any], tensors: list[Any]) -> tuple[Entry, ...]:
    entries: list[Entry] = []
    for value in values:
        if (cls := type(value)) is Tensor or isinstance(value, Deferred):
            tensors.append(value)
            entries.append((value.shape, value.dtype))
        elif cls in _OPTIONS:
            entries.append((cls, value))
        elif cls is tuple or cls is list or cls is torch.Size or (isinstance(value, tuple) and hasattr(cls, "_make")):
            entries.append((cls, _entries(value, tensors)))
        elif not isinstance(value, Tensor):
            raise UnprovenError(f"is given a {cls.__name__}, which is neither a tensor nor a plain option")
        elif all(type(size) is int for size in value.shape):
            tensors.append(value)
            entries.append((value.shape, value.dtype))
        else:
            raise UnprovenError("is given a tensor with symbolic sizes")
    return tuple(entries)


def _leaves(entries: Iterable[Entry]) -> Iterator[Entry]:
    for kind, content in entries:
        yield from [(kind, content)] if isinstance(kind, torch.Size) or kind in _OPTIONS else _leaves(content)


def tensors_in(form: Form) -> list[TensorForm]:
    return [entry for entry in _leaves(form[0]) if isinstance(entry[0], torch.Size)]


def integers_in(form: Form) -> list[int]:
    return [value for kind, value in _leaves(form[0]) if kind is int]


def with_tensors(form: Form, change: Callable[[torch.Size, torch.dtype], TensorForm]) -> Form:
    def changed(kind: Any, content: Any) -> Entry:
        if isinstance(kind, torch.Size):
            return change(kind, content)
        return kind, content if kind in _OPTIONS else tuple(changed(*entry) for entry in content)

    return tuple(changed(*entry) for entry in form[0]), form[1]


def arguments_of(form: Form, tensors: Iterable[Tensor]) -> tuple[list[Any], dict[str, Any]]:
    """The reverse of `form_of`."""
    remaining = iter(tensors)

    def value(kind: Any, content: Any) -> Any:
        if isinstance(kind, torch.Size):
            return next(remaining)
        return content if kind in _OPTIONS else getattr(kind, "_make", kind)([value(*entry) for entry in content])

    values, keywords = [value(*entry) for entry in form[0]], form[1]
    count = len(values) - len(keywords)
    return values[:count], dict(zip(keywords, values[count:], strict=True))
