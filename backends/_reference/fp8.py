"""The fp8 formats of a cache, and rounding to them in tensor ops."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Format:
    mantissa_bits: int
    bias: int
    largest: float
    has_negative_zero: bool  # without one, its code stands for NaN


FORMATS = {
    torch.float8_e4m3fn: Format(3, 7, 448.0, True),
    torch.float8_e4m3fnuz: Format(3, 8, 240.0, False),
    torch.float8_e5m2: Format(2, 15, 57344.0, True),
}


def quantized(values: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The uint8 codes of [..., head, channel] values over their scale: nearest even, saturating, NaN kept."""
    fp8, values = FORMATS[dtype], values.float()
    values = (values if scale is None else values / scale.view(-1, 1)).clamp(-fp8.largest, fp8.largest)
    if values.device.type in ("cpu", "cuda"):
        return values.to(dtype).view(torch.uint8)
    return codes_without_a_cast(values, fp8)


def codes_without_a_cast(values: Tensor, fp8: Format) -> Tensor:
    """For devices that can hold fp8 but not convert to it. `values` are fp32, and within range."""
    magnitude, smallest_exponent = values.abs(), 128 - fp8.bias
    exponent = (magnitude.view(torch.int32) >> 23).clamp(min=smallest_exponent)
    # In a sum with this power of two, fp32's last place is the fp8 step.
    shifter = (exponent + (23 - fp8.mantissa_bits)) << 23
    steps = (magnitude + shifter.view(torch.float32)).view(torch.int32) - shifter
    codes = ((exponent - smallest_exponent) << fp8.mantissa_bits) + steps
    negative = values.view(torch.int32) < 0
    codes = codes + 128 * (negative if fp8.has_negative_zero else negative & (codes != 0))
    return codes.masked_fill(values.isnan(), 127 if fp8.has_negative_zero else 128).to(torch.uint8)
