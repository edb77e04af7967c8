"""DTensors: each rank works on its own shard, with the positions of its own tokens."""

from __future__ import annotations  # torch 2.9 cannot compile a `|` in the signature of an inner function

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._base.access import check_overwritable
from .._base.options import changed
from .._base.tracing import needs_grad
from .._dispatch.bad_indices import check_int_positions
from .._ops.call import OWN_ANGLES, Call, Checked
from .._ops.common import table_of
from .._ops.run import DryRun
from ..backends._support.torch_internals import strided_shard_class
from ..backends.job import ABSENT, Operand
from .saved_copy import saved_copy

_StridedShard = strided_shard_class()
BATCH, SEQUENCE, HEADS = range(3)  # as in `Operand.axes`
# For each dimension of the mesh, the axis that it splits, or None.
Splits = list[int | None]


def run(call: Call, checked: Checked, apply: Callable[[Call], Any]) -> Any:
    """Every check uses global shapes, so that all ranks raise or none does."""
    splits = _check_placements(checked)
    options, table, operands = call.options, table_of(call.options), checked.operands
    needs_autograd = needs_grad(checked.tensors().values())
    if needs_autograd:
        check_overwritable(checked.tensors(), checked.written)
    # Autograd does not allow a write to a local view.
    writes_locally = options.inplace and not needs_autograd and not torch.compiler.is_compiling()

    activations: list[Tensor | None] = [None] * len(call.activations)
    for place, (name, operand) in enumerate(operands.items()):
        # k_pe goes to every head of k, so each rank holds a part of its gradient.
        users = splits["kv" if name == "k_pe" else name]
        local = _local(name, operand, splits[name], users, checked)
        # The gradients of a norm and of a table need the heads as they were before an in-place call.
        is_needed = name in checked.norms or needs_grad([table.cos, table.sin])
        activations[place] = saved_copy(local) if needs_autograd and name in checked.written and is_needed else local
    cos, sin, positions = _local_angles(call, checked, splits)
    changes: dict[str, Any] = {"cos": cos, "sin": sin, "layout": checked.grid.layout, "inplace": writes_locally}
    changes |= {f"{name}_weight": _local_weight(name, splits[name], checked) for name in checked.norms}
    outputs = apply(Call(call.op, call.order, tuple(activations), positions, None, changed(options, changes)))
    if isinstance(call.order, DryRun):
        return outputs

    on_meta = [None if it is None else _on_meta(it) for it in call.activations]
    sources = [inputs[0] for inputs in call.op.results]
    results: list[Tensor | None] = []
    for name, local, whole in zip(sources, outputs, checked.allocate(*on_meta), strict=True):
        if whole is None:
            results.append(None)
            continue
        source: Any = operands[name].tensor
        if name in checked.written and writes_locally:
            torch.autograd.graph.increment_version(source)
            results.append(source)
            continue
        geometry: dict[str, Any] = {"shape": whole.shape, "stride": whole.stride()}
        result = DTensor.from_local(local, source.device_mesh, source.placements, run_check=False, **geometry)
        results.append(source.copy_(result) if name in checked.written else result)
    return tuple(results)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _mesh(checked: Checked) -> Any:
    leader: Any = checked.grid.leader
    return leader.device_mesh


def _splits_of(name: str, operand: Operand, checked: Checked) -> Splits:
    tensor: Any = operand.tensor
    if tensor.device_mesh != _mesh(checked):
        raise ValueError(f"{name} must be on q's device mesh, {_mesh(checked)}, got {tensor.device_mesh}")
    splits: Splits = []
    for placement in tensor.placements:
        is_strided = isinstance(placement, _StridedShard)  # in torch 2.9 it equals a plain shard
        if not is_strided and placement in [Shard(dim) for dim in operand.axes if dim != ABSENT]:
            splits.append(operand.axes.index(placement.dim))
        elif placement.is_replicate():
            splits.append(None)
        else:
            raise ValueError(f"{name} must be replicated, or sharded on batch, sequence or heads, got {placement!r}")
    return splits


def _tokens(splits: Splits) -> Splits:
    return [None if axis == HEADS else axis for axis in splits]


