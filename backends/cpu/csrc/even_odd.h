// Twice a vector's channels of bf16, as one vector of the even ones and one of the odd ones. A word of memory holds one
// of each, so they load and store with no shuffle, which makes a rotation about a fifth faster.
#pragma once

#include "vectors.h"

namespace rope {

constexpr int kEvenOddLanes = 2 * kLanes;

struct EvenOdd {
  Floats<kLanes> even, odd;

  ROPE_DEVICE EvenOdd operator-() const { return {-even, -odd}; }
  ROPE_DEVICE EvenOdd operator*(EvenOdd other) const { return {even * other.even, odd * other.odd}; }
  ROPE_DEVICE EvenOdd operator*(float factor) const { return {even * factor, odd * factor}; }
};

ROPE_DEVICE EvenOdd multiply_add(EvenOdd a, EvenOdd b, EvenOdd c) {
  return {multiply_add(a.even, b.even, c.even), multiply_add(a.odd, b.odd, c.odd)};
}

// Puts the even ones of each `kEvenOddLanes` floats in front of the odd ones, as `load_channels` expects them.
inline const float* in_even_odd_order(const float* __restrict from, size_t count, float* __restrict to) {
  for (size_t first = 0; first < count; first += kEvenOddLanes) {
#pragma GCC unroll 1  // so that the loop is vectorised, and not its elements moved one by one
    for (size_t i = 0; i < kLanes; ++i)
      to[first + i] = from[first + 2 * i], to[first + kLanes + i] = from[first + 2 * i + 1];
  }
  return to;
}

// Like `load`, but `kEvenOddLanes` channels come as an `EvenOdd`.
template <int kCount, Dtype kDtype = Dtype::kFloat32>
ROPE_DEVICE auto load_channels(const void* start, size_t first) {
  if constexpr (kCount != kEvenOddLanes) {
    return load<kCount, kDtype>(start, first);
  } else if constexpr (kDtype == Dtype::kBFloat16) {
    const auto words = load_unaligned<Words<kLanes>>(static_cast<const uint16_t*>(start) + first);
    return EvenOdd{Floats<kLanes>(words << 16), Floats<kLanes>(words & 0xffff0000)};
  } else {
    return EvenOdd{load<kLanes>(start, first), load<kLanes>(start, first + kLanes)};
  }
}

template <int kCount, Dtype kDtype>
ROPE_DEVICE void store(void* start, size_t first, EvenOdd values) {
  const Words<kLanes> words =
      bfloat16_words<kLanes>(values.even) >> 16 | (bfloat16_words<kLanes>(values.odd) & 0xffff0000);
  std::memcpy(static_cast<uint16_t*>(start) + first, &words, sizeof words);
}

// Each channel takes the value of the other channel of its interleaved pair.
ROPE_DEVICE EvenOdd partners(EvenOdd values) { return {values.odd, values.even}; }

template <typename Vector>
ROPE_DEVICE Vector partners(Vector values) {
  return shuffled<1>(values);
}

}  // namespace rope
