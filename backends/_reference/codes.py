"""The quantised dtypes, and rounding to their codes and back, in tensor ops.

Bits move by products and quotients. On Ascend, `>>` copies its count from the host, and `<<` and `%` warn.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Format:
    """A small floating-point format."""

    mantissa_bits: int
    bias: int
    largest: float
    nan_code: int  # 0 if it has no NaN. Where it is the sign's bit, there is no negative zero
    sign_bit: int = 0x80

    @property
    def last_step(self) -> float:
        """Between the two largest numbers."""
        return math.ldexp(0.5, math.frexp(self.largest)[1] - self.mantissa_bits)

    @property
    def has_negative_zero(self) -> bool:
        return self.nan_code != self.sign_bit


FP4 = torch.float4_e2m1fn_x2
FP8_FORMATS = {
    torch.float8_e4m3fn: Format(3, 7, 448.0, 0x7F),
    torch.float8_e4m3fnuz: Format(3, 8, 240.0, 0x80),
    torch.float8_e5m2: Format(2, 15, 57344.0, 0x7F),
}
FORMATS = FP8_FORMATS | {FP4: Format(1, 1, 6.0, 0, sign_bit=0x8)}
LARGEST_CODES = {dtype: form.largest for dtype, form in FORMATS.items()} | {torch.int8: 127.0}


def codes_of(values: Tensor, dtype: torch.dtype, as_bytes: bool = True) -> Tensor:
    """The uint8 elements for fp32 values: the nearest code, ties to even, saturating. NaN is kept, or else is 0.

    Without `as_bytes`, codes that the device can cast to keep their own dtype, since ONNX cannot reinterpret bits.
    """
    if dtype == torch.int8:
        values = values.nan_to_num(0).clamp(-128, 127).round()
    else:
        values = values.clamp(-FORMATS[dtype].largest, FORMATS[dtype].largest)
    if dtype == torch.int8 or (dtype != FP4 and values.device.type in ("cpu", "cuda")):
        return values.to(dtype).view(torch.uint8) if as_bytes else values.to(dtype)
    codes = codes_without_a_cast(values, FORMATS[dtype])
    return codes[..., 0::2] + 16 * codes[..., 1::2] if dtype == FP4 else codes


def codes_without_a_cast(values: Tensor, form: Format) -> Tensor:
    """For fp4, and for devices that can hold fp8 but not convert to it. `values` are fp32, and within range."""
    magnitude, smallest_binade = values.abs(), (128 - form.bias) << 23
    binade = (magnitude.view(torch.int32) & 0x7F800000).clamp(min=smallest_binade)
    # In a sum with this power of two, fp32's last place is the format's step.
    shifter = binade + ((23 - form.mantissa_bits) << 23)
    steps = (magnitude + shifter.view(torch.float32)).view(torch.int32) - shifter
    codes: Tensor = (binade - smallest_binade) // 2 ** (23 - form.mantissa_bits) + steps
    negative = values.view(torch.int32) < 0
    codes = codes + form.sign_bit * (negative if form.has_negative_zero else negative & (codes != 0))
    return codes.masked_fill(values.isnan(), form.nan_code).to(torch.uint8)


def values_of(elements: Tensor, dtype: torch.dtype) -> Tensor:
    """The fp32 values of uint8 elements. `dtype` may also be e8m0."""
    if dtype == torch.int8:
        return elements.view(dtype).float()
    if dtype == torch.float8_e8m0fnu:
        powers = (elements.int() * 2**23).clamp(min=1 << 22).view(torch.float32)  # 2^-127 is a denormal
        return powers.masked_fill(elements == 0xFF, torch.nan)
    if dtype == FP4:
        elements = torch.stack([elements & 15, elements // 16], dim=-1).flatten(-2)
    elif elements.device.type in ("cpu", "cuda"):
        return elements.view(dtype).float()
    return values_without_a_cast(elements.int(), FORMATS[dtype])


def values_without_a_cast(codes: Tensor, form: Format) -> Tensor:
    unsigned, steps = codes & (form.sign_bit - 1), 1 << form.mantissa_bits
    normal = (unsigned * 2 ** (23 - form.mantissa_bits) + ((127 - form.bias) << 23)).view(torch.float32)
    magnitude = torch.where(unsigned < steps, unsigned * (2.0 ** (1 - form.bias) / steps), normal)
    # Past the largest number lie NaNs, and in e5m2 the power of two that stands for infinity.
    beyond = torch.where(unsigned & (steps - 1) == 0, torch.inf, torch.nan)
    magnitude = torch.where(magnitude > form.largest, beyond, magnitude)
    values = torch.where(codes == unsigned, magnitude, -magnitude)
    return values if form.has_negative_zero else values.masked_fill(codes == form.nan_code, torch.nan)
