// Rounding to an fp8 cache: nearest even, saturating, NaN kept.
#pragma once

#include "chunk.cuh"

namespace rope {

// Divides by two multiplications, with the reciprocal in two parts. The error before the one rounding
// is 2^-43, so a quotient that lies on a tie between two codes is exact. With one part it would not be.
struct Reciprocal {
  float high, low;

  ROPE_DEVICE explicit Reciprocal(float divisor) {
    const float estimate = __fdividef(1.0f, divisor);
    high = estimate * (1.0f - 0x1p-20f);  // too small, so that the parts have one sign and keep an infinity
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

// `values` holds the first chunk's channels, then the second's.
template <int kCount>
ROPE_DEVICE void quantize(const float* values, float scale, Dtype dtype, Chunk<Dtype::kByte, kCount>& first,
                          Chunk<Dtype::kByte, kCount>& second) {
  const Reciprocal reciprocal(scale);
  float scaled[2 * kCount];
#pragma unroll
  for (int i = 0; i < 2 * kCount; ++i) scaled[i] = reciprocal.times(values[i]);
  // `codes` converts `step` values at once.
  const auto convert = [&](int step, auto codes) {
    first = second = {};
#pragma unroll
    for (int i = 0; i < kCount; i += step) {
      first.words[i / 4] |= codes(scaled + i) << i % 4 * 8;
      second.words[i / 4] |= codes(scaled + kCount + i) << i % 4 * 8;
    }
  };
#ifdef ROPE_HAS_FP8_CONVERSIONS
  if constexpr (kCount > 1) {
    if (dtype == Dtype::kE4M3) return convert(2, [](const float* two) { return pack_fp8<false>(two[0], two[1]); });
    if (dtype == Dtype::kE5M2) return convert(2, [](const float* two) { return pack_fp8<true>(two[0], two[1]); });
    dtype = Dtype::kE4M3Fnuz;
  }
#endif
  convert(1, [&](const float* one) { return fp8_code(*one, dtype); });
}

}  // namespace rope
