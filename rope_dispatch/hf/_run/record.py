"""What each patched module's last call did. Code anywhere under a patched method adds to the call in progress."""

import itertools
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

_numbers = itertools.count()


class Call:
    """One call of a patched method.

    Attributes:
        is_served: Whether a rotation went through rope_dispatch.
        skipped: Why one did not.
        unfused: Why the module ran a q or k norm of its own.
        number: Tells the later of two calls.
        is_compiled: Whether it was traced for a graph, which then runs without leaving a record.
        wrapper: The id of the module's own `forward` attribute, which has thus been seen to reach the patch.
    """

    __slots__ = ("is_compiled", "is_served", "number", "skipped", "unfused", "wrapper")

    def __init__(self, is_served: bool = False, skipped: str | None = None, unfused: str | None = None) -> None:
        self.is_served, self.skipped, self.unfused = is_served, skipped, unfused
        self.number, self.is_compiled, self.wrapper = next(_numbers), False, 0


class _Thread(threading.local):
    call = Call()  # takes the notes that belong to no module, such as a probe's
    attention: object = None


last_calls = WeakKeyDictionary[nn.Module, Call]()
_thread = _Thread()


def recorded(attention: object, run: Callable[..., Any], *args: Any) -> Any:
    """`run(*args)` as a call of the module, or as part of one if another of its methods has made it."""
    outer = _thread.call, _thread.attention
    if attention is outer[1] or not isinstance(attention, nn.Module):
        return run(*args)
    _thread.attention = attention
    _thread.call = last_calls[attention] = call = Call()
    call.wrapper = id(attention.__dict__.get("forward"))
    try:
        return run(*args)
    finally:
        _thread.call, _thread.attention = outer


def note_served() -> None:
    _thread.call.is_served = True


def note_skipped(reason: str) -> None:
    """A reason names the cause, and then what the user can do."""
    _thread.call.skipped = reason


def note_unfused(reason: str | None) -> None:
    _thread.call.unfused = reason
