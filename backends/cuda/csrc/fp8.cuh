// Rounding to an fp8 cache: nearest even, saturating, NaN kept.
#pragma once

#include "chunk.cuh"

namespace rope {

// `value / divisor`, correctly rounded, without the branch that makes real divisions wait for each other.
ROPE_DEVICE float quotient(float value, float divisor, float reciprocal) {
  const float estimate = value * reciprocal;
  const float refined = fmaf(-fmaf(estimate, divisor, -value), reciprocal, estimate);
  return refined == refined ? refined : estimate;  // an infinity cannot be refined
}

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
  if (value != value) return is_fnuz ? 0x80 : 0x7f;
  return is_fnuz && code == 0 ? 0 : code | (__float_as_uint(value) >> 24 & 0x80);
}

template <int kCount>
ROPE_DEVICE Chunk<Dtype::kByte, kCount> quantize(const float* values, Dtype dtype, float scale, float reciprocal) {
  float scaled[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) scaled[i] = quotient(values[i], scale, reciprocal);
  Chunk<Dtype::kByte, kCount> codes{};
#ifdef ROPE_HAS_FP8_CONVERSIONS
  if constexpr (kCount > 1) {
    const auto convert = [&](auto pack) {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) codes.words[i / 4] |= pack(scaled[i], scaled[i + 1]) << i % 4 * 8;
      return codes;
    };
    if (dtype == Dtype::kE4M3) return convert([](float low, float high) { return pack_fp8<false>(low, high); });
    if (dtype == Dtype::kE5M2) return convert([](float low, float high) { return pack_fp8<true>(low, high); });
    dtype = Dtype::kE4M3Fnuz;
  }
#endif
#pragma unroll
  for (int i = 0; i < kCount; ++i) codes.words[i / 4] |= fp8_code(scaled[i], dtype) << i % 4 * 8;
  return codes;
}

}  // namespace rope
