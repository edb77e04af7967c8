"""Between the values of [..., head, channel] and what a sink or a source holds for them."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..job import GroupScales, Sink, Source
from .codes import LARGEST_CODES, codes_of, values_of
from .steps import joined


class Stored(NamedTuple):
    """Both are [..., head, element], and uint8 where an element is one byte."""

    elements: Tensor
    scales: Tensor | None = None


def encoded(runs: list[Tensor], sink: Sink) -> Stored:
    """From a head's runs of channels. Each value is rounded once."""
    dtype = sink.operand.tensor.dtype
    runs = [run.to(torch.float32 if dtype in LARGEST_CODES else dtype) for run in runs if run.shape[-1]]
    values = joined(runs)
    if dtype not in LARGEST_CODES:
        return Stored(values)
    if sink.group_scales is None:
        return Stored(codes_of(values if sink.scale is None else values / _by_head(sink.scale, values), dtype))
    groups = values.unflatten(-1, (sink.group_scales.groups, -1))
    scales = _found_scales(groups, LARGEST_CODES[dtype], sink.group_scales, sink.scale)
    divisors = _divisors(scales, sink.group_scales, sink.scale)
    return Stored(codes_of(torch.where(divisors == 0, 0, groups / divisors).flatten(-2), dtype), scales)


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


def _found_scales(groups: Tensor, largest_code: float, form: GroupScales, global_scale: Tensor | None) -> Tensor:
    amax = groups.abs().nan_to_num(0).amax(-1)
    # On a GPU, PyTorch divides by a Python number by multiplying by its reciprocal.
    scales = (amax / amax.new_full((), largest_code)).clamp(min=form.min_scale)
    if form.power_of_two:
        scales = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    dtype = form.operand.tensor.dtype
    if dtype == torch.float8_e8m0fnu:
        return (scales.view(torch.int32) >> 23).to(torch.uint8)
    if dtype == torch.float8_e4m3fn:
        return codes_of(scales if global_scale is None else scales / global_scale, dtype)
    return scales


def _divisors(scales: Tensor, form: GroupScales, global_scale: Tensor | None) -> Tensor:
    """[..., head, group, 1]."""
    dtype = form.operand.tensor.dtype
    divisors = scales if dtype == torch.float32 else values_of(scales, dtype)
    return (divisors if global_scale is None else divisors * global_scale).unsqueeze(-1)
