"""Finds the modules that make a layer's cos and sin, and sees which of their columns are equal."""

import copy
import inspect
import re
from collections.abc import Iterator
from types import MethodType

import torch
from torch import Tensor, nn

from ...backends._torch.internals import own_buffers, own_modules, unshare_members
from .._common.findings import REPEATED_COLUMNS, UnprovenError, twin_columns
from .isolation import isolated, seeded

_ROTARY_NAME = re.compile(r"[Rr]otary|Rope|RoPE|(?<![A-Za-z])rope")
_CONTAINERS = nn.ModuleList, nn.ModuleDict
_TOKENS = 11
# Text, M-RoPE with its axes first, and image patches with their axes last. Every axis gets its own positions.
_POSITION_SHAPES = [
    shape
    for axes in range(1, 9)
    for shape in ((axes, _TOKENS), (axes, 2, _TOKENS), (_TOKENS, axes), (2, _TOKENS, axes))
]


def trace_tables(model: nn.Module, name: str) -> tuple[dict[str, nn.Module], list[nn.Module]]:
    """The rotary modules that may feed module `name`, and the modules that their tables pass through.

    The search goes up from that module, to the nearest whole model that has any.
    """
    sources: dict[str, nn.Module] = {}
    path = []
    parts = name.split(".") if name else []
    for depth in range(len(parts), -1, -1):
        owner = model.get_submodule(".".join(parts[:depth]))
        path.append(owner)
        sources |= {".".join([*parts[:depth], child]): module for child, module in _rotary_children(owner)}
        if sources and hasattr(owner, "base_model_prefix"):
            break
    return sources, path


def equal_columns(rotary: nn.Module) -> set[str]:
    """The kinds of repeated columns that all its tables have.

    Raises `UnprovenError` with the rest of a sentence that starts with the module's name.
    """
    if next(rotary.parameters(), None) is not None:
        raise UnprovenError("has parameters, so its tables may change")
    kinds: set[str] = set(REPEATED_COLUMNS)
    with isolated(), torch.no_grad():
        stand_in = _copy_on_cpu(rotary)
        for options in _layer_options(stand_in):
            tables = [table for shape in _POSITION_SHAPES for table in _cos_and_sin(stand_in, shape, options)]
            if not tables:
                raise UnprovenError("does not make cos and sin from positions")
            kinds = {kind for kind in kinds if all(_repeats(table, kind) for table in tables)}
    return kinds


def rotary_specimen(rotary: nn.Module) -> nn.Module:
    """A CPU copy with no hooks or wrappers, and with frequencies that all differ."""
    specimen = object.__new__(type(rotary))
    vars(specimen).update({name: value for name, value in vars(rotary).items() if not callable(value)})
    vars(specimen).pop("_hf_hook", None)  # accelerate's holds all the offloaded weights
    nn.Module.__init__(specimen)
    own_buffers(specimen).update(own_buffers(rotary))
    with isolated():
        for state in (vars(specimen), own_buffers(specimen)):
            for name, value in state.items():
                if isinstance(value, Tensor):
                    state[name] = _values(value.to("meta") if value.is_floating_point() else value)
    return specimen


def rotary_modules(model: nn.Module) -> list[str]:
    """The names of the modules that are named for RoPE."""
    return [name for name, module in model.named_modules() if _is_named_for_rope(name.rpartition(".")[2], module)]


def _is_named_for_rope(name: str, module: nn.Module) -> bool:
    return not isinstance(module, _CONTAINERS) and _ROTARY_NAME.search(f"{name} {type(module).__name__}") is not None


def _rotary_children(owner: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in owner.named_children():
        if _is_rotary(name, child):
            yield name, child
        elif isinstance(child, _CONTAINERS):
            yield from ((f"{name}.{key}", entry) for key, entry in child.named_children() if _is_rotary(name, entry))


def _is_rotary(name: str, module: nn.Module) -> bool:
    if isinstance(module, _CONTAINERS) or any(isinstance(inner, nn.Linear) for inner in module.modules()):
        return False
    return _is_named_for_rope(name, module) or any(buffer.endswith("inv_freq") for buffer in own_buffers(module))


def _copy_on_cpu(module: nn.Module) -> nn.Module:
    """A copy to run in the module's place: dynamic NTK and LongRoPE change their frequencies when called."""
    stand_in = copy.copy(module)
    unshare_members(stand_in)
    state = vars(stand_in)
    for members in (state, own_buffers(stand_in)):
        members.update({name: _values(value) for name, value in members.items() if isinstance(value, Tensor)})
    children = own_modules(stand_in)
    children.update({name: _copy_on_cpu(child) for name, child in children.items() if child is not None})
    if "forward" in state:
        forward = state.get("_old_forward", state["forward"])  # accelerate's wrapper only moves tensors
        if not isinstance(forward, MethodType) or forward.__self__ is not module:
            raise UnprovenError("has had its forward replaced")
        state["forward"] = MethodType(forward.__func__, stand_in)
    return stand_in


def _values(tensor: Tensor) -> Tensor:
    """A CPU copy. Frequencies that are not loaded yet are made up, since zeros would make all columns equal."""
    if not tensor.is_floating_point():
        return torch.zeros(tensor.shape, dtype=tensor.dtype) if tensor.is_meta else tensor.to("cpu", copy=True)
    if not tensor.is_meta:
        values = tensor.to("cpu", torch.float32, copy=True)
        if values.isfinite().all() and values.any():
            return values
    return torch.rand(tensor.shape, dtype=torch.float32, generator=seeded())


def _layer_options(rotary: nn.Module) -> list[dict[str, str]]:
    if "layer_type" not in inspect.signature(rotary.forward).parameters:
        return [{}]
    matches = (re.fullmatch(r"(.+)(?<!original)_inv_freq", name) for name in own_buffers(rotary))
    return [{"layer_type": match[1]} for match in matches if match] or [{}]


def _cos_and_sin(rotary: nn.Module, shape: tuple[int, ...], options: dict[str, str]) -> list[Tensor]:
    positions = torch.randint(1, 30, shape, generator=seeded())
    try:
        tables = rotary(torch.zeros(2, _TOKENS, 8, dtype=torch.float32), positions, **options)
    except Exception:  # each module takes only some of the shapes
        return []
    is_pair = isinstance(tables, tuple | list) and [isinstance(table, Tensor) for table in tables] == [True, True]
    return list(tables) if is_pair else []


def _repeats(table: Tensor, kind: str) -> bool:
    is_even = table.ndim > 0 and table.shape[-1] % 2 == 0
    return is_even and torch.allclose(*twin_columns(table, kind), rtol=1e-6, atol=0)
