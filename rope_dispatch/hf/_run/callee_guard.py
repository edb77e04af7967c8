"""What a rewritten method needs besides its rotations' sites, above all of the callees that were written into it."""

import builtins
import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_dynamo_compiling

from ...backends._torch.internals import CALL_ATTRIBUTES, HOOK_ATTRIBUTES, constant_while_compiling, has_global_hooks
from .._common.dependencies import Dependencies
from .._common.functions import file_of
from .._common.origins import origin_of
from .record import note_skipped, note_unfused


class Receiver(NamedTuple):
    """The object whose method the callee is."""

    cls: type
    attribute: str
    is_called_as_module: bool


class CalleeGuard:
    """Sends a call to the callee itself once that has been replaced, or has gained a hook.

    Args:
        path: From the attention module to the receiver, or to the function if there is no receiver.
        dependencies: What the body's copy relies on.

    Attributes:
        file: The callee's live globals, as attributes.
        rotates: False for a callee that only has norms or looks at shapes.
    """

    def __init__(
        self,
        name: str,
        member: Any,
        body: FunctionType,
        path: str | None,
        receiver: Receiver | None,
        dependencies: Dependencies,
    ) -> None:
        self.name, self.path, self.rotates = name, path, True
        self._member, self._receiver = member, receiver
        self.file, self.builtins = file_of(body.__globals__), builtins
        self.defaults: dict[str, Any] = {}
        self.bound: Any = None  # takes the callee's arguments, and returns its parameters
        self.defining_class: type | None = None
        self._holds = constant_while_compiling(lambda: dependencies.hold())

    def is_as_read(self, called: Any) -> bool:
        """`called` is the receiver, or else the function."""
        if self._is_same(called) and self._holds():
            return True
        if not is_dynamo_compiling():
            (note_skipped if self.rotates else note_unfused)(self._why_not(called))
        return False

    def why_skipped(self, attention: nn.Module) -> str | None:
        return self._why_not_now(attention) if self.rotates else None

    def why_unfused(self, attention: nn.Module) -> str | None:
        return None if self.rotates else self._why_not_now(attention)

    def _is_same(self, called: Any) -> bool:
        if self._receiver is None:
            return self._member is None or called is self._member
        cls, attribute, is_called_as_module = self._receiver
        if not isinstance(called, cls) or getattr(type(called), attribute) is not self._member:
            return False
        if not is_called_as_module:
            return attribute not in called.__dict__
        return not has_global_hooks() and type(called) is cls and _wrapper_of(called) is None

    def _why_not_now(self, attention: nn.Module) -> str | None:
        if self.path is None:
            return None if self._holds() else self._why_not(self._member)
        called: Any = attention
        for step in filter(None, self.path.split(".")):
            called = getattr(called, step, None)
        return None if self._is_same(called) and self._holds() else self._why_not(called)

    def _why_not(self, called: Any) -> str:
        if self._receiver is not None and self._receiver.is_called_as_module:
            if has_global_hooks():
                return f"a hook on all modules must see the call of {self.name}; remove that hook"
            if isinstance(called, nn.Module) and (wrapper := _wrapper_of(called)) is not None:
                remedy = "remove that, or patch again" if self.rotates else "remove that"
                return f"{self.name} has a hook or a wrapper, {origin_of(wrapper)}; {remedy}"
        elif self._receiver is None and self._member is not None and called is not self._member:
            return f"{self.name} has been replaced by {origin_of(called)}; patch again to have that probed"
        return f"{self.name} has changed since it was probed; patch again"


class CutOut(NamedTuple):
    """Holds the function that a method's own arithmetic was made into."""

    name: str
    function: FunctionType

    def why_skipped(self, attention: nn.Module) -> None:
        return None


class Stateless:
    """A method that needs its instance only to find other such methods. One proof serves all instances.

    Args:
        methods: Those that it finds, and itself if it is the class's, by their names.
    """

    def __init__(self, name: str, function: FunctionType, blank: object, methods: dict[str, Any]) -> None:
        self.name, self.function, self._methods = name, MethodType(function, blank), methods

    def of(self, receiver: object) -> Any:
        """What to call in the place of the receiver's own."""
        cls, state = type(receiver), receiver.__dict__
        if all(name not in state and getattr(cls, name, None) is it for name, it in self._methods.items()):
            return self.function
        if self.name in self._methods:
            return getattr(receiver, self.name)
        return functools.partial(self.function.__func__, receiver)

    def why_skipped(self, attention: nn.Module) -> None:
        return None


class OwnCall(NamedTuple):
    """A call that is no rotation of ours, and that only some settings lead to."""

    name: str
    reason: str
    may_run: Callable[[nn.Module], bool]

    def noted(self, function: Any) -> Any:
        if not is_dynamo_compiling():
            note_skipped(self.reason)
        return function

    def why_skipped(self, attention: nn.Module) -> str | None:
        return self.reason if self.may_run(attention) else None


ExtraSite = CalleeGuard | CutOut | Stateless | OwnCall


def _wrapper_of(module: object) -> object:
    state = module.__dict__
    for name in HOOK_ATTRIBUTES:
        for hook in state[name].values():
            return hook
    for name in CALL_ATTRIBUTES:
        if state.get(name) is not None:
            return state[name]
    return None
