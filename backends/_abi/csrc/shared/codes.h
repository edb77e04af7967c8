// The codes of fp8, fp4 and int8. Rounding is to nearest even, and saturates. NaN is kept, or is 0 where it has no
// code.
#pragma once

#include "platform.h"

namespace rope {

constexpr uint32_t kNanBits = 0x7fffffff;

// An element of fp4 holds two channels.
ROPE_DEVICE uint32_t element_bytes(Dtype dtype) {
  return dtype == Dtype::kFloat32 ? 4 : dtype == Dtype::kFloat16 || dtype == Dtype::kBFloat16 ? 2 : 1;
}

struct Minifloat {
  uint32_t mantissa_bits, bias, sign_bit, nan;
  float largest;
};

ROPE_DEVICE Minifloat minifloat(Dtype dtype) {
  if (dtype == Dtype::kE2M1) return {1, 1, 0x8, 0, 6.0f};
  if (dtype == Dtype::kE5M2) return {2, 15, 0x80, 0x7f, 57344.0f};
  if (dtype == Dtype::kE4M3Fnuz) return {3, 8, 0x80, 0x80, 240.0f};  // the code of negative zero stands for NaN
  return {3, 7, 0x80, 0x7f, 448.0f};
}

ROPE_DEVICE float largest_code(Dtype dtype) { return dtype == Dtype::kInt8 ? 127.0f : minifloat(dtype).largest; }

// Over its three sizes of step, fp4's code is the least of three lines. Added to 2^23, each rounds to a whole number.
ROPE_DEVICE uint32_t e2m1_code_of(float value) {
  const float magnitude = fabsf(value), zero = 8388608.0f;
  const float below_four = fminf(2.0f * magnitude + zero, magnitude + (zero + 2.0f));
  const float code = fminf(below_four, fminf(0.5f * magnitude + (zero + 4.0f), zero + 7.0f));
  return value == value ? (__float_as_uint(code) & 0x7) | (__float_as_uint(value) >> 28 & 0x8) : 0;
}

// For chips and formats without an instruction.
ROPE_DEVICE uint32_t code_of(float value, Dtype dtype) {
  if (dtype == Dtype::kInt8) {
    return value == value ? static_cast<int32_t>(rintf(fminf(fmaxf(value, -128.0f), 127.0f))) & 0xff : 0;
  }
  if (dtype == Dtype::kE2M1) return e2m1_code_of(value);
  const Minifloat format = minifloat(dtype);
  const float magnitude = fminf(fabsf(value), format.largest);
  const uint32_t own_exponent = __float_as_uint(magnitude) >> 23, smallest_exponent = 128 - format.bias;
  const uint32_t exponent = own_exponent > smallest_exponent ? own_exponent : smallest_exponent;
  // In a sum with this power of two, fp32's last place is the format's step.
  const uint32_t shifter = (exponent + 23 - format.mantissa_bits) << 23;
  const uint32_t steps = __float_as_uint(magnitude + __uint_as_float(shifter)) - shifter;
  const uint32_t code = ((exponent - smallest_exponent) << format.mantissa_bits) + steps;
  const bool has_sign = (__float_as_uint(value) >> 31) & !((format.nan == format.sign_bit) & (code == 0));
  const uint32_t number = code | (has_sign ? format.sign_bit : 0);
  return value == value ? number : format.nan;
}

ROPE_DEVICE float value_of(uint32_t code, Dtype dtype) {
  if (dtype == Dtype::kInt8) return static_cast<signed char>(code);
  if (dtype == Dtype::kE5M2) return unpack_float16(code << 8);
  if (dtype == Dtype::kE8M0) return __uint_as_float(code == 0 ? 1 << 22 : code == 0xff ? kNanBits : code << 23);
  // Moved to fp32's places, the fields are right but for the bias, even in a denormal.
  const Minifloat format = minifloat(dtype);
  const uint32_t bits = dtype == Dtype::kE2M1 ? 4 : 8, magnitude = code & (format.sign_bit - 1);
  const uint32_t sign_extended = static_cast<int32_t>(code << (32 - bits)) >> (9 + format.mantissa_bits - bits);
  const uint32_t fields = 1u << 31 | (format.sign_bit - 1) << (23 - format.mantissa_bits);
  const float unbiased = __uint_as_float(sign_extended & fields);
  const bool is_nan = dtype == Dtype::kE4M3 ? magnitude == format.nan : dtype == Dtype::kE4M3Fnuz && code == format.nan;
  return is_nan ? __uint_as_float(kNanBits) : unbiased * __uint_as_float((254 - format.bias) << 23);
}

// `low` lands in the low bits.
ROPE_DEVICE uint32_t pack_codes(float low, float high, Dtype dtype) {
#ifdef ROPE_HAS_INT8_CONVERSION
  if (dtype == Dtype::kInt8) return pack_int8_in_hardware(low, high);
#endif
#ifdef ROPE_HAS_FP8_CONVERSIONS
  if (dtype == Dtype::kE4M3 || dtype == Dtype::kE5M2) return pack_fp8_in_hardware(low, high, dtype);
#endif
  return code_of(low, dtype) | code_of(high, dtype) << (dtype == Dtype::kE2M1 ? 4 : 8);
}

// Takes the two codes in the low bits of `codes`.
ROPE_DEVICE void unpack_codes(uint32_t codes, Dtype dtype, float& low, float& high) {
#ifdef ROPE_HAS_FP8_CONVERSIONS
  if (dtype == Dtype::kE4M3) return unpack_e4m3_in_hardware(codes, low, high);
#endif
  const uint32_t bits = dtype == Dtype::kE2M1 ? 4 : 8, mask = (1 << bits) - 1;
  low = value_of(codes & mask, dtype), high = value_of(codes >> bits & mask, dtype);
}

}  // namespace rope
