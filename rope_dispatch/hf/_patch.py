"""`patch`, and the handle that it returns."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import nn

from .._base.checks import check_flag, wrong_type
from ._common.findings import UnprovenError
from ._common.origins import origin_of
from ._install.attention import AttentionSwitch
from ._install.switch import switch_of, unswitch
from ._read.names import processor_of, rotary_modules
from ._run.record import Call
from ._survey import Survey


class Patch:
    """The handle that `patch` returns. Printing it gives the counts of modules, and the reasons.

    Its attributes say what each module's last call did, or what its first will do, as far as that can be known.
    Modules have their names in `named_modules()`, after their component's in a pipeline. A module whose last call
    rotated nothing is in none of the attributes.

    Example:
        >>> from transformers import Qwen3Config, Qwen3Model
        >>> model = Qwen3Model(Qwen3Config(vocab_size=8, hidden_size=32, intermediate_size=32, num_hidden_layers=1))
        >>> handle = rd.hf.patch(model, fuse_norms=False)
        >>> handle.patched, handle.fused, handle.skipped
        (['layers.0.self_attn'], [], {})
    """

    def __init__(self) -> None:
        self._proven: dict[str, tuple[nn.Module, object]] = {}  # each module, with itself or its processor
        self._unproven: dict[str, str] = {}
        self._switched: list[object] = []

    @property
    def patched(self) -> list[str]:
        """The modules that rotate through rope_dispatch."""
        return list(self._served())

    @property
    def fused(self) -> list[str]:
        """The patched modules whose q and k norms run in the same launch."""
        served = self._served().items()
        return [name for name, call in served if call.unfused is None and switch_of(self._proven[name][1]).norms]

    @property
    def unfused(self) -> dict[str, str]:
        """For each patched module that runs its own q and k norms, the reason."""
        return {name: call.unfused for name, call in self._served().items() if call.unfused is not None}

    @property
    def skipped(self) -> dict[str, str]:
        """For each module that rotates by its own code, the reason."""
        return self._unproven | {name: call.skipped for name, call in self._calls().items() if call.skipped is not None}

    def undo(self) -> None:
        """Give the patched modules their own norms and rotation back. A second call does nothing.

        Example:
            >>> from transformers import Qwen3Config, Qwen3Model
            >>> model = Qwen3Model(Qwen3Config(vocab_size=8, hidden_size=32, intermediate_size=32, num_hidden_layers=1))
            >>> handle = rd.hf.patch(model)
            >>> handle.undo()
            >>> handle.patched
            []
        """
        while self._switched:
            unswitch(self._switched.pop())

    def __repr__(self) -> str:
        unfused, skipped = self.unfused, self.skipped
        counts = f"{len(self.patched)} patched, {len(self.fused)} fused, {len(unfused)} unfused, {len(skipped)} skipped"
        lines = [
            f"\n  {count} {outcome}, such as {next(name for name in reasons if reasons[name] == reason)}: {reason}"
            for outcome, reasons in (("unfused", unfused), ("skipped", skipped))
            for reason, count in Counter(reasons.values()).items()
        ]
        return f"<Patch: {counts}{''.join(lines)}>"

    def _served(self) -> dict[str, Call]:
        return {name: call for name, call in self._calls().items() if call.is_served and call.skipped is None}

    def _calls(self) -> dict[str, Call]:
        return {name: _call_of(module, instance) for name, (module, instance) in self._proven.items()}


def _call_of(module: nn.Module, instance: object) -> Call:
    """A call that never reaches the patch leaves no record, so what bypasses the patch comes first."""
    if (switch := switch_of(instance)) is None:
        return Call(skipped="the patch has been undone")
    if instance is not module and (processor := processor_of(module)) is not instance:
        return Call(skipped=f"it has a new processor, {origin_of(processor)}; patch again")
    call: Call = switch.last_call(module)
    return Call(skipped=reason) if (reason := switch.why_bypassed(instance, call.wrapper)) else call


def patch(model: Any, *, fuse_norms: bool = True, keep_dtype: bool | None = None) -> Patch:
    """Route a model's q/k norms and rotation through `apply_cos_sin`, for training and inference.

    Only this instance changes, and its weights, config and `state_dict` do not. A module is patched
    if probes show that it computes one of our rotations; otherwise it is listed in the handle's
    `skipped`. Modules that are patched already are probed again with the new options, and any handle undoes them.
    Code that is replaced later is probed too. A module runs its own code wherever that is not proven,
    and where the "auto" backend has no kernels for its tensors.

    Args:
        model: Any module, such as a transformers or diffusers model, or a diffusers pipeline.
        fuse_norms: Run the RMSNorm or LayerNorm of q and k in the rotation's launch, where nothing else could tell.
        keep_dtype: Under autocast, whether q and k stay in the projections' dtype, where the model would widen them to
            fp32. By default they do wherever attention would only narrow them again.

    Returns:
        A `Patch`, which says what became of each module, and can undo the change.

    Raises:
        TypeError: `model` is neither a module nor a pipeline, or an option is not a bool. A module that cannot be
            patched raises nothing, so look at the handle.

    Example:
        >>> from transformers import Qwen3Config, Qwen3Model
        >>> model = Qwen3Model(Qwen3Config(vocab_size=8, hidden_size=32, intermediate_size=32, num_hidden_layers=1))
        >>> rd.hf.patch(model)
        <Patch: 1 patched, 1 fused, 0 unfused, 0 skipped>
    """
    fuse_norms = check_flag("fuse_norms", fuse_norms)
    keep_dtype = None if keep_dtype is None else check_flag("keep_dtype", keep_dtype)
    components, handle = _components(model), Patch()
    modules = [module for component in components.values() for module in component.modules()]
    # The probes of an earlier patch may be out of date.
    earlier = {id(instance) for instance in (*modules, *map(processor_of, modules)) if unswitch(instance)}
    # Installed last, so that a failure leaves no module half patched. Modules may share a processor.
    switches: dict[int, tuple[object, AttentionSwitch]] = {}
    for prefix, component in components.items():
        survey, count = Survey(component, fuse_norms, keep_dtype), len(handle._proven) + len(handle._unproven)
        for name, module, instance in survey.candidates():
            label = f"{prefix}.{name}".strip(".")
            try:
                switch = survey.switch_for(module, instance, id(instance) in earlier)
            except UnprovenError as reason:
                handle._unproven[label] = str(reason)
                continue
            if switch is not None:
                switches.setdefault(id(instance), (instance, switch))[1].last_calls[id(module)] = None
                handle._proven[label] = module, instance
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
