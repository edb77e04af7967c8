"""A cache's `gather`."""

from __future__ import annotations  # torch 2.9 cannot compile a `|` in the signature of an inner function

import torch
from torch import Tensor

from .._base.checks import FLOAT_DTYPES
from .._compile.pool import unpooled
from .._paging.sinks import named_tensors, sinks_of
from ..backends.base import Outputs
from ..backends.job import ABSENT, Operand, Segment, Sink
from .call import Call, Checked, Op
from .common import check_offset, optional_rotation, rotated_part, table_tensors, widest_dtype
from .tokens import SlotGrid


def _validate(call: Call) -> Checked:
    options = call.options
    assert options.cache is not None
    cache = unpooled(options.cache)
    parts, (tensors, names) = [sink for sink in sinks_of(cache) if sink is not None], named_tensors(cache)
    grid = SlotGrid("slots", call.slots, cache.k.device)
    slots, rotation = grid.slots(call.slots), optional_rotation(grid, call)
    keys, offset = None, 0
    if rotation is not None:
        keys = rotated_part(cache, rotation)
        offset = check_offset(options.rotary_offset, rotation, {names[keys]: parts[keys].operand})

    own_dtypes = [part.operand.tensor.dtype for part in parts]
    dtypes = [own if own in FLOAT_DTYPES else torch.bfloat16 for own in own_dtypes]
    if options.result_dtype is not None:
        dtypes = [getattr(torch, options.result_dtype)] * len(parts)
    has_heads = parts[0].operand.has_head_axis
    heads = [[part.operand.size(2), part.operand.width] if has_heads else [part.operand.width] for part in parts]
    axes = *slots.axes[:2], slots.tensor.ndim if has_heads else ABSENT

    def allocate(slots: Tensor) -> Outputs:
        made = [slots.new_empty([*slots.shape, *heads[place]], dtype=dtype) for place, dtype in enumerate(dtypes)]
        return made[0], made[1] if len(made) == 2 else None

    def segments(*outputs: Tensor) -> list[Segment]:
        return [
            Segment(
                part.operand.size(2),
                part.operand.width,
                part.as_source(),
                (Sink(Operand(outputs[place], axes)),),
                offset if place == keys else None,
            )
            for place, part in enumerate(parts)
        ]

    others, changed = tensors | {"slots": call.slots} | table_tensors(call), ["k", "v"][: len(parts)]
    dtype = widest_dtype(own_dtypes + dtypes)
    return Checked(grid, {}, rotation, offset, others, [], allocate, segments, {}, None, changed, slots, dtype)


GATHER = Op("gather", ("slots",), _validate, (("k",), ("v",)), is_inference=True)
