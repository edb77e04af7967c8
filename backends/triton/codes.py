"""The codes of fp8, fp4 and int8, as uint8. `form` is an `Encoding`.

Rounding is to nearest even, and saturates. NaN is kept, or is 0 where it has no code.
"""

import triton
import triton.language as tl


@triton.jit
def over_scale(values: "tl.tensor", scale: "tl.tensor", form: tl.constexpr) -> "tl.tensor":
    """A quotient that lies on a tie between two codes is exact."""
    if form.has_conversion:  # by a reciprocal in two parts, as in the CUDA kernel's formats.cuh
        estimate = 1.0 / scale
        high = estimate * (1.0 - 2.0**-20)
        shortfall = tl.fma(-high, scale, 1.0)
        low = tl.where(shortfall == shortfall, shortfall * estimate, estimate)
        quotients = tl.fma(values, tl.broadcast_to(high, values.shape), values * low)
    else:
        quotients = tl.math.div_rn(values, tl.broadcast_to(scale, values.shape))
    return quotients


@triton.jit
def codes_of(values: "tl.tensor", form: tl.constexpr) -> "tl.tensor":
    minifloat: tl.constexpr = form.minifloat
    if form.has_conversion:  # on some chips, Triton's own cast rounds twice
        codes = tl.inline_asm_elementwise(form.conversion, "=r,r,r,r,r", [values], tl.uint8, is_pure=True, pack=4)
    elif form.is_int8:
        within = tl.where(values == values, tl.minimum(tl.maximum(values, -128.0), 127.0), 0.0)
        # The sum's last place is 1. Its low byte is the code, but ptxas may compile a store of that as a conversion.
        codes = (within + 1.5 * 2.0**23 - 1.5 * 2.0**23).to(tl.int8).to(tl.uint8, bitcast=True)
    else:
        codes = minifloat_codes(values, minifloat)
    return codes


@triton.jit
def minifloat_codes(values: "tl.tensor", form: tl.constexpr) -> "tl.tensor":
    magnitude = tl.minimum(tl.abs(values), form.largest)
    exponent = tl.maximum(magnitude.to(tl.int32, bitcast=True) >> 23, 128 - form.bias)
    # In a sum with this power of two, fp32's last place is the format's step.
    shifter = (exponent + (23 - form.mantissa_bits)) << 23
    steps = (magnitude + shifter.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - shifter
    codes = ((exponent - (128 - form.bias)) << form.mantissa_bits) + steps
    signed = codes | ((values.to(tl.int32, bitcast=True) >> 31) & form.sign_bit)
    if not form.has_negative_zero:
        signed = tl.where(codes == 0, 0, signed)
    return tl.where(values == values, signed, form.nan_code).to(tl.uint8)


@triton.jit
def values_of(codes: "tl.tensor", form: tl.constexpr) -> "tl.tensor":
    minifloat: tl.constexpr = form.minifloat
    return codes.to(tl.int8, bitcast=True).to(tl.float32) if form.is_int8 else minifloat_values(codes, minifloat)


@triton.jit
def minifloat_values(codes: "tl.tensor", form: tl.constexpr) -> "tl.tensor":
    codes = codes.to(tl.int32)
    steps: tl.constexpr = 1 << form.mantissa_bits
    unsigned = codes & (form.sign_bit - 1)
    normal = ((unsigned << (23 - form.mantissa_bits)) + ((127 - form.bias) << 23)).to(tl.float32, bitcast=True)
    magnitude = tl.where(unsigned < steps, unsigned.to(tl.float32) * (2.0 ** (1 - form.bias) / steps), normal)
    # Past the largest number lie NaNs, and in e5m2 the power of two that stands for infinity.
    beyond = tl.where(unsigned % steps == 0, float("inf"), float("nan"))
    bits = tl.where(magnitude > form.largest, beyond, magnitude).to(tl.int32, bitcast=True)
    values = (bits | ((codes != unsigned).to(tl.int32) << 31)).to(tl.float32, bitcast=True)
    if not form.has_negative_zero:
        values = tl.where(codes == form.nan_code, float("nan"), values)
    return values
