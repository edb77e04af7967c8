// The scales that a quantised tensor's codes are multiplied by, and q's factor.
#pragma once

#include "codes.h"
#include "tokens.h"

namespace rope {

ROPE_DEVICE float load_scale(const Format& format, const Vector& scale, uint32_t head, int64_t layer_offset = 0) {
  if (!format.has_scale) return 1.0f;
  return *reinterpret_cast<const float*>(scale.data + layer_offset + head / format.heads_per_scale * scale.stride);
}

ROPE_DEVICE float load_factor(const SegmentKind& shape, const Job& job, Token token) {
  return shape.has_factor ? *reinterpret_cast<const float*>(head_address(job.factor, token, 0)) : 1.0f;
}

// What a group's codes are multiplied by, from the bits of its stored scale.
ROPE_DEVICE float divisor_of(const Format& format, uint32_t bits, float scale) {
  if (format.scales_dtype == Dtype::kFloat32) return __uint_as_float(bits);
  if (format.scales_dtype == Dtype::kE8M0) return value_of(bits, Dtype::kE8M0);
  float value, unused;
  unpack_codes(bits, Dtype::kE4M3, value, unused);
  return value * scale;
}

ROPE_DEVICE uint32_t group_scale_for(const Format& format, float amax, float min_scale, float scale) {
  const float largest_float = __uint_as_float(0x7f7fffff);
  uint32_t bits = __float_as_uint(fmaxf(fminf(amax, largest_float) / largest_code(format.dtype), min_scale));
  if (format.power_of_two) bits = (bits + 0x7fffff) & 0x7f800000;
  if (format.scales_dtype == Dtype::kE4M3) return pack_codes(__uint_as_float(bits) / scale, 0.0f, Dtype::kE4M3);
  return format.scales_dtype == Dtype::kE8M0 ? bits >> 23 : bits;
}

}  // namespace rope
