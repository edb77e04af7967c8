"""Between the values of [..., head, channel] and what a sink or a source holds for them."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..job import DITHERED, GroupScales, Sink, Source
from .codes import LARGEST_CODES, codes_of, values_of
from .shifts import CODE_LIMITS, dithered
from .steps import joined


class Stored(NamedTuple):
    """Both are [..., head, element], and uint8 where an element is one byte."""

    elements: Tensor
    scales: Tensor | None = None


class Shift(NamedTuple):
    """What `shifts.py` needs to know of the heads before they turned."""

    dither: Tensor
    scales: Tensor | None  # as `Stored` has them


def encoded(runs: list[Tensor], sink: Sink, shift: Shift | None = None, as_bytes: bool = True) -> Stored:
    """From a head's runs of channels. Each value is rounded once."""
    dtype, scales = sink.operand.tensor.dtype, None
    dither = shift.dither if shift is not None and dtype in DITHERED else None
    wide = torch.float32 if dtype in LARGEST_CODES or dither is not None else dtype
    values = joined([run if run.dtype == wide else run.to(wide) for run in runs if run.shape[-1]])
    if wide == dtype and dither is None:
        return Stored(values)
    if sink.group_scales is not None:
        groups = values.unflatten(-1, (sink.group_scales.groups, -1))
        amax = groups.abs().nan_to_num(0).amax(-1)
        if shift is None or shift.scales is None:
            scales = _found_scales(amax, dtype, sink.group_scales, sink.scale)
        else:
            scales = _shifted_scales(shift.scales, amax, dtype, sink.group_scales, sink.scale)
        divisors = _divisors(scales, sink.group_scales, sink.scale)
        values = torch.where(divisors == 0, 0, groups / divisors).flatten(-2)
    elif sink.scale is not None and dtype in LARGEST_CODES:
        values = values / _by_head(sink.scale, values)
    if dither is not None:
        values = dithered(values, dither, dtype)
    return Stored(codes_of(values, dtype, as_bytes) if dtype in LARGEST_CODES else values.to(dtype), scales)


def decoded(stored: Stored, source: Source) -> Tensor:
    if (dtype := source.operand.tensor.dtype) not in LARGEST_CODES:
        return stored.elements
    values = values_of(stored.elements, dtype)
    if source.group_scales is None or stored.scales is None:
        return values if source.scale is None else values * _by_head(source.scale, values)
    groups = values.unflatten(-1, (source.group_scales.groups, -1))
    return torch.mul(groups, _divisors(stored.scales, source.group_scales, source.scale)).flatten(-2)


def _by_head(scale: Tensor, heads: Tensor) -> Tensor:
    return scale.view(-1, 1).expand(-1, heads.shape[-2] // scale.numel()).reshape(-1, 1)


def _shifted_scales(
    earlier: Tensor, amax: Tensor, codes: torch.dtype, form: GroupScales, global_scale: Tensor | None
) -> Tensor:
    divisors = _divisors(earlier, form, global_scale).squeeze(-1).abs()
    larger = _found_scales(amax, codes, form if codes in DITHERED else replace(form, power_of_two=True), global_scale)
    return torch.where(amax <= divisors * CODE_LIMITS[codes], earlier, larger)


def _found_scales(amax: Tensor, codes: torch.dtype, form: GroupScales, global_scale: Tensor | None) -> Tensor:
    # On a GPU, PyTorch divides by a Python number by multiplying by its reciprocal.
    scales = (amax / amax.new_full((), LARGEST_CODES[codes])).clamp(min=form.min_scale)
    if form.power_of_two:
        scales = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    dtype = form.operand.tensor.dtype
    if dtype == torch.float8_e8m0fnu:
        return (scales.view(torch.int32) // 2**23).to(torch.uint8)
    if dtype == torch.float8_e4m3fn:
        return codes_of(scales if global_scale is None else scales / global_scale, dtype)
    return scales


def _divisors(scales: Tensor, form: GroupScales, global_scale: Tensor | None) -> Tensor:
    """[..., head, group, 1]."""
    dtype = form.operand.tensor.dtype
    divisors = scales if dtype == torch.float32 else values_of(scales, dtype)
    return (divisors if global_scale is None else divisors * global_scale).unsqueeze(-1)
