"""Decides, module by module, what can be patched."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from .._checks import wrong_type
from ._handling import method_that_changes_cos
from ._methods import rotation_calls
from ._probe import recognise
from ._routing import Routing, routing_of
from ._tables import equal_columns, trace_tables
from ._variant import REPEATED_COLUMNS, UnprovenError, Variant

Result = TypeVar("Result")


class Patch:
    """What `patch` did.

    Attributes:
        patched: The names of the modules that rotate through rope_dispatch, as in `named_modules()`.
        skipped: For each module that rotates but was left alone, the reason.
    """

    def __init__(self, modules: dict[str, nn.Module], skipped: dict[str, str]) -> None:
        self.patched: list[str] = list(modules)
        self.skipped: dict[str, str] = skipped
        self._modules = list(modules.values())

    def undo(self) -> None:
        """Give the patched modules their own rotation back. A second call does nothing."""
        while self._modules:
            module = self._modules.pop()
            if routing := routing_of(module):
                routing.remove(module)

    def __repr__(self) -> str:
        reasons = "".join(f"; {reason}" for reason in dict.fromkeys(self.skipped.values()))
        return f"<Patch: {len(self.patched)} patched, {len(self.skipped)} skipped{reasons}>"


def patch(model: nn.Module) -> Patch:
    """Route a transformers 5 model's rotation through `apply_cos_sin`, for training and generation.

    Only this instance changes, and its weights, config and `state_dict` do not. A module is patched
    if probes on the CPU show that it computes one of our rotations; otherwise it is listed in
    `skipped`. Modules that are patched already count as patched, and any handle undoes them.
    """
    if not isinstance(model, nn.Module):
        raise wrong_type("model", model, "a torch.nn.Module")
    survey = _Survey(model)
    patched, skipped, pending = {}, {}, []
    for name, module in model.named_modules():
        try:
            if routing_of(module) is not None:
                patched[name] = module
            elif routing := survey.routing_for(name, module):
                patched[name] = module
                pending.append((routing, module))
        except UnprovenError as reason:
            skipped[name] = str(reason)
    for routing, module in pending:  # last, so that a failure above leaves the model as it was
        routing.install(module)
    return Patch(patched, skipped)


class _Survey:
    """Probes each class and each rotary module of one model once."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._routing = _once(_routing_for_class)
        self._equal_columns = _once(equal_columns)
        self._method_that_changes_cos = _once(method_that_changes_cos)

    def routing_for(self, name: str, module: nn.Module) -> Routing | None:
        routing = self._routing(type(module))
        if routing is not None:
            routing.check_reaches(module)
            for function, variant in routing.variants.items():
                if variant.columns in REPEATED_COLUMNS:
                    self._check_tables(name, function, variant.columns)
        return routing

    def _check_tables(self, name: str, function: str, columns: str) -> None:
        need = f"{function} is a rotation only if cos and sin have equal {columns}"
        sources, path = trace_tables(self._model, name)
        if not sources:
            raise UnprovenError(f"{need}, and no rotary module that makes them was found")
        for source, rotary in sources.items():
            try:
                kinds = self._equal_columns(rotary)
            except UnprovenError as reason:
                raise UnprovenError(f"{need}, and {source} {reason}") from None
            if columns not in kinds:
                raise UnprovenError(f"{need}, and those from {source} can differ")
        for owner in path:
            if method := self._method_that_changes_cos(owner):
                raise UnprovenError(f"{need}, and {method} changes them")


def _routing_for_class(cls: type[nn.Module]) -> Routing | None:
    functions = {name: it for called in rotation_calls(cls).values() for name, it in called.items()}
    variants: dict[str, Variant] = {}
    for name, function in functions.items():
        try:
            variants[name] = recognise(function)
        except UnprovenError as reason:
            raise UnprovenError(f"{name} {reason}") from None
    return Routing(cls, variants) if variants else None


def _once(probe: Callable[[Any], Result]) -> Callable[[Any], Result]:
    """Like `functools.cache`, but it remembers a refusal too."""

    @functools.cache
    def outcome(subject: Any) -> Result | UnprovenError:
        try:
            return probe(subject)
        except UnprovenError as reason:
            return reason

    def remembered(subject: Any) -> Result:
        result = outcome(subject)
        if isinstance(result, UnprovenError):
            raise UnprovenError(*result.args)
        return result

    return remembered
