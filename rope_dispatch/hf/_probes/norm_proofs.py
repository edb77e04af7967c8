"""Probes a norm in the middle of a model's call, once for each state that it is found in."""

import contextlib
import contextvars
import functools
from collections.abc import Mapping
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd import set_multithreading_enabled

from ...backends._torch.devices import beside_captures, is_capturing
from ...backends._torch.internals import PLAIN_TENSORS, in_backward
from ...backends._torch.threads import in_new_threads
from .._common.dependencies import Dependencies
from .._common.findings import UnprovenError
from .._common.norm_code import dependencies_of, methods_in_use
from .._common.norm_kind import NormKind, bound_methods, outline, weights_of
from .._common.origins import may_call, origin_of
from .._run.adapted import NEEDS_A_CALL
from .._run.fused_norm import FusedNorm
from .isolation import NoAddresses
from .norm import CPU, probe_norm
from .norm_trials import CannotRunError, SideEffectError

_MOST_PROBES = 64


class _Proof(NamedTuple):
    outcome: FusedNorm | str
    dependencies: Dependencies
    methods: dict[str, Any]

    def holds_for(self, module: nn.Module) -> bool:
        return (not self.methods or self.methods.items() <= bound_methods(module).items()) and self.dependencies.hold()


class NormProofs:
    """Shared by the like layers of one model."""

    def __init__(self, kinds: Mapping[str, NormKind]) -> None:
        self._proofs: dict[object, list[_Proof]] = {}  # the latest comes first
        self._probes_left = _MOST_PROBES
        self._forwards = {_code_of(getattr(kind.cls, "forward", None)) for kind in kinds.values()}
        # By class and `forward`. Such code changes its own state, so it would be probed at each call.
        self._impure: dict[object, str] = {}

    def __call__(self, module: nn.Module, device: torch.device, width: int | None) -> FusedNorm | str:
        """What the module computes now, or why it cannot be fused. `width` is that of its input, if that is known."""
        weights = [weight for weight in weights_of(module).values() if weight is not None]
        key = outline(module), device.type, None if weights else width
        proofs = self._proofs.get(key, [])
        for proof in proofs:
            if proof.holds_for(module):
                return proof.outcome
        forward = getattr(module.forward, "__func__", None)
        if reason := self._impure.get((type(module), forward)) or self._why_not_probed(module, forward):
            return reason
        if proofs and in_backward():  # a recomputation runs the ops that its forward pass did, though a cache has grown
            return proofs[0].outcome
        if in_backward() or is_capturing(device):
            return "cannot be probed in a backward pass or a CUDA graph's capture; run a forward pass before that"
        if width is None and any(weight.numel() == 0 for weight in weights):
            return NEEDS_A_CALL
        # A part of a larger buffer may be a shard, and a kernel is given no width but one that it is made for.
        if width is None and weights and weights[0].nbytes == weights[0].untyped_storage().nbytes():
            width = weights[0].shape[-1] if weights[0].ndim else None
        # A new thread has none of the caller's modes, nor a checkpoint's hooks on saved tensors.
        probe = functools.partial(contextvars.copy_context().run, self._probe, module, device, width)
        try:
            (proof,) = in_new_threads(probe)
        except UnprovenError as error:
            return self._impure.setdefault((type(module), forward), str(error))
        if proof.outcome is not NEEDS_A_CALL or not weights:
            self._probes_left -= 1
            self._proofs[key] = [proof, *proofs]
        if not isinstance(proof.outcome, str):
            self._forwards.add(_code_of(forward))
        return proof.outcome

    def _why_not_probed(self, module: nn.Module, forward: Any) -> str | None:
        # A wrapper is there to do something more, which even a probe's calls should not set off.
        code, is_bound = _code_of(forward), "forward" in vars(module)
        wrapped = {*self._forwards, _code_of(type(module).forward)} - {code}
        if any(may_call(forward, it) for it in wrapped if it) or (is_bound and code and "forward" in code.co_names):
            remedy = "remove that wrapper" if is_bound else "patch again to have that probed"
            return f"has its forward wrapped by {origin_of(forward)}; {remedy}"
        if self._probes_left == 0:
            return f"has been found in more than {_MOST_PROBES} states; patch again"
        return None

    def _probe(self, module: nn.Module, device: torch.device, width: int | None) -> _Proof:
        """Raises `UnprovenError` for code that cannot be watched, or that has side effects."""
        methods = methods_in_use(module)
        outcome: FusedNorm | str
        try:
            dependencies = dependencies_of(module, methods)
            kind = _kind_on(device, module, methods, dependencies, width)
            outcome = NEEDS_A_CALL if kind is None else _fused(module, kind, dependencies.names)
        except SideEffectError:
            raise
        except UnprovenError as reason:
            outcome = str(reason)
        return _Proof(outcome, dependencies_of(module, methods), methods)


def _kind_on(
    device: torch.device, module: nn.Module, methods: dict[str, Any], dependencies: Dependencies, width: int | None
) -> NormKind | None:
    """The CPU comes first, since a probe elsewhere waits for the device. None if that must wait for a call."""
    if device.type == "cpu":
        return probe_norm(module, methods, dependencies.names)
    if not dependencies.uses_triton:
        with contextlib.suppress(CannotRunError), NoAddresses():
            return probe_norm(module, methods, dependencies.names, CPU)
    if width is None or device.type == "meta":
        return None
    # The backward pass stays on this thread, since the device's own may be busy with the model.
    with torch.accelerator.device_index(device.index), beside_captures(device), set_multithreading_enabled(False):
        return probe_norm(module, methods, dependencies.names, device, width)


def _fused(module: nn.Module, kind: NormKind, names: set[str]) -> FusedNorm | str:
    norm = FusedNorm(kind, names, weights_of)
    unseen = [name for name, value in vars(module).items() if name in norm.lacked and type(value) not in PLAIN_TENSORS]
    return f"reads its attribute {unseen[0]}, which a probe cannot replace" if unseen else norm


def _code_of(function: object) -> CodeType | None:
    return getattr(function, "__code__", None)
