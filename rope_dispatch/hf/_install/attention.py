"""The subclass for an attention module or an attention processor. It runs their own methods, compiled again."""

from collections.abc import Mapping

from torch import nn

from .._common.norm_kind import NormKind
from .._probes.methods import RotatingMethod
from .._run.record import Call, LastCalls
from .method import PatchedMethod
from .switch import Switch


class AttentionSwitch(Switch):
    """Patches the methods that rotate.

    Args:
        norms: The norms to fuse, by their attributes on the attention module.
        unfused: Why there are none, for a module that has q and k norms.
    """

    def __init__(
        self,
        base: type,
        methods: Mapping[str, RotatingMethod],
        norms: dict[str, NormKind],
        keep_dtype: bool | None,
        unfused: str | None = None,
    ) -> None:
        self.norms, self.keep_dtype = norms, keep_dtype
        self.members = next(iter(methods.values())).members
        self.last_calls: LastCalls = {}
        options = norms, keep_dtype, unfused, self.last_calls
        self._patched = {name: PatchedMethod(base, name, method, *options) for name, method in methods.items()}
        super().__init__(base, self._patched)

    def last_call(self, attention: nn.Module) -> Call:
        """Before any, the least that one of the methods would do."""
        if (call := self.last_calls.get(id(attention))) is not None:
            return call
        calls = (method.first_call(attention) for method in self._patched.values())
        return max(calls, key=lambda call: (call.skipped is not None, call.unfused is not None, call.is_served))
