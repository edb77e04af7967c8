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
from .._compile.saved_copy import saved_copy
from .._dispatch.bad_indices import check_int_positions
from .._ops.call import OWN_ANGLES, Call, Checked
from ..backends._torch.internals import strided_shard_class
from ..backends.job import ABSENT, ComputedAngles, Operand
from . import copies, split_norms

_StridedShard = strided_shard_class()
BATCH, SEQUENCE, HEADS = range(3)  # as in `Operand.axes`
# For each dimension of the mesh, the axis that it splits, or None.
Splits = list[int | None]


def run(call: Call, checked: Checked, apply: Callable[[Call], Any]) -> Any:
    """Every check uses global shapes, so that all ranks raise or none does."""
    splits = _check_placements(checked)
    op, options, operands = call.op, call.options, checked.operands
    needs_autograd = needs_grad(checked.tensors().values())
    if needs_autograd:
        check_overwritable(checked.tensors(), checked.written)
    span_ranks = [name for name, norm in checked.norms.items() if norm.across_heads and HEADS in splits[name]]
    # Autograd does not allow a write to a local view.
    writes_locally = not needs_autograd and not torch.compiler.is_compiling() and not span_ranks

    names = (*op.activations, *op.given_outputs)[: len(call.activations)]
    activations: list[Tensor | None] = [None] * len(names)
    for place, name in enumerate(names):
        if name not in operands:
            continue
        # k_pe goes to every head of k, so each rank holds a part of its gradient.
        users = splits["kv" if name == "k_pe" else name]
        local = _local(name, operands[name], splits[name], users, checked)
        # The gradients of a norm and of a table need the heads as they were before an in-place call.
        is_needed = name in checked.norms or checked.learns_angles()
        activations[place] = saved_copy(local) if needs_autograd and name in checked.written and is_needed else local
        if name in op.given_outputs and not writes_locally:
            activations[place] = torch.empty_like(local) if copies.converts(checked) else None
    changes = _local_angles(call, checked, splits) | _local_finishes(call, checked, splits, writes_locally)
    changes |= {"layout": checked.grid.layout, "inplace": options.inplace and writes_locally, "is_axial": None}
    split: dict[int, split_norms.SplitNorm] = {}
    for name, norm in checked.norms.items():
        weight = _local_parameter(name, "weight", norm.weight, splits[name], checked)
        bias = _local_parameter(name, "bias", norm.bias, splits[name], checked)
        if name in span_ranks:
            heads, is_split = operands[name], tuple([axis == HEADS for axis in splits[name]])
            sizes = heads.axes[HEADS], heads.size(HEADS) * heads.tensor.shape[-1]
            split[names.index(name)] = split_norms.SplitNorm(norm, weight, bias, *sizes, is_split)
            changes |= {f"{name}_weight": None, f"{name}_eps": None}  # the local call gets no norm
        else:
            changes |= {f"{name}_weight": weight, f"{name}_bias": bias, f"{name}_channels": None}
    positions, local_options = _local_positions(call, checked, splits), changed(options, changes)
    local_call = Call(op, call.order, tuple(activations), positions, None, local_options, call.explains)
    if call.explains:
        return apply(local_call)
    outputs = split_norms.run(_mesh(checked), split, local_call, apply) if split else apply(local_call)
    for name in "qk":
        if (scales := checked.others.get(f"{name}_scale.scales")) is not None:
            _finish_write(scales, changes[f"{name}_scales"], writes_locally)

    on_meta = [None if tensor is None else _on_meta(tensor) for tensor in call.activations]
    results: list[Tensor | None] = []
    for inputs, part, whole in zip(op.results, outputs, checked.allocate(*on_meta), strict=True):
        if whole is None or part is None:
            results.append(None)
        elif (target := checked.target(inputs[0])) is not None:
            results.append(_finish_write(operands[target].tensor, part, writes_locally))
        else:
            results.append(_from_local(part, operands[inputs[0]].tensor, whole))
    return tuple(results)


def _from_local(local: Tensor, like: Any, whole: Tensor) -> Tensor:
    geometry: dict[str, Any] = {"shape": whole.shape, "stride": whole.stride()}
    return DTensor.from_local(local, like.device_mesh, like.placements, run_check=False, **geometry)


def _finish_write(target: Tensor, local: Tensor, is_written: bool) -> Tensor:
    if is_written:
        torch.autograd.graph.increment_version(target)
        return target
    return target.copy_(_from_local(local, target, target))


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
        if splits[name] != splits[name.removesuffix("_out")]:
            raise ValueError(f"{name} must be sharded as its input is, got {_described(checked, name)}")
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
        raise ValueError(f"{name} must be replicated, or sharded as q is, got {_described(checked, name)}")
    placements = _placements(operand, wanted)
    if held != wanted:
        tensor = tensor.redistribute(mesh, placements)
    gradient: Sequence[Placement] = [
        Partial() if axis is None and user is not None else placement
        for axis, user, placement in zip(wanted, users, placements, strict=True)
    ]
    local: Tensor = tensor.to_local(grad_placements=gradient)
    return local


