"""The subclass for an attention module or an attention processor. It runs their own methods, compiled again."""

from collections.abc import Mapping

from torch import nn

from .._common.norm_kind import NormKind
from .._probes.methods import RotatingMethod
from .._run.record import Call, last_calls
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
        self._patched = {name: PatchedMethod(base, name, methods[name], norms, keep_dtype, unfused) for name in methods}
        super().__init__(base, self._patched)

    def last_call(self, attention: nn.Module) -> Call:
        """Before any, the least that one of the methods would do."""
        own = last_calls.get(attention)
        if own is not None and own.is_compiled:
            return own
        if known := [call for call in (own, *(method.last_compiled for method in self._patched.values())) if call]:
            return max(known, key=lambda call: call.number)
        calls = (method.first_call(attention) for method in self._patched.values())
        return max(calls, key=lambda call: (call.skipped is not None, call.unfused is not None, call.is_served))
