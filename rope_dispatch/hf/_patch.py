"""`patch`, and the handle that it returns."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from .._base.checks import check_flag, wrong_type
from ._common.findings import UnprovenError
from ._install.attention import AttentionSwitch
from ._install.switch import unswitch
from ._read.names import processor_of, rotary_modules
from ._run.own_code import why_own_code
from ._survey import Survey


class Patch:
    """What `patch` did. Modules have their names in `named_modules()`, after their component's in a pipeline."""

    def __init__(self) -> None:
        self._proven: dict[str, nn.Module] = {}
        self._fused: set[str] = set()
        self._unproven: dict[str, str] = {}
        self._switched: list[object] = []  # attention modules or their processors

    @property
    def patched(self) -> list[str]:
        """The modules that rotate through rope_dispatch."""
        return [name for name, module in self._proven.items() if why_own_code(module) is None]

    @property
    def fused(self) -> list[str]:
        """Those of them whose q and k norms run in the same launch."""
        return [name for name in self.patched if name in self._fused]

    @property
    def skipped(self) -> dict[str, str]:
        """For each module that rotates by its own code, the reason."""
        reasons = {name: why_own_code(module) for name, module in self._proven.items()}
        return self._unproven | {name: reason for name, reason in reasons.items() if reason is not None}

    def undo(self) -> None:
        """Give the patched modules their own norms and rotation back. A second call does nothing."""
        while self._switched:
            unswitch(self._switched.pop())

    def __repr__(self) -> str:
        reasons = "".join(f"; {reason}" for reason in dict.fromkeys(self.skipped.values()))
        return f"<Patch: {len(self.patched)} patched, {len(self.fused)} fused, {len(self.skipped)} skipped{reasons}>"


def patch(model: Any, *, fuse_norms: bool = True, keep_dtype: bool = False) -> Patch:
    """Route a model's q/k norms and rotation through `apply_cos_sin`, for training and inference.

    Only this instance changes, and its weights, config and `state_dict` do not. A module is patched
    if probes on the CPU show that it computes one of our rotations; otherwise it is listed in
    `skipped`. Modules that are patched already are probed again with the new options, and any handle undoes them.
    A module runs its own code for as long as anything that its probes relied on has been replaced,
    and where the "auto" backend has no kernels for its tensors.

    Args:
        model: A transformers or diffusers model, or a diffusers pipeline.
        fuse_norms: Run the RMSNorm or LayerNorm of q and k in the rotation's launch, where nothing else could tell.
        keep_dtype: Under autocast, return q and k in the projections' dtype, where the model would widen them to fp32.
    """
    options = check_flag("fuse_norms", fuse_norms), check_flag("keep_dtype", keep_dtype)
    components, handle = _components(model), Patch()
    modules = [module for component in components.values() for module in component.modules()]
    # The probes of an earlier patch may be out of date.
    earlier = {id(instance) for instance in (*modules, *map(processor_of, modules)) if unswitch(instance)}
    # Installed last, so that a failure leaves no module half patched. Modules may share a processor.
    switches: dict[int, tuple[object, AttentionSwitch]] = {}
    for prefix, component in components.items():
        survey, count = Survey(component, *options), len(handle._proven) + len(handle._unproven)
        for name, module, instance in survey.candidates():
            label = f"{prefix}.{name}".strip(".")
            try:
                switch = survey.switch_for(module, instance, id(instance) in earlier)
            except UnprovenError as reason:
                handle._unproven[label] = str(reason)
                continue
            if switch is not None:
                chosen = switches.setdefault(id(instance), (instance, switch))[1]
                handle._proven[label] = module
                if chosen.fuses(module):
                    handle._fused.add(label)
        if len(handle._proven) + len(handle._unproven) == count:
            unseen = "it makes rotary angles, but no code that applies them was recognised"
            handle._unproven |= {f"{prefix}.{name}".strip("."): unseen for name in rotary_modules(component)}
    for instance, chosen in switches.values():
        chosen.install(instance)
        handle._switched.append(instance)
    return handle


def _components(model: Any) -> dict[str, nn.Module]:
    if isinstance(model, nn.Module):
        return {"": model}
    components = getattr(model, "components", None)
    if not isinstance(components, Mapping):
        raise wrong_type("model", model, "a torch.nn.Module or a diffusers pipeline")
    return {name: component for name, component in components.items() if isinstance(component, nn.Module)}