def _local_parameter(name: str, field: str, parameter: Tensor | None, users: Splits, checked: Checked) -> Tensor | None:
    if parameter is None:
        return None
    label, heads = f"{name}_norm.{field}", checked.operands[name]
    width = heads.tensor.shape[-1]
    if parameter.numel() != width and HEADS in users:
        by_head = Operand(parameter.reshape(heads.size(HEADS), width), (ABSENT, ABSENT, 0))
        return _local(label, by_head, [axis if axis == HEADS else None for axis in users], users, checked)
    if not isinstance(parameter, DTensor) and not needs_grad([parameter]):
        return parameter
    if isinstance(parameter, DTensor) and not all(placement.is_replicate() for placement in parameter.placements):
        raise ValueError(f"{label} must be plain or replicated, got {parameter.placements}")
    return _local(label, Operand(parameter, (ABSENT,) * 3), [None] * len(users), users, checked)


def _along_q(name: str, operand: Operand, splits: Splits, checked: Checked, has_heads: bool = False) -> Tensor:
    """The part of positions, cos or sin that goes with this rank's part of q."""
    has_batch = operand.size(BATCH) == checked.grid.batch and operand.axes[BATCH] != ABSENT
    is_split = {BATCH: has_batch, SEQUENCE: True, HEADS: has_heads}
    wanted = [axis if axis is not None and is_split[axis] else None for axis in splits]
    return _local(name, operand, wanted, splits, checked)


def _local_angles(call: Call, checked: Checked, splits: dict[str, Splits]) -> dict[str, Any]:
    """cos and sin, by name, where they differ from the call's."""
    assert checked.rotation is not None
    angles, learned = checked.rotation.angles, checked.learns_angles()
    if isinstance(angles, ComputedAngles):
        return {}
    if (learned or angles.differ_by_head) and any(splits[name] != splits["q"] for name in splits if name != "k_pe"):
        cause = "requires grad" if learned else "has angles for each head"
        raise ValueError(f"when cos or sin {cause}, q and k (or kv) must have the same placements")
    planes = {"cos": angles.operands[0], "sin": angles.operands[1]}
    if call.positions is OWN_ANGLES:
        return {
            name: _along_q(name, plane, splits["q"], checked, angles.differ_by_head) for name, plane in planes.items()
        }
    whole: Splits = [None] * len(splits["q"])
    return {name: _local(name, plane, whole, splits["q"], checked) for name, plane in planes.items()} if learned else {}


def _local_finishes(call: Call, checked: Checked, splits: dict[str, Splits], writes_locally: bool) -> dict[str, Any]:
    """q's factor and the outputs' scales, by name."""
    options, found = call.options, {}
    if options.q_factor is not None:
        found["q_factor"] = _along_q("q_factor", checked.grid.factor(options.q_factor), splits["q"], checked)
    for name, scale, scales in (("q", options.q_scale, options.q_scales), ("k", options.k_scale, options.k_scales)):
        if scale is not None:
            heads, own = checked.operands[name].size(HEADS), splits[name]
            by_head = scale.reshape(-1, 1).expand(-1, heads // scale.numel()).flatten()
            wanted = [axis if axis == HEADS and scale.numel() > 1 else None for axis in own]
            entries = Operand(by_head if HEADS in wanted else scale, (ABSENT, ABSENT, 0))
            found[f"{name}_scale"] = _local(f"{name}_scale", entries, wanted, own, checked)
        if scales is not None:
            label, operand = f"{name}_scale.scales", Operand(scales, checked.operands[name].axes)
            if not isinstance(scales, DTensor) or _splits_of(label, operand, checked) != splits[name]:
                raise ValueError(f"{label} must be a DTensor that is sharded as {name}_out is")
            found[f"{name}_scales"] = scales.to_local() if writes_locally else torch.empty_like(scales.to_local())
    return found


def _local_positions(call: Call, checked: Checked, splits: dict[str, Splits]) -> Any:
    grid, rotation, tokens = checked.grid, checked.rotation, _tokens(splits["q"])
    assert rotation is not None
    if call.positions is OWN_ANGLES:
        return call.positions
    positions = rotation.positions
    if not isinstance(positions, Operand):
        check_int_positions(rotation, grid.batch, grid.sequence)
        if SEQUENCE not in tokens:
            return positions
        positions = grid.positions(torch.arange(positions, positions + grid.sequence, device=grid.leader.device))
    if not isinstance(positions.tensor, DTensor) and all(axis is None for axis in tokens):
        return positions.tensor
    return _along_q("positions", positions, splits["q"], checked)
