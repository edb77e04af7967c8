// e4m3fnuz and fp4 on a chip that converts only e4m3fn, a word of codes at a time. `triton/ptx.py` has the same steps.
//
// A number's fnuz code is e4m3fn's for twice that number, with two exceptions: 0x7f is 240 and not NaN, and 0x80 is NaN
// and not negative zero.
#pragma once

#include "platform.h"

#ifdef ROPE_HAS_FP8_CONVERSIONS
namespace rope {

constexpr uint32_t kSignOfEachByte = 0x80808080, kRestOfEachByte = 0x7f7f7f7f;

ROPE_DEVICE uint32_t e4m3_word(float a, float b, float c, float d) {
  return pack_fp8_in_hardware(a, b, Dtype::kE4M3) | pack_fp8_in_hardware(c, d, Dtype::kE4M3) << 16;
}

// Sets the top bit of each byte whose other bits are not 0.
ROPE_DEVICE uint32_t marked_if_not_zero(uint32_t codes) { return (codes & kRestOfEachByte) + kRestOfEachByte; }

ROPE_DEVICE uint32_t pack_four_fnuz(const float* values) {
  const uint32_t plain = e4m3_word(values[0], values[1], values[2], values[3]);
  const uint32_t doubled = e4m3_word(2 * values[0], 2 * values[1], 2 * values[2], 2 * values[3]);
  // From 240 up, which is 0x77 in `plain`, the code is one more: 0x7f for a saturated 0x7e, and 0x80 for NaN.
  const uint32_t raises = (((plain & kRestOfEachByte) + 0x09090909) & kSignOfEachByte) >> 7;
  return ((doubled & kRestOfEachByte) + raises) | (doubled & marked_if_not_zero(doubled) & kSignOfEachByte);
}

ROPE_DEVICE void unpack_four_fnuz(uint32_t codes, float* values) {
  const uint32_t nans = codes & ~marked_if_not_zero(codes);
#pragma unroll
  for (uint32_t first = 0; first < 4; first += 2) {
    // In fp16's places, a code is its value over 128.
    const uint32_t placed = permuted_bytes(codes, 0x9180 + first * 0x1111) << 7 & 0xbf80bf80;
    const uint32_t halves = placed | permuted_bytes(nans, 0x9988 + first * 0x1111);
    unpack_multiplied(halves, 128.0f, values[first], values[first + 1]);
  }
}

// Each of fp4's three sizes of step adds its share of a code to 2^23, which rounds it. NaN has no share, and no sign.
ROPE_DEVICE uint32_t pack_eight_e2m1(const float* values) {
  const auto four_magnitudes = [](const float* own) {
    float sum = 0x1p23f;
#pragma unroll
    for (int i = 3; i >= 0; --i) {
      const auto share = [&](float start) { return __saturatef(fmaf(fabsf(own[i]), 0.5f, -0.5f * start)); };
      sum = fmaf(sum, 16.0f, -15 * 0x1p23f);  // moves the codes so far up
      sum = fmaf(share(2.0f), 2.0f, fmaf(share(0.0f), 4.0f, sum)) + share(4.0f);
    }
    return __float_as_uint(sum) & 0xffff;
  };
  const auto signs = [](const float* own) { return e4m3_word(own[0], own[2], own[4], own[6]) & kSignOfEachByte; };
  return four_magnitudes(values) | four_magnitudes(values + 4) << 16 | signs(values) >> 4 | signs(values + 1);
}

ROPE_DEVICE void unpack_eight_e2m1(uint32_t codes, float* values) {
#pragma unroll
  for (int first = 0; first < 2; ++first) {
    // In e4m3's places, a code is its value over 64.
    const uint32_t high = codes << (4 - 4 * first), placed = (high & kSignOfEachByte) | (high >> 2 & 0x1c1c1c1c);
    unpack_multiplied(e4m3_as_halves(placed), 64.0f, values[first], values[first + 2]);
    unpack_multiplied(e4m3_as_halves(placed >> 16), 64.0f, values[first + 4], values[first + 6]);
  }
}

// These two return whether they did the work.
template <int kChannels>
ROPE_DEVICE bool pack_by_words(Dtype dtype, const float* values, uint32_t* words) {
  if (kChannels == 8 && dtype == Dtype::kE2M1) return words[0] = pack_eight_e2m1(values), true;
  if (kChannels < 4 || dtype != Dtype::kE4M3Fnuz) return false;
#pragma unroll
  for (int i = 0; i < kChannels / 4; ++i) words[i] = pack_four_fnuz(values + 4 * i);
  return true;
}

template <int kChannels>
ROPE_DEVICE bool unpack_by_words(Dtype dtype, const uint32_t* words, float* values) {
  if (kChannels == 8 && dtype == Dtype::kE2M1) return unpack_eight_e2m1(words[0], values), true;
  if (kChannels < 4 || dtype != Dtype::kE4M3Fnuz) return false;
#pragma unroll
  for (int i = 0; i < kChannels / 4; ++i) unpack_four_fnuz(words[i], values + 4 * i);
  return true;
}

}  // namespace rope
#endif
