"""Says whose a replacement, a hook or a wrapper is, for the handle's reasons."""

import contextlib
import functools
from types import CodeType, FunctionType, MethodType

_DEEPEST_WRAPPER = 8


def origin_of(value: object) -> str:
    """Such as "liger_kernel's liger_rotary_pos_emb". It goes by the code, since a wrapper copies the names."""
    while isinstance(value, MethodType | functools.partial):
        value = value.__func__ if isinstance(value, MethodType) else value.func
    if isinstance(value, FunctionType):
        module, name = value.__globals__.get("__name__", ""), value.__code__.co_name
    else:
        module, name = type(value).__module__, type(value).__name__
    package = module.partition(".")[0]
    return name if package in ("", "__main__", "builtins") else f"{package}'s {name}"


def may_call(wrapper: object, code: CodeType, depth: int = _DEEPEST_WRAPPER) -> bool:
    """Whether the wrapper holds a function with this code, or something that does."""
    if isinstance(wrapper, FunctionType) and wrapper.__code__ is code:
        return True
    return depth > 0 and any(may_call(part, code, depth - 1) for part in _held_by(wrapper))


def _held_by(wrapper: object) -> list[object]:
    if isinstance(wrapper, MethodType):
        return [wrapper.__func__]
    held = list(getattr(wrapper, "__dict__", {}).values())
    if isinstance(wrapper, functools.partial):
        held += wrapper.func, *wrapper.args, *wrapper.keywords.values()
    if isinstance(wrapper, FunctionType):
        held += *(wrapper.__defaults__ or ()), *(wrapper.__kwdefaults__ or {}).values()
        held += [wrapper.__globals__.get(name) for name in wrapper.__code__.co_names]
        for cell in wrapper.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty cell
                held.append(cell.cell_contents)
    return [part for part in held if callable(part) and not isinstance(part, type)]
