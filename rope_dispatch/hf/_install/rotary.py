"""The subclass for a rotary module. It notes that its tables repeat their columns, so no layer checks them."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from ..._base.tracing import is_traced
from ...backends._torch.internals import own_buffers, own_modules, own_parameters
from .._common.dependencies import Dependencies
from .._common.findings import UnprovenError
from .._probes.rotary import equal_columns, rotary_specimen
from .._run.table_memory import is_free_to_read, memory_of
from .switch import Replacement, Switch


class RotarySwitch(Switch):
    """Raises `UnprovenError` unless the module's code repeats its columns whatever the frequencies are."""

    def __init__(self, rotary: nn.Module) -> None:
        if own_modules(rotary):
            raise UnprovenError("has modules of its own")
        base, self.specimen = type(rotary), rotary_specimen(rotary)
        repeats, plain = dict.fromkeys(equal_columns(self.specimen), True), base.forward
        dependencies = Dependencies()
        # An instance's own forward runs outside the subclass's.
        names = dependencies.follow_class(base) - {"forward", "training"}
        settings = _settings(rotary, names)

        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            tables = plain(module, *args, **kwargs)
            is_pair = type(tables) is tuple and len(tables) == 2 and all(map(torch.is_tensor, tables))
            if not is_pair or is_free_to_read(tables[0]) or is_traced() or _settings(module, names) != settings:
                return tables
            cos, sin = map(_with_version, tables)
            memory_of(cos, sin).repeats.update(repeats)
            return cos, sin

        super().__init__(base, {"forward": Replacement(lambda *call: forward, dependencies)})


def rotary_switch(rotary: nn.Module) -> RotarySwitch | None:
    with contextlib.suppress(UnprovenError):
        return RotarySwitch(rotary)
    return None


def _with_version(table: Tensor) -> Tensor:
    """The table with a version counter. One from inference mode has none, so a hook could write to it unseen."""
    if type(table) is not Tensor or not table.is_inference():
        return table
    with torch.inference_mode(False):
        return table.new_empty(0).set_(table.untyped_storage(), table.storage_offset(), table.shape, table.stride())


def _settings(value: Any, names: frozenset[str], depth: int = 3) -> object:
    """The state that could change which columns are equal. That leaves out the values of tensors and floats."""
    cls = type(value)  # `isinstance` would go through a config's slow `__getattribute__`
    if cls is int or cls is str:
        return value
    if issubclass(cls, float):
        return float
    if issubclass(cls, Tensor):
        return value.shape
    if depth and issubclass(cls, (list, tuple)):
        return [_settings(entry, names, depth - 1) for entry in value]
    if depth and issubclass(cls, dict):
        return {key: _settings(entry, names, depth - 1) for key, entry in value.items()}
    is_module = issubclass(cls, nn.Module)
    if not depth or (callable(value) and not is_module) or (state := getattr(value, "__dict__", None)) is None:
        return value
    if is_module:
        state = state | own_buffers(value) | own_parameters(value) | own_modules(value)
    return {name: _settings(state[name], names, depth - 1) for name in names.intersection(state)}
