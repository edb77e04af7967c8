// How a shift rounds its keys again, and which scales it gives them. `_reference/shifts.py` has the reasons.
#pragma once

#include "scales.h"

namespace rope {

ROPE_DEVICE bool is_dithered(Dtype dtype) {
  return dtype != Dtype::kFloat32 && dtype != Dtype::kE5M2 && dtype != Dtype::kE2M1;
}

ROPE_DEVICE uint32_t dither_term(float value) { return __umulhi(__float_as_uint(value), __float_as_uint(value)); }

// Within half a step of 0, from the sum of the terms of a head's rotating values.
ROPE_DEVICE float dither_of(uint32_t sum) {
  sum = (sum ^ sum >> 16) * 0x7feb352du;
  sum = (sum ^ sum >> 15) * 0x846ca68bu;
  return (static_cast<int32_t>(sum >> 22) - 511.5f) * (1.0f / 1024);
}

ROPE_DEVICE float dither_at(uint32_t channel, float dither) {
  const float own = channel & 2 ? dither - copysignf(0.5f, dither) : dither;
  return channel & 1 ? -own : own;
}

// A value whose nearest code is one of the two beside `value`.
ROPE_DEVICE float dithered(float value, float dither, Dtype dtype) {
  if (dtype == Dtype::kInt8) return value + dither;
  const uint32_t mantissa_bits = dtype == Dtype::kFloat16 ? 10 : dtype == Dtype::kBFloat16 ? 7 : 3;
  const float binade = __uint_as_float(__float_as_uint(value) & 0xff800000u);
  const float step = 1.0f / (1 << mantissa_bits), share = 0.5f + dither, lean = mantissa_bits == 3 ? 1.0f / 22 : 0.0f;
  const float raised = fmaf(binade, share * fmaf(share, lean * step, (1.0f - lean) * step), value);
  return __uint_as_float(__float_as_uint(raised) & ~0u << (23 - mantissa_bits));
}

// Magnitudes below this are within half a step of a code.
ROPE_DEVICE float code_limit(Dtype dtype) {
  if (dtype == Dtype::kInt8) return 127.5f;
  const Minifloat format = minifloat(dtype);
  return __uint_as_float(__float_as_uint(format.largest) + (1 << (22 - format.mantissa_bits)));
}

// `earlier` and the result are the bits of a stored scale.
ROPE_DEVICE uint32_t shifted_group_scale(Format format, uint32_t earlier, float amax, float min_scale, float scale) {
  if (amax <= fabsf(divisor_of(format, earlier, scale)) * code_limit(format.dtype)) return earlier;
  format.power_of_two |= !is_dithered(format.dtype);
  return group_scale_for(format, amax, min_scale, scale);
}

}  // namespace rope
