"""`patch`, and the handle that it returns."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from .._base.checks import check_flag, wrong_type
from ._survey import Survey
from ._switch import Switch, switch_of
from ._tables import rotary_modules
from ._variant import UnprovenError


class Patch:
    """What `patch` did.

    Attributes:
        patched: The names of the modules that rotate through rope_dispatch, as in `named_modules()`.
            In a pipeline, each starts with its component's name.
        fused: Those of them whose q and k norms run in the same launch.
        skipped: For each module that rotates but was left alone, the reason.
    """

    def __init__(self, modules: dict[str, Any], skipped: dict[str, str]) -> None:
        self.patched: list[str] = list(modules)
        self.fused: list[str] = []
        self.skipped: dict[str, str] = skipped
        self._modules = list(modules.values())  # or their attention processors

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"fused": []} | state)  # the oldest pickles lack it

    def undo(self) -> None:
        """Give the patched modules their own norms and rotation back. A second call does nothing."""
        while self._modules:
            instance = self._modules.pop()
            if switch := switch_of(instance):
                switch.remove(instance)

    def __repr__(self) -> str:
        reasons = "".join(f"; {reason}" for reason in dict.fromkeys(self.skipped.values()))
        return f"<Patch: {len(self.patched)} patched, {len(self.fused)} fused, {len(self.skipped)} skipped{reasons}>"


def patch(model: Any, *, fuse_norms: bool = True, keep_dtype: bool = False) -> Patch:
    """Route a model's q/k norms and rotation through `apply_cos_sin`, for training and inference.

    Only this instance changes, and its weights, config and `state_dict` do not. A module is patched
    if probes on the CPU show that it computes one of our rotations; otherwise it is listed in
    `skipped`. Modules that are patched already take the new options, and any handle undoes them.

    Args:
        model: A transformers or diffusers model, or a diffusers pipeline.
        fuse_norms: Run the RMSNorm or LayerNorm of q and k in the rotation's launch, where nothing else could tell.
        keep_dtype: Under autocast, return q and k in the projections' dtype, where the model would widen them to fp32.
    """
    options = check_flag("fuse_norms", fuse_norms), check_flag("keep_dtype", keep_dtype)
    handle, pending = Patch({}, {}), _Pending()
    for prefix, component in _components(model).items():
        survey, count = Survey(component, *options), len(handle.patched) + len(handle.skipped)
        for name, module, instance in survey.candidates():
            label = f"{prefix}.{name}".strip(".")
            try:
                switch = pending.switch_for(instance, options) or survey.switch_for(name, module, instance)
            except UnprovenError as reason:
                handle.skipped[label] = str(reason)
                continue
            if switch is not None:
                pending.add(instance, switch)
                handle.patched.append(label)
                handle._modules.append(instance)
                if switch.fusion.is_allowed(module, sharded=True):
                    handle.fused.append(label)
        if len(handle.patched) + len(handle.skipped) == count:
            unseen = "it makes rotary angles, but no code that applies them was recognised"
            handle.skipped |= {f"{prefix}.{name}".strip("."): unseen for name in rotary_modules(component)}
    pending.install()
    return handle


class _Pending:
    """The switches to install. That comes last, so that a failure leaves no module half patched."""

    def __init__(self) -> None:
        self._switches: dict[int, tuple[object, Switch]] = {}

    def switch_for(self, instance: object, options: tuple[bool, bool]) -> Switch | None:
        """The one that it has with these options, or is about to get, since modules may share a processor."""
        if id(instance) in self._switches:
            return self._switches[id(instance)][1]
        if (switch := switch_of(instance)) is not None and switch.options != options:
            switch.remove(instance)
        return switch_of(instance)

    def add(self, instance: object, switch: Switch) -> None:
        self._switches[id(instance)] = instance, switch

    def install(self) -> None:
        for instance, switch in self._switches.values():
            if switch_of(instance) is None:
                switch.install(instance)


def _components(model: Any) -> dict[str, nn.Module]:
    if isinstance(model, nn.Module):
        return {"": model}
    components = getattr(model, "components", None)
    if not isinstance(components, Mapping):
        raise wrong_type("model", model, "a torch.nn.Module or a diffusers pipeline")
    return {name: it for name, it in components.items() if isinstance(it, nn.Module)}
