"""Guesses the forms of a call from how it is written, since `patch` sees none of its arguments."""

import ast
import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .._common.functions import parameters_of
from .._run.forms import Entry, Form, form_of

# No count of heads or tokens is a fraction of the channels, so that a wrong guess fails and does not broadcast.
_SIZES = {"b": 1, "1": 1, "h": 3, "s": 7, "p": 6, "d": 16}  # "p" leaves out a class token
_PAIRS = _SIZES["d"] // 2
# The axes of the heads, and those of a table before its columns.
_AXES = (
    *(("bhsd", axes) for axes in ("1s", "s", "11s")),
    *(("bshd", axes) for axes in ("s", "1s", "1s1", "s1")),
    *(("shd", axes) for axes in ("s", "s1")),
    ("bsd", "1s"),
    ("bhsd", "p"),
)
_POSITIONS_NAME = re.compile(r"pos(ition)?s?(_ids?)?$|ind(ex|ices)$")
_KEYS_NAME = re.compile(r"x?k(ey)?s?(_|$)")
_NONE: Entry = type(None), None
_POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD


class Argument(NamedTuple):
    keyword: str | None
    literal: Entry | None  # None if its value is known only when it runs


class Written(NamedTuple):
    """A call as the source shows it.

    Attributes:
        arguments: None if it shows not even their count.
        rebinds: Whether the results take the names of the rotated arguments, as in `q, k = rotate(q, k, ...)`.
    """

    arguments: tuple[Argument, ...] | None
    rebinds: bool


def written_call(node: ast.Call | None, rebinds: bool) -> Written:
    if node is None or any(isinstance(argument, ast.Starred) for argument in node.args):
        return Written(None, rebinds)
    named = [(keyword.arg, keyword.value) for keyword in node.keywords if keyword.arg is not None]
    given = [*((None, argument) for argument in node.args), *named]
    if len(given) < 2 and len(named) < len(node.keywords):
        return Written(None, rebinds)
    return Written(tuple(Argument(keyword, _literal(value)) for keyword, value in given), rebinds)


def _literal(node: ast.expr) -> Entry | None:
    try:
        return form_of([ast.literal_eval(node)], {}, [])[0][0]
    except Exception:  # it is no literal, or not one of a plain option
        return None


class Guesses:
    """The first arguments that are neither literals nor options are taken for the heads and the tables."""

    def __init__(self, function: Callable[..., Any], written: Written) -> None:
        self._parameters = parameters = parameters_of(function)
        positional = [name for name, parameter in parameters.items() if parameter.kind in _POSITIONAL]
        self._has_count = written.arguments is not None
        unknown = [Argument(None, None)] * (len(positional) or 4)
        self._arguments = list(unknown if written.arguments is None else written.arguments)
        self._names = [it.keyword or [*positional[at:], ""][0] for at, it in enumerate(self._arguments)]
        self._open = [at for at, it in enumerate(self._arguments) if it.literal is None and self._option(at) is None]
        order = [*parameters, *self._names]
        self._open.sort(key=lambda at: order.index(self._names[at]))
        self._positions = [at for at in self._open if _POSITIONS_NAME.match(self._names[at].rpartition("input_")[2])]
        self._tensors = [at for at in self._open if at not in self._positions]

    @property
    def has_tables(self) -> bool:
        return len(self._tensors) > 1

    @property
    def has_unknown_options(self) -> bool:
        """Whether the guesses may miss a rotation, since they give some argument a value that it never has."""
        return self._has_count and (
            len(self._tensors) > 4 or len(self._open) < sum(not it.literal for it in self._arguments)
        )

    @property
    def count(self) -> int:
        """Of the rotated tensors, by the parameters alone."""
        has_keys = self.has_tables and _KEYS_NAME.match(self._names[self._tensors[1]])
        return 2 if len(self._tensors) > 3 or has_keys else 1

    def forms(self) -> Iterator[Form]:
        splits = [split for split in ((2, 2), (1, 2), (2, 1), (1, 1)) if sum(split) <= len(self._tensors)]
        splits.sort(key=lambda split: (-sum(split), split[0] != self.count))
        for (count, table_count), (layout, axes) in itertools.product(splits, _AXES):
            shape = torch.Size([_SIZES[letter] for letter in layout])
            heads: list[Entry] = [(shape, torch.float32)] * count
            tokens = torch.Size([_SIZES[letter] for letter in ("s" if layout == "shd" else "bs")])
            for tables in _tables([_SIZES[letter] for letter in axes], table_count):
                for positions in ((tokens, torch.int64), _NONE) if self._positions else (_NONE,):
                    yield self._form([*heads, *tables], positions)
                    if self._takes_tables_first:
                        yield self._form([*tables, *heads], positions)

    @property
    def _takes_tables_first(self) -> bool:
        return re.search("freq|sin|cos|angle|rope|rot", self._names[self._tensors[0]]) is not None

    def _form(self, tensors: list[Entry], positions: Entry) -> Form:
        chosen = dict(zip(self._tensors, tensors, strict=False)) | dict.fromkeys(self._positions, positions)
        entries = [it.literal or chosen.get(at) or self._option(at) or _NONE for at, it in enumerate(self._arguments)]
        while not self._has_count and entries[-1] == _NONE and not self._is_required(len(entries) - 1):
            entries.pop()
        return tuple(entries), tuple(it.keyword for it in self._arguments if it.keyword)

    def _is_required(self, at: int) -> bool:
        parameter = self._parameters.get(self._names[at])
        return parameter is not None and parameter.default is parameter.empty

    def _option(self, at: int) -> Entry | None:
        """A likely value, if the parameter is for a plain option."""
        if (parameter := self._parameters.get(self._names[at])) is None:
            return None
        if type(parameter.default) in (bool, int, float, str):
            return type(parameter.default), parameter.default
        annotation = getattr(parameter.annotation, "__name__", parameter.annotation)
        return (bool, False) if annotation == "bool" else None


def _tables(leading: list[int], count: int) -> Iterator[list[Entry]]:
    def table(*columns: int, dtype: torch.dtype = torch.float32) -> Entry:
        return torch.Size([*leading, *columns]), dtype

    for columns in (2 * _PAIRS, _PAIRS):
        yield [table(columns)] * 2 if count == 2 else [(tuple, (table(columns),) * 2)]
    if count == 1:
        yield [table(_PAIRS, dtype=torch.complex64)]
        yield from ([table(*it)] for it in ((_PAIRS, 2, 2), (4 * _PAIRS,), (2 * _PAIRS,), (_PAIRS, 2), (_PAIRS,)))
