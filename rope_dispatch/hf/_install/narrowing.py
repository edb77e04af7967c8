"""Decides, at a call under autocast, whether q and k may stay in the projections' dtype without changing a result."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from .._common.functions import argument_names, code_objects
from .._read.attention_flow import Readers
from .._read.flow import Method

_GROWING_CACHE = "DynamicCache"  # it joins keys of any dtype, where others copy them into a buffer
_NAMES_OF_WIDE_WORK = {"autocast", "maybe_autocast", "double", "float64"}
_CALLEES_DEPTH = 3


class Narrowing:
    def __init__(self, method: Method, readers: Readers) -> None:
        owner, scope = method.vocabulary.owner, method.function.__globals__
        self._functions = [eval(f"lambda {owner}: {source}", scope) for source in readers.functions]
        self._caches, self._parameters = readers.caches, argument_names(method.code)[1:]

    def is_unseen(self, attention: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        given = dict(zip(self._parameters, args, strict=False)) | kwargs
        if not all(given.get(name) is None or type(given[name]).__name__ == _GROWING_CACHE for name in self._caches):
            return False
        try:
            return all(_obeys_autocast(function(attention)) for function in self._functions)
        except Exception:  # the method will meet this error itself, or never reach that line
            return False


@functools.lru_cache(maxsize=64)
def _obeys_autocast(function: Callable[..., Any], depth: int = _CALLEES_DEPTH) -> bool:
    """False if the function, or one that it names, may compute in a wider dtype than autocast's."""
    if not isinstance(function, FunctionType):
        return False
    names = {name for code in code_objects(function.__code__) for name in code.co_names}
    reached = [*map(function.__globals__.get, names), *(cell.cell_contents for cell in function.__closure__ or ())]
    callees = (callee for callee in reached if isinstance(callee, FunctionType) and depth)
    is_plain = names.isdisjoint(_NAMES_OF_WIDE_WORK) and function.__code__.co_name != "decorate_autocast"
    return is_plain and all(_obeys_autocast(callee, depth - 1) for callee in callees)
