"""Decides, module by module, what can be patched."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter

from torch import nn

from ..backends._torch.internals import own_parameters
from ._common.findings import UnprovenError
from ._common.functions import has_own_methods
from ._common.once import Once
from ._install.attention import AttentionSwitch
from ._probes.methods import rotating_methods
from ._probes.module_norms import norms_to_fuse, why_not_fused
from ._read.hints import Hints
from ._read.members import is_plain_helper, members_of
from ._read.names import processor_of, reads_a_table
from ._read.settings import Condition, condition_of_named_rotations
from ._read.table_flow import is_never_called, is_never_given_tables

_NOT_ASKED = "fuse_norms is off; patch again without that option"


class Survey:
    """Probes each class and norm of one model once. `switch_for` raises `UnprovenError`."""

    def __init__(self, model: nn.Module, fuse_norms: bool, keep_dtype: bool | None) -> None:
        self._model, self._fuse_norms, self._keep_dtype = model, fuse_norms, keep_dtype
        self._learned_angles = [name for name in own_parameters(model) if "freq" in name]
        self._once, self._hints = Once(), Hints()
        self._absorbed: set[nn.Module] = set()  # their callers rotate in their place
        self._has_rotations = False

    def candidates(self) -> Iterator[tuple[str, nn.Module, object]]:
        """Each module, with what would rotate for it: its attention processor, or the module itself."""
        processors = {id(processor_of(module)) for module in self._model.modules()}
        late = []
        for name, module in self._model.named_modules():
            if id(module) in processors:  # an IP-Adapter's processor is a module too
                continue
            if (processor := self._rotating_processor(name, module)) is not None:
                yield name, module, processor
                continue
            rotating = self._hints.methods_that_may_rotate(module.__class__)
            if rotating and self._parent_shows(is_never_called, name, rotating | {"forward", "__call__"}):
                continue
            if rotating and (is_plain_helper(module) or self._unmet_condition(module) is not None):
                late.append((name, module))
            else:
                yield name, module, module
        # Only now is it known which of these their callers have absorbed, and whether anything else rotates.
        yield from ((name, module, module) for name, module in late if module not in self._absorbed)

    def switch_for(self, module: nn.Module, instance: object, was_patched: bool) -> AttentionSwitch | None:
        """None if the module does not rotate. With `was_patched`, a wrapper of its method is known to reach ours."""
        cls = type(instance)
        if instance is not module and self._learned_angles:
            raise UnprovenError(f"its angles come from the parameter {self._learned_angles[0]}, so they are learned")
        if instance is module and not self._once(has_own_methods, cls):
            return None
        members = members_of(module, self._hints)
        idle = self._unmet_condition(module) if instance is module and self._hints.member_may_rotate(cls) else None
        # If nothing else rotates, an empty handle would not say why.
        why_idle = idle.explanation() if idle is not None and not self._has_rotations else None
        try:
            methods = self._once(rotating_methods, cls, instance is not module, members, self._hints)
        except UnprovenError:
            if idle is None:
                raise
            if why_idle is not None:
                raise UnprovenError(why_idle) from None
            return None
        if not methods:
            return None
        norms = norms_to_fuse(module, methods, self._once)
        unfused = None if norms else why_not_fused(module, methods, self._once)
        if not self._fuse_norms and (norms or unfused):
            norms, unfused = {}, _NOT_ASKED
        methods = {name: method._replace(why_idle=why_idle) for name, method in methods.items()}
        # Like layers get one subclass, so that the compiler sees them as alike.
        key = cls, members, tuple((attribute, id(kind)) for attribute, kind in norms.items()), unfused, why_idle
        switch = self._once(AttentionSwitch, cls, methods, norms, self._keep_dtype, unfused, key=key)
        if not was_patched:
            switch.check_reaches(instance)
        self._has_rotations |= idle is None
        absorbed = (path for path, _ in members if any(path in method.absorbed for method in methods.values()))
        self._absorbed.update(part for path in absorbed for part in _modules_at(module, path))
        return switch

    def _rotating_processor(self, name: str, module: nn.Module) -> object | None:
        processor = processor_of(module)
        if processor is None or not self._once(self._hints.processor_rotates, type(processor)):
            return None
        # One that names no table makes its own, or has another word for it.
        may_lack_tables = self._once(reads_a_table, inspect.unwrap(type(processor).__call__))
        return None if may_lack_tables and self._parent_shows(is_never_given_tables, name, type(module)) else processor

    def _unmet_condition(self, module: nn.Module) -> Condition | None:
        condition = self._once(condition_of_named_rotations, type(module))
        return None if condition is None or condition.may_hold(module) else condition

    def _parent_shows(self, test: Callable[..., bool], name: str, of_child: object) -> bool:
        parent, _, attribute = name.rpartition(".")
        return bool(name) and self._once(test, type(self._model.get_submodule(parent)), attribute, of_child)


def _modules_at(module: nn.Module, path: str) -> Iterable[nn.Module]:
    member = attrgetter(path)(module)
    return [member] if isinstance(member, nn.Module) else []
