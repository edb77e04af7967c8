"""Decides, module by module, what can be patched."""

from collections.abc import Iterator

from torch import nn

from ..backends._torch.internals import own_parameters
from ._common.findings import UnprovenError
from ._common.once import Once
from ._install.attention import AttentionSwitch
from ._probes.methods import rotating_methods
from ._probes.module_norms import norms_to_fuse, why_not_fused
from ._read.names import processor_of, processor_rotates
from ._read.table_flow import is_never_given_tables

_NOT_ASKED = "fuse_norms is off; patch again without that option"


class Survey:
    """Probes each class and norm of one model once. `switch_for` raises `UnprovenError`."""

    def __init__(self, model: nn.Module, fuse_norms: bool, keep_dtype: bool) -> None:
        self._model, self._fuse_norms, self._keep_dtype = model, fuse_norms, keep_dtype
        self._learned_angles = [name for name in own_parameters(model) if "freq" in name]
        self._once = Once()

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
        norms = norms_to_fuse(module, methods, self._once)
        unfused = None if norms else why_not_fused(module, methods, self._once)
        if not self._fuse_norms and (norms or unfused):
            norms, unfused = {}, _NOT_ASKED
        # Like layers get one subclass, so that the compiler sees them as alike.
        key = cls, tuple((attribute, id(kind)) for attribute, kind in norms.items()), unfused
        switch = self._once(AttentionSwitch, cls, methods, norms, self._keep_dtype, unfused, key=key)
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
