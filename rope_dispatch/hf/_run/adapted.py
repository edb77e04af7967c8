"""Fuses a norm that is not as the patch found it: it has new code or settings, a hook, a wrapper, or flat weights.

Each call judges the module anew, so it costs the host more than a call of an unchanged norm, and is never replayed.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ...backends._torch.internals import own_modules
from .._common.norm_code import why_call_differs
from .._common.norm_kind import weights_of
from .._common.origins import origin_of
from .deferred import computed
from .fused_norm import FusedNorm, why_not_plain
from .norm_hooks import after_pre_hooks, has_backward_hooks, has_pre_hooks, why_hooks_need_result, with_backward_hooks
from .record import note_unfused
from .wrappers import call_through, leaves_of, may_pass_a_result_on, reads_result

# Takes a module, and its input's device and width. A reason is what follows the norm's name in a sentence.
Prove = Callable[[nn.Module, torch.device, int | None], FusedNorm | str]
NEEDS_A_CALL = "cannot be probed before its first call; run the model once"
_NO_DEVICE = torch.device("meta")


def why_call_is_needed(module: object, runs_hooks: bool = True) -> str | None:
    """Why more would be left out than the module's `forward`, whatever that computes."""
    if not isinstance(module, nn.Module):
        return f"has been replaced by {origin_of(module)}; make it a module again"
    state, is_wrapper = module.__dict__, bool(own_modules(module))
    if (hook := state.get("_hf_hook")) is not None and "forward" in state:
        return f"is offloaded or placed by {origin_of(hook)}; keep whole layers on one device"
    if "forward" in state and (
        is_wrapper or type(it := state["forward"]) is not MethodType or it.__self__ is not module
    ):
        return f"has its forward wrapped by {origin_of(state['forward'])}; remove that wrapper"
    if is_wrapper and not (runs_hooks and may_pass_a_result_on(module)):
        return reads_result(module)
    return why_call_differs(module) or why_hooks_need_result(module, runs_hooks and not is_wrapper)


def _device_of(module: nn.Module) -> torch.device:
    return next((weight.device for weight in weights_of(module).values() if weight is not None), _NO_DEVICE)


class AdaptedNorm:
    """Has the methods of a `FusedNorm` that a rewritten method calls."""

    def __init__(self, attribute: str, prove: Prove) -> None:
        self._attribute, self._prove = attribute, prove
        # By a module's id, what was found as its method was entered, if neither a hook nor the input can change that.
        self._judged: dict[int, FusedNorm] = {}

    def why_unfused(self, module: Any, is_forecast: bool) -> str | None:
        """As far as that is known without the module's input. Of a wrapper's norms, any might be the one to run."""
        self._judged = {}
        if (reason := why_call_is_needed(module)) is not None:
            return self._named(reason)
        found: FusedNorm | str = "holds no norm"
        for leaf in leaves_of(module):
            found = (leaf is not module and why_call_is_needed(leaf)) or self._prove(leaf, _device_of(leaf), None)
            if not isinstance(found, str):
                if leaf is module and found.kind.parameter_names and not has_pre_hooks(module):
                    self._judged = {id(module): found}
                return found.why_unreadable(leaf, sharded=True) if is_forecast else None
            if found is NEEDS_A_CALL and not is_forecast:
                return None
        return self._named(str(found))

    def defer(self, module: Any, heads: Any, *axes: int) -> Any:
        if is_dynamo_compiling():
            result = module(heads)
        elif own_modules(module):
            result = call_through(module, heads, self._call_in_wrapper, self._attribute)
        else:
            return self._call(module, (heads,), {}, axes)
        return result.transpose(*axes) if axes else result

    def after_rotation(self, module: Any, rotated: Any) -> Any:
        if not is_dynamo_compiling():
            norm = why_call_is_needed(module, runs_hooks=False) or self._norm_for(module, rotated)
            if not isinstance(norm, str):
                return norm.after_rotation(module, rotated)
            note_unfused(self._named(norm))
        return module(computed(rotated))

    def _call_in_wrapper(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if (reason := why_call_is_needed(module)) is None:
            return self._call(module, args, kwargs, ())
        note_unfused(self._named(reason))
        return module(*args, **kwargs)

    def _call(self, module: nn.Module, args: Any, kwargs: Any, axes: tuple[int, ...]) -> Any:
        """For a module that `why_call_is_needed` has passed."""
        own: Callable[..., Any] = module
        if not (has_backward_hooks(module) and torch.is_grad_enabled()):
            args, kwargs = after_pre_hooks(module, args, kwargs)
            own = module.forward
        if len(args) != 1 or kwargs:
            note_unfused(self._named("is given more than its input"))
        elif type(heads := args[0]) is not Tensor:
            note_unfused(why_not_plain("input", heads))
        elif own is module and not heads.requires_grad:
            note_unfused(self._named("has a backward hook, and its input needs no gradient"))
        elif isinstance(norm := self._norm_for(module, heads), str):
            note_unfused(self._named(norm))
        else:
            return norm.defer(module, with_backward_hooks(module, heads) if own is module else heads, *axes)
        return own(*args, **kwargs).transpose(*axes) if axes else own(*args, **kwargs)

    def _norm_for(self, module: nn.Module, heads: Any) -> FusedNorm | str:
        return self._judged.get(id(module)) or self._prove(
            module, heads.device, heads.shape[-1] if heads.ndim else None
        )

    def _named(self, reason: str) -> str:
        return f"{self._attribute} {reason}"


class UnreplayedSite:
    """Applies a site's norms ahead of it, since a replay would skip their hooks and wrappers."""

    def __init__(self, site: Any) -> None:
        self._site = site

    def call(self, pending: Any, norms: Any, attention: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._site.call(pending, None, attention, function, *norms.deferred(attention, *args), **kwargs)
