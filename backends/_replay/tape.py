"""Records the ops that a job makes, and repeats them on other tensors of the same shapes and strides.

At a few tokens, the reference's Python and its chains of views take longer than its launches. A tape has neither: it
holds the ops that compute or write, and makes each view that they read by one `as_strided`.
"""

import functools
from collections.abc import Callable, Sequence
from operator import getitem, itemgetter
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

# A function, the places of its arguments among a run's values, and the place of its result.
_Step = tuple[Callable[..., Any], list[int], int]


class Tape:
    """It holds no tensor. A run's values are the tensors that it is given, and then constants and results."""

    def __init__(self, steps: list[_Step], later_values: list[object]) -> None:
        last_steps = {place: index for index, (_, read, result) in enumerate(steps) for place in (*read, result)}
        freed: list[list[int]] = [[] for _ in steps]
        for _, _, result in steps:
            freed[last_steps[result]].append(result)
        self._later_values = later_values
        self._steps = [
            (function, _getter(read), result, freed[index]) for index, (function, read, result) in enumerate(steps)
        ]

    def run(self, tensors: Sequence[Tensor]) -> None:
        values = [*tensors, *self._later_values]
        for function, arguments_among, result, freed in self._steps:
            values[result] = function(*arguments_among(values))
            for place in freed:
                values[place] = None


def _getter(places: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    return itemgetter(*places) if len(places) > 1 else lambda values: [values[place] for place in places]


class Recorder(TorchFunctionMode):
    """The code that runs under it must not read a tensor's values, and may start only from `tensors`."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._steps: list[_Step] = []
        self._given = len(tensors)
        self._later_values: list[object] = []
        self._is_complete = True
        # For each tensor: the place of the value that it is a view of, and that value's `_geometry`.
        self._bases = WeakIdKeyDictionary()
        self._views: dict[object, int] = {}
        for place, tensor in reversed(list(enumerate(tensors))):
            self._bases[tensor] = place, _geometry(tensor)

    def tape(self) -> Tape | None:
        """None if the code used a tensor that a tape could not find, or ran where torch had turned modes off."""
        return Tape(self._steps, self._later_values) if self._is_complete and self._steps else None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs := kwargs or {}))
        results, source = result if isinstance(result, tuple | list) else [result], args[0] if args else None
        tensors = {index: tensor for index, tensor in enumerate(results) if isinstance(tensor, Tensor)}
        if _may_write(function, source, result) or not all(_is_view_of(source, own) for own in tensors.values()):
            place = self._call(function, args, kwargs)
            for index, tensor in tensors.items():
                if tensor is not source:
                    own_place = place if tensor is result else self._add_step(getitem, [place, self._new_place(index)])
                    self._bases[tensor] = own_place, _geometry(tensor)
        elif tensors and source in self._bases:
            for tensor in tensors.values():
                self._bases[tensor] = self._bases[source]
        return result

    def _call(self, function: Callable[..., Any], args: Sequence[object], kwargs: dict[str, object]) -> int:
        named = {name: value for name, value in kwargs.items() if isinstance(value, Tensor)}
        if constants := {name: value for name, value in kwargs.items() if name not in named}:
            function = functools.partial(function, **constants)
        if named:
            function = functools.partial(_with_names, function, tuple(named))
        return self._step(function, *named.values(), *args)

    def _step(self, function: Callable[..., Any], *arguments: object) -> int:
        return self._add_step(function, [self._place_of(argument) for argument in arguments])

    def _add_step(self, function: Callable[..., Any], places: list[int]) -> int:
        self._steps.append((function, places, self._new_place(None)))
        return self._steps[-1][2]

    def _new_place(self, value: object) -> int:
        self._later_values.append(value)
        return self._given + len(self._later_values) - 1

    def _place_of(self, value: object) -> int:
        if isinstance(value, tuple | list) and any(isinstance(member, Tensor) for member in value):
            return self._step(lambda *members: members, *value)
        if not isinstance(value, Tensor):
            return self._new_place(value)
        if value not in self._bases:
            self._is_complete = False
            return 0
        (base, base_geometry), geometry = self._bases[value], _geometry(value)
        if geometry == base_geometry:
            return int(base)
        if (base, geometry) not in self._views:
            (shape, strides, offset), base_offset = geometry, base_geometry[2]
            view = Tensor.as_strided if offset == base_offset else functools.partial(_view_at, offset - base_offset)
            self._views[base, geometry] = self._add_step(view, [base, *map(self._new_place, (shape, strides))])
        return self._views[base, geometry]


def _geometry(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _may_write(function: Any, source: object, result: object) -> bool:
    """An in-place method does, and so may an op of `torch.ops`, whatever its name and its schema say."""
    if hasattr(function, "overloads") or hasattr(function, "overloadpacket"):
        return not isinstance(result, int)  # a question about a tensor
    return function.__name__ == "__setitem__" or (result is source and function.__name__.endswith("_"))


def _is_view_of(source: object, tensor: Tensor) -> bool:
    """A view as another dtype counts as a result."""
    if not isinstance(source, Tensor) or source.dtype != tensor.dtype:
        return False
    return source.untyped_storage() is tensor.untyped_storage()


def _with_names(function: Callable[..., Any], names: Sequence[str], *values: object) -> Any:
    """The first values are the named arguments."""
    return function(*values[len(names) :], **dict(zip(names, values, strict=False)))


def _view_at(distance: int, base: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + distance)
