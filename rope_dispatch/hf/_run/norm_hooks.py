"""Runs those hooks of a norm that do not need its result, such as the ones of transformers' tensor parallelism."""

import dis
import functools
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from ...backends._torch.internals import BACKWARD_HOOKS_ARE_FULL, HOOK_ATTRIBUTES, PRE_HOOKS_WITH_KWARGS
from .._common.origins import origin_of

_FORWARD, _FORWARD_PRE, _BACKWARD, _BACKWARD_PRE = HOOK_ATTRIBUTES
_LABELS = tuple(zip(HOOK_ATTRIBUTES, ("forward ", "forward pre-", "backward ", "backward pre-"), strict=True))


def why_hooks_need_result(module: nn.Module, runs_any: bool) -> str | None:
    """`runs_any` is false where the hooks could not be given the module's input either."""
    state = module.__dict__
    for name, label in _LABELS:
        for hook in state[name].values():
            may_run = name is _FORWARD_PRE or (
                name is _BACKWARD
                and state[BACKWARD_HOOKS_ARE_FULL]
                and not state[_FORWARD_PRE]
                and _ignores_grad_output(hook)
            )
            if not (runs_any and may_run):
                return f"has a {label}hook, {origin_of(hook)}, which needs the norm to run alone; remove that hook"
    return None


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module.__dict__[_BACKWARD])


def has_pre_hooks(module: nn.Module) -> bool:
    return bool(module.__dict__[_FORWARD_PRE])


def after_pre_hooks(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments that `forward` gets."""
    state = module.__dict__
    for key, hook in tuple(state[_FORWARD_PRE].items()):  # a hook may remove itself
        if key in state[PRE_HOOKS_WITH_KWARGS]:
            args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        elif (changed := hook(module, args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    return args, kwargs


def with_backward_hooks(module: nn.Module, heads: Tensor) -> Tensor:
    """The hooks run as they would for the module: after the weights have their gradients, and on the input's."""
    view: Any = heads.view_as(heads)
    for hook in module.__dict__[_BACKWARD].values():
        view.grad_fn.register_hook(lambda gradients, _, hook=hook: hook(module, gradients, None))
    return view  # type: ignore[no-any-return]


def _ignores_grad_output(hook: object) -> bool:
    function, place = (hook.__func__, 3) if isinstance(hook, MethodType) else (hook, 2)
    return isinstance(function, FunctionType) and _never_reads(function.__code__, place)


@functools.lru_cache(64)
def _never_reads(code: CodeType, place: int) -> bool:
    if code.co_argcount <= place or {"locals", "vars", "eval", "exec"}.intersection(code.co_names):
        return False
    name = code.co_varnames[place]
    used = (step.argval for step in dis.get_instructions(code) if "FAST" in step.opname)
    return name not in code.co_cellvars and not any(name in (it if type(it) is tuple else (it,)) for it in used)
