"""Decides, module by module, what can be patched."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from torch import nn

from ..backends._torch.internals import own_parameters
from ._common.findings import NormKind, UnprovenError
from ._install.attention import AttentionSwitch
from ._probes.methods import RotatingMethod, rotating_methods
from ._probes.norm import may_be_a_norm, outline, recognise_norm
from ._read.flow import Method
from ._read.names import processor_of, processor_rotates
from ._read.table_flow import is_never_given_tables

Answer = TypeVar("Answer")


class Survey:
    """Probes each class and norm of one model once. `switch_for` raises `UnprovenError`."""

    def __init__(self, model: nn.Module, fuse_norms: bool, keep_dtype: bool) -> None:
        self._model, self._fuse_norms, self._keep_dtype = model, fuse_norms, keep_dtype
        self._learned_angles = [name for name in own_parameters(model) if "freq" in name]
        self._outcomes: dict[object, Any] = {}

    def candidates(self) -> Iterator[tuple[str, nn.Module, object]]:
        """Each module, with what would rotate for it: its attention processor, or the module itself."""
        processors = {id(processor_of(module)) for module in self._model.modules()}
        for name, module in self._model.named_modules():
            if id(module) not in processors:  # an IP-Adapter's processor is a module too
                processor = self._rotating_processor(name, module)
                yield name, module, module if processor is None else processor

    def switch_for(self, module: nn.Module, instance: object, was_patched: bool) -> AttentionSwitch | None:
        """None if the module does not rotate. With `was_patched`, a wrapper of its method is known to reach ours."""
        cls = type(instance)
        if instance is not module and self._learned_angles:
            raise UnprovenError(f"its angles come from the parameter {self._learned_angles[0]}, so they are learned")
        if not (methods := self._once(rotating_methods, cls, instance is not module)):
            return None
        norms = self._norms(module, methods) if self._fuse_norms else {}
        # Like layers get one subclass, so that the compiler sees them as alike.
        key = cls, tuple((attribute, id(kind)) for attribute, kind in norms.items())
        switch = self._once(AttentionSwitch, cls, methods, norms, self._keep_dtype, key=key)
        if not was_patched:
            switch.check_reaches(instance)
        return switch

    def _rotating_processor(self, name: str, module: nn.Module) -> object | None:
        processor = processor_of(module)
        if processor is None or not processor_rotates(type(processor)):
            return None
        parent, _, attribute = name.rpartition(".")
        owner = type(self._model.get_submodule(parent))
        return None if name and self._once(is_never_given_tables, owner, attribute, type(module)) else processor

    def _norms(self, module: nn.Module, methods: dict[str, RotatingMethod]) -> dict[str, NormKind]:
        """The norms beside a method's rotations: those of all the rotated tensors, or none."""
        fused: dict[str, NormKind] = {}
        for method in (rotating.source for rotating in methods.values() if rotating.source is not None):
            members = {name: getattr(module, name, None) for name in self._once(Method.called_attributes, method)}
            kinds = {name: kind for name, member in members.items() if (kind := self._kind(member)) is not None}
            absent = {name for name, member in members.items() if member is None or type(member) is nn.Identity}
            if kinds and (flow := self._once(Method.flow, method, frozenset(kinds.keys() | absent))).is_complete:
                fused |= {name: kind for name, kind in kinds.items() if name in flow.norm_attributes}
        return fused

    def _kind(self, norm: object) -> NormKind | None:
        if not isinstance(norm, nn.Module) or not may_be_a_norm(norm):
            return None
        return self._once(recognise_norm, norm, key=outline(norm))

    def _once(self, probe: Callable[..., Answer], *args: object, key: object = None) -> Answer:
        """Remembers what a probe returns, or its refusal, by `key` or else by the arguments."""
        if (key := (probe, key or args)) not in self._outcomes:
            try:
                self._outcomes[key] = probe(*args)
            except UnprovenError as reason:
                self._outcomes[key] = reason
        if isinstance(outcome := self._outcomes[key], UnprovenError):
            raise UnprovenError(*outcome.args)
        return cast(Answer, outcome)
