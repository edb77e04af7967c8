"""The members of an attention module that its methods may hand q and k to."""

import functools
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import nn

from ...backends._torch.internals import CALL_ATTRIBUTES, HOOK_ATTRIBUTES, own_modules, own_parameters
from .._common.functions import methods_of
from .hints import Hints
from .names import is_named_for_rope, names_in

Members = frozenset[tuple[str, Any]]  # by a path such as "img_attn.norm": a function, or an object's class
_FUNCTIONS = {FunctionType, functools.partial}


def members_of(module: nn.Module, hints: Hints) -> Members:
    found: list[tuple[str, Any]] = [
        (path, type(member))
        for path, member in _descendants(module, 2)
        if (hints.member_may_rotate(type(member)) or hints.may_norm_a_pair(type(member))) and is_plain_helper(member)
    ]
    functions = [(name, value) for name, value in vars(module).items() if type(value) in _FUNCTIONS]
    found += [
        (name, value) for name, value in functions if name not in CALL_ATTRIBUTES and hints.member_may_rotate(value)
    ]
    named = [
        (name, value) for name, value in vars(module).items() if is_named_for_rope(name) and hasattr(value, "__dict__")
    ]
    objects = ((name, type(value)) for name, value in named if not isinstance(value, (*_FUNCTIONS, type, nn.Module)))
    return frozenset(found + [(name, cls) for name, cls in objects if hints.member_may_rotate(cls)])


def names_that_may_rotate(cls: type, members: Members, hints: Hints) -> set[str]:
    """The last steps of such members' paths, and the class's methods that use one."""
    names = {path.rpartition(".")[2] for path, member in members if hints.member_may_rotate(member)}
    users = (label for label, _, function in (methods_of(cls) if names else ()) if names & names_in(function))
    return names | {label.rpartition(".")[2] for label in users}


def is_plain_helper(module: nn.Module) -> bool:
    """Whether a call is just its class's `forward`, and it has no projections, as attention itself would."""
    state = vars(module)
    if any(state.get(name) for name in (*HOOK_ATTRIBUTES, *CALL_ATTRIBUTES)):
        return False
    weights = (weight for part in module.modules() for weight in own_parameters(part).values())
    return type(module).__call__ is nn.Module.__call__ and all(it is None or it.ndim < 2 for it in weights)


def _descendants(module: nn.Module, depth: int) -> Iterator[tuple[str, nn.Module]]:
    for name, child in own_modules(module).items() if depth else ():
        if child is not None and name.isidentifier():
            yield name, child
            yield from ((f"{name}.{path}", member) for path, member in _descendants(child, depth - 1))