def _check_placements(checked: Checked) -> dict[str, Splits]:
    for name, operand in checked.operands.items():
        if not isinstance(operand.tensor, DTensor):
            raise TypeError(f"{name} must be a DTensor, since another argument is one")
    splits = {name: _splits_of(name, operand, checked) for name, operand in checked.operands.items()}
    for name in splits:
        if _tokens(splits[name]) != _tokens(splits["q"]):
            raise ValueError(f"{name} must be sharded on batch and sequence as q is, got {_described(checked, name)}")
    if HEADS in splits.get("k_pe", ()):
        raise ValueError(f"k_pe is shared by all heads, so it must stay whole, got {_described(checked, 'k_pe')}")
    return splits


def _described(checked: Checked, name: str) -> str:
    tensors: dict[str, Any] = checked.tensors()
    return f"{tensors[name].placements} beside q's {tensors['q'].placements}"


def _placements(operand: Operand, splits: Splits) -> list[Placement]:
    return [Replicate() if axis is None else Shard(operand.axes[axis]) for axis in splits]


def _local(name: str, operand: Operand, wanted: Splits, users: Splits, checked: Checked) -> Tensor:
    """This rank's part. Cutting it from a replica needs no communication; anything else is refused."""
    mesh, tensor = _mesh(checked), operand.tensor
    if not isinstance(tensor, DTensor):
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
    held = _splits_of(name, Operand(tensor, operand.axes), checked)
    if held != wanted and any(axis is not None for axis in held):
        raise ValueError(f"{name} must be replicated, or sharded as q's tokens are, got {_described(checked, name)}")
    placements = _placements(operand, wanted)
    if held != wanted:
        tensor = tensor.redistribute(mesh, placements)
    gradient: Sequence[Placement] = [
        Partial() if axis is None and user is not None else placement
        for axis, user, placement in zip(wanted, users, placements, strict=True)
    ]
    local: Tensor = tensor.to_local(grad_placements=gradient)
    return local


def _local_weight(name: str, users: Splits, checked: Checked) -> Tensor:
    weight = checked.norms[name].weight
    if not isinstance(weight, DTensor) and not needs_grad([weight]):
        return weight
    if isinstance(weight, DTensor) and not all(placement.is_replicate() for placement in weight.placements):
        raise ValueError(f"{name}_norm.weight must be plain or replicated, got {weight.placements}")
    return _local(f"{name}_norm.weight", Operand(weight, (ABSENT,) * 3), [None] * len(users), users, checked)


def _local_angles(call: Call, checked: Checked, splits: dict[str, Splits]) -> tuple[Tensor, Tensor, Any]:
    grid, rotation, tokens = checked.grid, checked.rotation, _tokens(splits["q"])
    assert rotation is not None

    def along_tokens(name: str, operand: Operand) -> Tensor:
        broadcasts = operand.size(BATCH) != grid.batch or operand.axes[BATCH] == ABSENT
        wanted = [None if axis == BATCH and broadcasts else axis for axis in tokens]
        return _local(name, operand, wanted, splits["q"], checked)

    learned = needs_grad([rotation.cos, rotation.sin])
    if learned and any(splits[name] != splits["q"] for name in splits if name != "k_pe"):
        raise ValueError("when cos or sin requires grad, q and k (or kv) must have the same placements")
    planes = {"cos": rotation.cos, "sin": rotation.sin}
    if call.positions is OWN_ANGLES:
        cos, sin = (along_tokens(name, Operand(plane, rotation.plane_axes)) for name, plane in planes.items())
        return cos, sin, call.positions

    cos, sin, positions = rotation.cos, rotation.sin, rotation.positions
    if learned:
        whole: Splits = [None] * len(tokens)
        cos, sin = (
            _local(name, Operand(it, rotation.plane_axes), whole, splits["q"], checked) for name, it in planes.items()
        )
    if not isinstance(positions, Operand):
        check_int_positions(rotation, grid.batch, grid.sequence)
        if SEQUENCE not in tokens:
            return cos, sin, positions
        positions = grid.positions(torch.arange(positions, positions + grid.sequence, device=cos.device))
    if not isinstance(positions.tensor, DTensor) and all(axis is None for axis in tokens):
        return cos, sin, positions.tensor
    return cos, sin, along_tokens("positions", positions)
