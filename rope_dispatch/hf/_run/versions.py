"""The functions that a call site has met, each in each state that it was met in, and what was proven of them."""

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch.autograd import set_multithreading_enabled

from .._common.dependencies import Dependencies
from .._common.findings import Reading, UnprovenError
from .forms import Form
from .side_effects import check_keeps_no_record

Answer = TypeVar("Answer")
# Takes a call's form, device and autocast dtype, and adds to the version's verdicts.
Prove = Callable[["Version", Form, torch.device, torch.dtype | None], Reading]

_MOST_VERSIONS = 512
_MOST_FRUITLESS = 8  # of one function


class Version:
    """One function, for as long as its dependencies hold."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.has_side_effects = function, False
        self._has_run: set[CodeType] = set()
        self._start_anew()

    def _start_anew(self) -> None:
        self.dependencies = Dependencies(self.function, self._has_run)
        self.integers = self.dependencies.integers()  # those that the function could compare a size with
        self.verdicts: dict[Hashable, Reading | UnprovenError] = {}

    def probed(self, probe: Callable[[], Answer]) -> Answer:
        """Runs a probe of the function. That may fill the function's caches, but a second run must change nothing."""
        changes = 0
        while not self.has_side_effects:
            try:
                with _noting_calls(self.dependencies.idle, self._has_run):
                    answer = probe()
                if self._has_watched_all():
                    return answer
            except UnprovenError:
                if self._has_watched_all():
                    raise
            changes += not self.dependencies.hold()
            self.has_side_effects = changes == 2
            self._start_anew()
        raise UnprovenError("changes something besides its results at each call")

    def _has_watched_all(self) -> bool:
        return self._has_run.isdisjoint(self.dependencies.idle) and self.dependencies.hold()


@contextlib.contextmanager
def _noting_calls(codes: list[CodeType], has_run: set[CodeType]) -> Iterator[None]:
    """Adds those of the codes that run to `has_run`. A profiler cannot be put back, so beside one it adds them all."""
    if not codes or sys.getprofile() is not None:
        has_run.update(codes)
        yield
        return
    ids = set(map(id, codes))  # a code object is slow to hash
    sys.setprofile(lambda frame, *_: has_run.add(frame.f_code) if id(frame.f_code) in ids else None)
    try:
        with set_multithreading_enabled(False):  # keeps a backward pass on this thread
            yield
    finally:
        sys.setprofile(None)


class Versions:
    """All that the calls at one place in the source have called."""

    def __init__(self, first: Version, prove: Prove) -> None:
        self.first, self._prove, self._count = first, prove, 1
        self._versions = {_identity(first.function): [first]}

    def current(self, function: Any) -> Version:
        """Raises `UnprovenError` for a function that is not to be probed."""
        known = self._versions.get(identity := _identity(function), [])
        for version in known:
            if version.dependencies.hold():
                return version
        # A function that is served is never given up, since a checkpoint's recomputation must be served too.
        latest = known[-_MOST_FRUITLESS:]
        is_fruitless = len(latest) == _MOST_FRUITLESS and not any(map(_has_a_proof, latest))
        if is_fruitless or self._count >= _MOST_VERSIONS or any(version.has_side_effects for version in known):
            raise UnprovenError("keeps changing; patch again once it has stopped")
        check_keeps_no_record(function)
        self._versions[identity] = [*known, version := Version(function)]
        self._count += 1
        return version

    def reading(self, version: Version, form: Form, device: torch.device, autocast: torch.dtype | None) -> Reading:
        """Probes the function, unless a like call has been. Raises `UnprovenError`."""
        return version.probed(lambda: self._prove(version, form, device, autocast))


def _has_a_proof(version: Version) -> bool:
    return any(isinstance(verdict, Reading) for verdict in version.verdicts.values())


def _identity(value: Any) -> Hashable:
    """The same for two objects that are made anew for each call, out of the same parts. A `Version` holds those."""
    if isinstance(value, MethodType):
        return id(value.__self__), id(value.__func__)
    if isinstance(value, functools.partial):
        parts: Any = value.func, *value.args, *value.keywords, *value.keywords.values()
    elif isinstance(value, FunctionType):
        if not (value.__closure__ or value.__defaults__ or value.__kwdefaults__):
            return value.__code__, id(value.__globals__)
        parts = *map(_contents, value.__closure__ or ()), *(value.__defaults__ or ())
        parts = value.__code__, value.__globals__, *parts, *(value.__kwdefaults__ or {}).values()
    else:
        return id(value)
    return tuple([(type(part), part) if type(part) in (int, float, str) else _shallow(part) for part in parts])


def _shallow(part: object) -> object:
    """A helper that is defined beside the function is as new as that is."""
    is_bare = isinstance(part, FunctionType) and not (part.__closure__ or part.__defaults__ or part.__kwdefaults__)
    return _identity(part) if is_bare else id(part)


def _contents(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # an empty cell
        return None
