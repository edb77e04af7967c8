// Rounding to fp8: nearest even, saturating, NaN kept.
#pragma once

#include "platform.cuh"

namespace rope {

// Divides by two multiplications, with the reciprocal in two parts. The error before the one rounding
// is 2^-43, so a quotient that lies on a tie between two codes is exact. With one part it would not be.
struct Reciprocal {
  float high, low;

  ROPE_DEVICE explicit Reciprocal(float divisor) {
    const float estimate = __fdividef(1.0f, divisor);
    high = estimate * (1.0f - 1.0f / (1 << 20));  // too small, so that the parts have one sign and keep an infinity
    const float shortfall = fmaf(-high, divisor, 1.0f);
    low = shortfall == shortfall ? shortfall * estimate : estimate;
  }

  ROPE_DEVICE float times(float value) const { return fmaf(value, high, value * low); }
};

// For chips, and the one format, without an instruction.
ROPE_DEVICE uint32_t fp8_code(float value, Dtype dtype) {
  const bool is_e5m2 = dtype == Dtype::kE5M2, is_fnuz = dtype == Dtype::kE4M3Fnuz;
  const uint32_t mantissa_bits = is_e5m2 ? 2 : 3, smallest_exponent = 128 - (is_e5m2 ? 15 : is_fnuz ? 8 : 7);
  const float magnitude = fminf(fabsf(value), is_e5m2 ? 57344.0f : is_fnuz ? 240.0f : 448.0f);
  const uint32_t own_exponent = __float_as_uint(magnitude) >> 23;
  const uint32_t exponent = own_exponent > smallest_exponent ? own_exponent : smallest_exponent;
  // In a sum with this power of two, fp32's last place is the fp8 step.
  const uint32_t shifter = (exponent + 23 - mantissa_bits) << 23;
  const uint32_t steps = __float_as_uint(magnitude + __uint_as_float(shifter)) - shifter;
  const uint32_t code = ((exponent - smallest_exponent) << mantissa_bits) + steps;
  // In e4m3fnuz, the code of negative zero stands for NaN.
  const uint32_t sign = (is_fnuz & (code == 0)) ? 0 : __float_as_uint(value) >> 24 & 0x80;
  const uint32_t nan = is_fnuz ? 0x80 : 0x7f, number = code | sign;
  return value == value ? number : nan;
}

// `low` lands in the low 8 bits.
ROPE_DEVICE uint32_t pack_fp8(float low, float high, Dtype dtype) {
#ifdef ROPE_HAS_FP8_CONVERSIONS
  if (dtype != Dtype::kE4M3Fnuz) return pack_fp8_in_hardware(low, high, dtype);
#endif
  return fp8_code(low, dtype) | fp8_code(high, dtype) << 8;
}

}  // namespace rope
