"""Calls a module that wraps a norm, as PEFT's `modules_to_save` does, while the norm inside it may still wait.

The wrapper's own code runs and chooses the norm. A deferred result is safe with it if each function on the way to the
norm returns at once what it is given, and the stack shows that at the moment of the norm's call.
"""

import dis
import functools
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from torch import is_grad_enabled, nn

from ...backends._torch.internals import CALL_ATTRIBUTES, own_modules
from .._common.origins import origin_of
from .record import note_unfused

_CALL = CALL_ATTRIBUTES[1]  # `nn.Module.__call__` looks it up on the instance


def leaves_of(module: nn.Module) -> list[nn.Module]:
    children = [child for child in own_modules(module).values() if child is not None]
    if not children:
        return [] if isinstance(module, nn.ModuleDict | nn.ModuleList) else [module]
    return [leaf for child in children for leaf in leaves_of(child)]


def may_pass_a_result_on(wrapper: nn.Module) -> bool:
    """A guess from its `forward` alone, which spares a call that is sure to fail the real test."""
    code = getattr(type(wrapper).forward, "__code__", None)
    return code is not None and "torch" not in code.co_names and bool(_tail_calls(code))


def reads_result(wrapper: nn.Module) -> str:
    return f"is wrapped by {origin_of(wrapper)}, which may do more than return a norm's result"


def call_through(wrapper: nn.Module, heads: Any, call_leaf: Callable[..., Any], attribute: str) -> Any:
    """`wrapper(heads)`, with `call_leaf(leaf, ...)` for its call of a module whose result it only returns."""
    leaves = [leaf for leaf in leaves_of(wrapper) if _CALL not in leaf.__dict__]
    grad_mode, start, reached = is_grad_enabled(), id(sys._getframe()), []

    def restore() -> None:
        for leaf in leaves:
            leaf.__dict__.pop(_CALL, None)

    def intercept(leaf: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        restore()
        # An autograd Function leaves no frame between its `apply` and its `forward`, but it turns gradients off.
        if is_grad_enabled() != grad_mode or not _returns_to(start, sys._getframe(1)):
            return leaf(*args, **kwargs)
        reached.append(leaf)
        return call_leaf(leaf, *args, **kwargs)

    for leaf in leaves:
        leaf.__dict__[_CALL] = functools.partial(intercept, leaf)
    try:
        result = wrapper(heads)
    finally:
        restore()
    if not reached:
        note_unfused(f"{attribute} {reads_result(wrapper)}")
    return result


def _returns_to(start: int, frame: FrameType | None) -> bool:
    while frame is not None and id(frame) != start:
        if frame.f_lasti not in _tail_calls(frame.f_code):
            return False
        frame = frame.f_back
    return frame is not None


@functools.lru_cache(256)
def _tail_calls(code: CodeType) -> frozenset[int]:
    """The offsets within each call whose result is returned, perhaps by way of a local variable."""
    steps, offsets = list(dis.get_instructions(code)), set[int]()
    if {"map", "filter"}.intersection(code.co_names):  # they call on behalf of code that has no frame
        return frozenset()
    for place, step in enumerate(steps):
        if step.opname.startswith("CALL") and _only_returns(steps[place + 1 : place + 4]):
            offsets.update(range(step.offset, steps[place + 1].offset))
    return frozenset(offsets)


def _only_returns(steps: list[dis.Instruction]) -> bool:
    match [(step.opname.removesuffix("_BORROW"), step.argval) for step in steps]:
        case [("RETURN_VALUE", _), *_]:
            return True
        case [("STORE_FAST", stored), ("LOAD_FAST", loaded), ("RETURN_VALUE", _)]:
            return bool(stored == loaded)
        case [("STORE_FAST_LOAD_FAST", (stored, loaded)), ("RETURN_VALUE", _), *_]:
            return bool(stored == loaded)
    return False
