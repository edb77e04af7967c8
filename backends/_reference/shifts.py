"""How a shift rounds its keys again, so that many small shifts add up to a large one.

Rounded to nearest, a pair that turns by less than half a step would never turn. So a shift dithers: it takes either
neighbouring code, the nearer one more often, and on average the exact value. The choice comes from a hash of the head,
which each shift changes, so it needs no state. In e5m2 and fp4 that noise would outgrow the keys, and they round to
nearest.

A group keeps its scale while its values fit. Past that it takes an append's, which in e5m2 and fp4 is raised to a power
of two. Their keys keep their lengths only while the two channels of a pair lie on one grid, up to such powers.
"""

import torch
from torch import Tensor

from ..job import DITHERED
from .codes import FORMATS

# Magnitudes below these are within half a step of a code.
CODE_LIMITS = {dtype: form.largest + form.last_step / 2 for dtype, form in FORMATS.items()} | {torch.int8: 127.5}


def dither_of(rotating: Tensor) -> Tensor:
    """[..., head, 1], within half a step of 0, from the channels that are about to rotate."""
    bits = rotating.float().view(torch.int32).long() & 0xFFFFFFFF
    mixed = (bits * bits // 2**32).sum(-1, keepdim=True) & 0xFFFFFFFF  # a plain sum of short codes takes too few values
    mixed = (mixed ^ (mixed // 2**16)) * 0x7FEB352D & 0xFFFFFFFF
    mixed = (mixed ^ (mixed // 2**15)) * 0x846CA68B & 0xFFFFFFFF
    return ((mixed // 2**22).float() - 511.5) / 1024


def dithered(heads: Tensor, dither: Tensor, dtype: torch.dtype) -> Tensor:
    """fp32 values whose nearest codes are beside those of `heads`."""
    # Each four channels spread over the step, so that no head is rounded all one way, or all far from its values.
    opposite = dither - 0.5 * dither.sign()
    width = heads.shape[-1]
    signed = torch.cat([dither, -dither, opposite, -opposite], -1).tile(-(-width // 4))[..., :width]
    if dtype == torch.int8:
        return heads + signed
    binades = (heads.view(torch.int32) & -(2**23)).view(torch.float32)
    share = 0.5 + signed
    if dtype.itemsize == 1:  # e4m3's noise would lengthen the keys, and this leans towards 0 by just as much
        share = share - share * (1 - share) / 22
    raised: Tensor = heads + binades * (share * 2.0 ** (DITHERED[dtype] - 23))
    return (raised.view(torch.int32) & -(1 << DITHERED[dtype])).view(torch.float32)
