"""Spots a replacement that is there to watch the calls. A probe would leave its own tensors in what that records."""

import dis
import functools
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from ...backends._torch.internals import HOOK_ATTRIBUTES
from .._common.findings import UnprovenError
from .._common.functions import instructions_of, loaded_globals

_RECORDING_NAMES = frozenset(("add", "append", "appendleft", "extend", "insert", "put", "setdefault", "update"))
_UNCHANGING = ModuleType, type(None), int, float, str, tuple


def check_keeps_no_record(function: Any) -> None:
    """It looks at the function's own code alone. What it misses shows when a probe is run twice."""
    while isinstance(function, MethodType | functools.partial):
        function = function.__func__ if isinstance(function, MethodType) else function.func
    if isinstance(function, nn.Module):
        is_watched = any(getattr(function, name) for name in HOOK_ATTRIBUTES)
    else:
        is_watched = not isinstance(function, FunctionType) or _writes_outside(function)
    if is_watched:
        raise UnprovenError("may keep a record of its calls; patch again to have it probed")


def _writes_outside(function: FunctionType) -> bool:
    names, steps = function.__code__.co_names, list(instructions_of(function))
    if "print" in names or any(_is_outer_store(step, function) for step in steps):
        return True
    held = [function.__globals__.get(name) for name in loaded_globals(function)]
    held += [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
    stores = not _RECORDING_NAMES.isdisjoint(names) or any(step.opname == "STORE_SUBSCR" for step in steps)
    return stores and any(not (callable(value) or isinstance(value, _UNCHANGING)) for value in held)


def _is_outer_store(step: dis.Instruction, function: FunctionType) -> bool:
    is_nonlocal = step.opname == "STORE_DEREF" and step.argval in function.__code__.co_freevars
    return is_nonlocal or step.opname in ("STORE_GLOBAL", "STORE_ATTR")
