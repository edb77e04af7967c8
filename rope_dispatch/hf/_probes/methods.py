"""Finds the methods of a class that rotate, and probes the functions that they call to do it."""

import inspect
from types import FunctionType
from typing import NamedTuple

from torch import nn

from .._common.findings import UnprovenError
from .._common.functions import decorator_chain, instructions_of, loaded_globals, methods_of
from .._common.once import Once
from .._read import syntax
from .._read.files import syntax_of
from .._read.flow import Method
from .._read.hints import Hints
from .._read.members import Members, names_that_may_rotate
from .._read.names import names_a_rotation, names_in, takes_cos_and_sin
from .._run.call_site import ProvenCall
from .._run.callee_guard import ExtraSite, OwnCall
from .reader import BY_HAND, Reader
from .rotation import proven_call, written_call


class RotatingMethod(NamedTuple):
    calls: list[ProvenCall]  # in the order of the source, if there is one
    source: Method | None  # None if it cannot be read, or does not show the calls
    extras: tuple[ExtraSite, ...] = ()  # the sites behind those of the calls
    members: Members = frozenset()  # what the attention module held when the method was read
    absorbed: frozenset[object] = frozenset()  # the submodules' paths and the functions that rotate for it
    why_idle: str | None = None  # what the handle says while the settings rule out each of the calls

    def may_rotate(self, attention: nn.Module) -> bool:
        """False if the module's settings rule out each of the calls."""
        if self.source is None or any(isinstance(extra, OwnCall) for extra in self.extras):
            return True
        return self.source.condition is None or self.source.condition.may_hold(attention)


def rotating_methods(
    cls: type, is_processor: bool, members: Members = frozenset(), hints: Hints | None = None
) -> dict[str, RotatingMethod]:
    """By their names. Empty for a class that does not rotate. Raises `UnprovenError` for one that does otherwise."""
    hints, once = hints or Hints(), Once()
    rotating = names_that_may_rotate(cls, members, hints)
    found: dict[str, RotatingMethod] = {}
    absorbed: set[object] = set()
    obstacles, suspects = [], []
    own = (
        [(f"{cls.__name__}.__call__", cls.__call__, inspect.unwrap(cls.__call__))] if is_processor else methods_of(cls)
    )
    # A method that `forward` absorbs needs no patch of its own.
    for label, method, function in sorted(own, key=lambda entry: not entry[0].endswith(".forward")):
        name = label.rpartition(".")[2]
        if method in absorbed or not (is_processor or hints.may_rotate(function, cls) or rotating & names_in(function)):
            continue
        if is_processor or (isinstance(method, FunctionType) and inspect.getattr_static(cls, name) is method):
            try:
                read, reasons = _read(cls, name, function, is_processor, members, hints, once)
            except UnprovenError as refusal:
                raise UnprovenError(str(refusal) if is_processor else f"{label} rotates, but {refusal}") from None
            obstacles += [f"{label} rotates, but {reason}" for reason in reasons]
            if read is not None:
                found[name] = read
                absorbed |= read.absorbed
        if (is_processor and not rotating) or hints.may_rotate(function):
            suspects.append(f"{label} rotates, but in a way that no probe could recognise")
    if not found and (obstacles or suspects):
        reason = [*obstacles, *suspects][0]
        raise UnprovenError(reason if "; " in reason else f"{reason}; {BY_HAND}")
    return {name: method for name, method in found.items() if getattr(cls, name) not in absorbed}


def _read(
    cls: type, name: str, function: FunctionType, is_processor: bool, members: Members, hints: Hints, once: Once
) -> tuple[RotatingMethod | None, list[str]]:
    """The method if it rotates within our reach, and what kept the rest out of it."""
    seen: set[str] = set()
    try:
        syntax_of(decorator_chain(getattr(cls, name))[-1][0])
    except UnprovenError as reason:
        if is_processor:
            raise
        obstacles = [f"cannot be read, since {reason}"] if hints.may_rotate(function) else []
    else:
        obstacles = []
        if function.__code__.co_argcount > is_processor:  # it names the attention module
            reader = Reader(cls, name, is_processor, members, hints, once)
            if reader.calls:
                extras, absorbed = tuple(reversed(reader.extras)), frozenset(reader.absorbed)
                return RotatingMethod(reader.calls, reader.source, extras, members, absorbed), []
            obstacles, seen = reader.obstacles, syntax.called_names(reader.source.definition)
    return None if is_processor else _by_its_globals(getattr(cls, name), function, seen), obstacles


def _by_its_globals(method: object, function: FunctionType, seen: set[str]) -> RotatingMethod | None:
    """For a method whose source does not show the calls of its file's rotation functions, other than those `seen`."""
    scope = function.__globals__
    names = [name for name in names_in(function) - seen if names_a_rotation(name) or takes_cos_and_sin(scope.get(name))]
    names = sorted(name for name in names if callable(scope.get(name)) and name in loaded_globals(function))
    if not names:
        return None
    decorator_chain(method)
    calls = [proven_call(name, scope[name], written_call(None, False)) for name in names]
    steps = instructions_of(function)
    if any(step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") or step.argval == "globals" for step in steps):
        reason = f"{function.__qualname__} changes its globals, and its source does not show its rotation"
        raise UnprovenError(f"{reason}; {BY_HAND}")
    return RotatingMethod(calls, None)
