"""How a shift rounds its keys again. `_reference/shifts.py` has the reasons."""

import triton
import triton.language as tl

from .heads import head_channels, rotates


@triton.jit
def dither_of(values: "tl.tensor", segment: tl.constexpr) -> "tl.tensor":
    """[rows, 1], within half a step of 0, for a block of whole heads."""
    bits = tl.where(rotates(head_channels(segment), segment), values, 0.0).to(tl.uint32, bitcast=True)
    mixed = tl.sum(tl.umulhi(bits, bits), 1).to(tl.uint32)
    mixed = (mixed ^ (mixed >> 16)) * 0x7FEB352D
    mixed = (mixed ^ (mixed >> 15)) * 0x846CA68B
    return (((mixed >> 22).to(tl.float32) - 511.5) * (1 / 1024))[:, None]


@triton.jit
def dithered(values: "tl.tensor", dither: "tl.tensor", channels: "tl.tensor", form: tl.constexpr) -> "tl.tensor":
    own = tl.where(channels % 4 < 2, dither, dither - tl.where(dither < 0, -0.5, 0.5))
    signed = tl.where(channels % 2 == 0, own, -own)
    if form.is_int8:
        results = values + signed
    else:
        binades = (values.to(tl.int32, bitcast=True) & -(1 << 23)).to(tl.float32, bitcast=True)
        share = 0.5 + signed
        if form.is_quantized:
            share -= share * (1 - share) * (1 / 22)
        raised = values + binades * (share * 2.0 ** (form.dropped_bits - 23))
        results = (raised.to(tl.int32, bitcast=True) & -(1 << form.dropped_bits)).to(tl.float32, bitcast=True)
    return results
