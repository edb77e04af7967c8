"""The codes of fp8, fp4 and int8, as uint8. `form` is an `Encoding`.

Rounding is to nearest even, and saturates. NaN is kept, or is 0 where it has no code.
"""

import triton
import triton.language as tl


@triton.jit
def over_scale(values: "tl.tensor", scale: "tl.tensor", tiling: tl.constexpr) -> "tl.tensor":
    """A quotient that lies on a tie between two codes is exact."""
    if tiling.is_nvidia:  # by a reciprocal in two parts, as in the CUDA kernel's formats.cuh
        estimate = 1.0 / scale
        high = estimate * (1.0 - 2.0**-20)
        shortfall = tl.fma(-high, scale, 1.0)
        low = tl.where(shortfall == shortfall, shortfall * estimate, estimate)
        quotients = tl.fma(values, high, values * low)
    else:
        quotients = tl.math.div_rn(values, tl.broadcast_to(scale, values.shape))
    return quotients


@triton.jit
def codes_of(values: "tl.tensor", form: tl.constexpr) -> "tl.tensor":
    """An element of fp4 holds the codes of two neighbouring columns."""
    minifloat: tl.constexpr = form.minifloat
    if form.per_element == 2:
        low, high = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))
        if form.has_conversion:
            codes = tl.inline_asm_elementwise(form.conversion, "=r" + 8 * ",r", [low, high], tl.uint8, True, pack=4)
        else:
            codes = minifloat_codes(low, minifloat) | (minifloat_codes(high, minifloat) << 4)
    elif form.has_conversion:  # on some chips, Triton's own cast rounds twice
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
    if form.per_element == 2:
        if form.has_decoding:
            both = tl.inline_asm_elementwise(form.decoding, 8 * "=r," + "r", [codes], (tl.float32, tl.float32), True, 4)
        else:
            both = minifloat_values(codes & 0xF, minifloat), minifloat_values(codes >> 4, minifloat)
        values = tl.reshape(tl.join(both[0], both[1]), (codes.shape[0], 2 * codes.shape[1]))
    elif form.has_decoding:
        values = tl.inline_asm_elementwise(form.decoding, "=r,=r,=r,=r,r", [codes], tl.float32, is_pure=True, pack=4)
    elif form.is_int8:
        values = codes.to(tl.int8, bitcast=True).to(tl.float32)
    else:
        values = minifloat_values(codes, minifloat)
    return values


@triton.jit
def minifloat_values(codes: "tl.tensor", form: tl.constexpr) -> "tl.tensor":
    # With its fields in fp32's places, a code is its value times a power of two, even if it is subnormal.
    width: tl.constexpr = 4 if form.sign_bit == 8 else 8
    places: tl.constexpr = -(1 << 31) | ((form.sign_bit - 1) << (23 - form.mantissa_bits))
    bits = ((codes.to(tl.int32) << (32 - width)) >> (9 + form.mantissa_bits - width)) & places
    values = bits.to(tl.float32, bitcast=True) * 2.0 ** (127 - form.bias)
    if not form.has_negative_zero:
        values = tl.where(codes == form.nan_code, float("nan"), values)
    elif form.nan_code > 0:  # past the largest number lie NaNs, and in e5m2 the power of two that stands for infinity
        beyond = tl.where(codes % (1 << form.mantissa_bits) == 0, values * float("inf"), float("nan"))
        values = tl.where(tl.abs(values) > form.largest, beyond, values)
    return values
