"""Ops for calls that no public op does in one launch: up to four tensors, each with an output or a cache of its own.

They are for inference, and no compiler sees them. Their callers hide them behind `compiled.as_op`.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._base.checks import FLOAT_DTYPES, check_tensor
from ..._dispatch.bad_indices import check_positions_on_host
from ..._ops.append import check_fit
from ..._ops.call import Call, Checked, Op
from ..._ops.common import check_offset, table_rotation, table_tensors, whole_heads
from ..._ops.norms import check_norms
from ..._ops.outputs import Finish
from ..._ops.tokens import TokenGrid
from ..._paging.sinks import named_tensors, sinks_of
from ...backends.base import Outputs
from ...backends.faults import checked_on_host
from ...backends.job import Operand, Segment, Sink
from .bridge import in_callers_names
from .compiled import check_output

# FlashInfer's own "positions" are those in the cache.
_POSITION_NAMES = {"positions": "pos_ids"}


class SegmentSpec(NamedTuple):
    """One input of an op, and what its segment of the job does with it."""

    name: str
    rotates: bool = False  # whether its first channels rotate
    cache: int | None = None  # 0 or 1: the tensor of the cache that it goes to


def op_of(name: str, *specs: SegmentSpec) -> Op:
    """An op whose activations are a source for each spec, then an output for each, then each output's 0-D scale.

    A source may be None, and so may the table. An output that is None is made in the `result_dtype`,
    which a given one must have too. A spec with a cache has an output only if one is given, in its source's dtype.
    """
    names = tuple(spec.name for spec in specs)
    return Op(name, names, functools.partial(_validate, specs), check_values=_check_positions, is_inference=True)


def _check_positions(call: Call, checked: Checked) -> bool:
    """The executor would call them "positions"."""
    if checked.rotation is not None and checked_on_host(call.positions.device):
        in_callers_names(_POSITION_NAMES, check_positions_on_host, call.positions, checked.rotation.rows)
    return True


def _validate(specs: tuple[SegmentSpec, ...], call: Call) -> Checked:
    count, options = len(specs), call.options
    sources, outputs, scales = (call.activations[first : first + count] for first in range(0, 3 * count, count))
    grid, dtype = TokenGrid(specs[0].name, sources[0], options.layout), getattr(torch, options.result_dtype or "")
    present = [(place, spec) for place, spec in enumerate(specs) if sources[place] is not None]
    operands = {spec.name: _operand(grid, spec.name, sources[place]) for place, spec in present}
    rotation, rotated = None, {}
    if options.table is not None:
        rotation = in_callers_names(_POSITION_NAMES, table_rotation, grid, options, call.positions)
        rotated = {spec.name: operands[spec.name] for _, spec in present if spec.rotates}
        check_offset(0, rotation, rotated)
    norms = check_norms(options, operands, rotated)

    sinks: dict[str, Sink | None] = {}
    written: list[str] = []
    others, slots = table_tensors(call), None
    if options.cache is not None:
        slots, (tensors, written) = grid.slots(call.slots), named_tensors(options.cache)
        others |= tensors
        cache_names = ("cache.k", "cache.v") if options.cache.layout else ("cache.latent", "cache.rope")
        for _, spec in present:
            if spec.cache is not None:
                sinks[spec.name] = sinks_of(options.cache)[spec.cache]
                check_fit(spec.name, operands[spec.name], cache_names[spec.cache], sinks[spec.name])
    for place, spec in present:
        if outputs[place] is not None:
            own_dtype = dtype if spec.cache is None else sources[place].dtype
            others[f"{spec.name}_out"] = check_output(f"{spec.name}_out", outputs[place], sources[place], own_dtype)
            written.append(f"{spec.name}_out")
    made = [place for place, spec in present if spec.cache is None and outputs[place] is None]

    def allocate(*activations: Any) -> Outputs:
        results = list(activations[count : 2 * count])
        for place in made:
            results[place] = torch.empty_like(activations[place], dtype=dtype)
        return tuple(results)

    def segments(*results: Tensor | None) -> list[Segment]:
        return [
            whole_heads(
                operands[name],
                results[at],
                0 if name in rotated else None,
                norms.get(name),
                sinks.get(name),
                None,
                Finish(scales[at]),
            )
            for at, (name, _, _) in present
        ]

    return Checked(grid, operands, rotation, 0, others, written, allocate, segments, norms, slots)


def _operand(grid: TokenGrid, name: str, source: object) -> Operand:
    tensor = check_tensor(name, source, FLOAT_DTYPES)
    return grid.heads(name, tensor) if tensor.ndim >= len(grid.layout) else grid.shared_head(name, tensor)
