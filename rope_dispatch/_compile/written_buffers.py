"""While AOTAutograd traces: whether an op may write a tensor where it lies.

Where Inductor (2.9 to 2.16) cannot let an op write a buffer, it writes a copy. It misplaces that copy if the buffer
does not start its storage. And it takes each symbolic offset that it is asked for to be 0.
"""

from typing import Any

import torch
from torch import Tensor

from ..backends._torch.internals import (
    copy_outside_inductors_kernels,
    example_value,
    fix_symbols,
    free_symbols,
    traced_base,
    tracked_inputs,
)

_BYTES_ONLY = torch.float8_e8m0fnu, torch.float4_e2m1fn_x2  # Inductor has no code to copy these
_aten = torch.ops.aten
_NEVER_AN_INPUT = {_aten.mm.default, _aten.addmm.default, _aten.bmm.default}


def stand_in(target: Tensor) -> Tensor:
    """A new tensor for an op to write in the target's place."""
    return torch.empty_like(target, dtype=torch.uint8 if target.dtype in _BYTES_ONLY else None)


def copy_to(target: Tensor, result: Tensor) -> Tensor:
    """The result may be the bytes of codes."""
    (target if result.dtype == target.dtype else target.view(torch.uint8)).copy_(result)
    return target


def place_in_buffer(target: Tensor, constants: set[object]) -> tuple[Tensor, int] | None:
    """The buffer, and the target's offset in it. That may depend on `constants`, which the graph then guards on."""
    buffer, node = traced_base(target)
    if node is not None and target.dtype in _BYTES_ONLY:
        copy_outside_inductors_kernels(target.dtype)
    if node is None or buffer.dtype != target.dtype or target.dtype == torch.float8_e8m0fnu or _may_be_a_slice(node):
        return None
    inputs = (tracked.fake for tracked in tracked_inputs(node.meta["val"]) if isinstance(tracked.fake, Tensor))
    guarded = free_symbols(*(tensor.storage_offset() for tensor in inputs))  # by `guard_offsets_of_aliases`
    if free_symbols(offset := target.storage_offset()) - constants - guarded:
        return None
    return (buffer, example_value(offset)) if fix_symbols(offset) else None


def _may_be_a_slice(buffer: torch.fx.Node) -> bool:
    """Inductor drops an op that changes nothing, such as a clone, and then writes what that op was given."""
    waiting, seen = [buffer], {buffer}
    while waiting:
        value = (node := waiting.pop()).meta.get("val")
        if isinstance(value, Tensor) and (free_symbols(offset := value.storage_offset()) or offset != 0):
            return True
        sources = [] if node.target in _NEVER_AN_INPUT else [it for it in node.all_input_nodes if it not in seen]
        sources = [it for it in sources if getattr(node.target, "is_view", False) or _may_be_same(value, it)]
        waiting += sources
        seen.update(sources)
    return False


def _may_be_same(value: Any, source: torch.fx.Node) -> bool:
    """Either may be an op's several results."""
    ours, theirs = (it if isinstance(it, tuple | list) else [it] for it in (value, source.meta.get("val")))
    return not _forms(ours).isdisjoint(_forms(theirs))


def _forms(values: Any) -> set[tuple[torch.dtype, int]]:
    return {(value.dtype, example_value(value.numel())) for value in values if isinstance(value, Tensor)}
