// What the headers that are shared with the GPU kernels expect of a platform, written so that loops vectorise.
#pragma once

#include <c10/util/Half.h>

#include <cmath>
#include <cstring>

#include "job.h"

#define ROPE_DEVICE inline __attribute__((always_inline))

namespace rope {

template <typename T>
ROPE_DEVICE T load_unaligned(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

ROPE_DEVICE uint32_t __float_as_uint(float value) { return load_unaligned<uint32_t>(&value); }
ROPE_DEVICE float __uint_as_float(uint32_t bits) { return load_unaligned<float>(&bits); }
ROPE_DEVICE uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }
ROPE_DEVICE float unpack_float16(uint16_t bits) { return c10::Half(bits, c10::Half::from_bits()); }

// One instruction each, where the C library's are calls. Only `value` may be NaN.
ROPE_DEVICE float fminf(float value, float limit) { return value < limit ? value : limit; }
ROPE_DEVICE float fmaxf(float value, float limit) { return value > limit ? value : limit; }

// The build fuses no product by itself, so each result is rounded alike on every path. Only SSE2 rounds this twice.
ROPE_DEVICE float multiply_add(float a, float b, float c) {
#if defined(__FMA__) || defined(__aarch64__)
  return __builtin_fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

// The coefficients start with the constant one.
template <typename... Floats>
ROPE_DEVICE float polynomial(float x, float first, Floats... others) {
  if constexpr (sizeof...(others) == 0) {
    return first;
  } else {
    return multiply_add(x, polynomial(x, others...), first);
  }
}

// `phase` counts 2^-32 turns. Within an eighth of a turn of the nearest axis, these Taylor series are good to 2^-25.
ROPE_DEVICE void cos_and_sin_of(uint32_t phase, float& cos, float& sin) {
  const uint32_t quarters = (phase + (1u << 29)) >> 30;
  const float x = static_cast<int32_t>(phase - (quarters << 30)) * (3.14159265358979f / 2147483648.0f), x2 = x * x;
  const float even = polynomial(x2, 1.0f, -0.5f, 1.0f / 24, -1.0f / 720, 1.0f / 40320);
  const float odd = multiply_add(x * x2, polynomial(x2, -1.0f / 6, 1.0f / 120, -1.0f / 5040, 1.0f / 362880), x);
  cos = (quarters & 1 ? odd : even) * ((quarters + 1) & 2 ? -1.0f : 1.0f);
  sin = (quarters & 1 ? even : odd) * (quarters & 2 ? -1.0f : 1.0f);
}

}  // namespace rope
