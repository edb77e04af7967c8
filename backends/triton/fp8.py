"""Rounding to an fp8 cache: nearest even, saturating, NaN kept."""

import triton
import triton.language as tl


@triton.jit
def over_scale(values: "tl.tensor", scale: "tl.tensor", plan: tl.constexpr) -> "tl.tensor":
    """A quotient that lies on a tie between two codes is exact."""
    if plan.converts_to_fp8:  # by a reciprocal in two parts, as in the CUDA kernel's fp8.cuh
        estimate = 1.0 / scale
        high = estimate * (1.0 - 2.0**-20)
        shortfall = tl.fma(-high, scale, 1.0)
        low = tl.where(shortfall == shortfall, shortfall * estimate, estimate)
        quotients = tl.fma(values, tl.broadcast_to(high, values.shape), values * low)
    else:
        quotients = tl.math.div_rn(values, tl.broadcast_to(scale, values.shape))
    return quotients


@triton.jit
def fp8_codes(values: "tl.tensor", plan: tl.constexpr) -> "tl.tensor":
    if plan.converts_to_fp8:  # on some chips, Triton's own cast rounds twice
        codes = tl.inline_asm_elementwise(plan.fp8_conversion, "=r,r,r,r,r", [values], tl.uint8, is_pure=True, pack=4)
    else:
        codes = _codes_by_arithmetic(values, plan)
    return codes


@triton.jit
def _codes_by_arithmetic(values: "tl.tensor", plan: tl.constexpr) -> "tl.tensor":
    fp8: tl.constexpr = plan.fp8
    magnitude = tl.minimum(tl.abs(values), fp8.largest)
    exponent = tl.maximum(magnitude.to(tl.int32, bitcast=True) >> 23, 128 - fp8.bias)
    # In a sum with this power of two, fp32's last place is the fp8 step.
    shifter = (exponent + (23 - fp8.mantissa_bits)) << 23
    steps = (magnitude + shifter.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - shifter
    codes = ((exponent - (128 - fp8.bias)) << fp8.mantissa_bits) + steps
    signed = codes | ((values.to(tl.int32, bitcast=True) >> 24) & 0x80)
    if fp8.has_negative_zero:
        codes = tl.where(values == values, signed, 0x7F)
    else:
        codes = tl.where(values == values, tl.where(codes == 0, 0, signed), 0x80)
    return codes.to(tl.uint8)
