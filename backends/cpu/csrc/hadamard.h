// The Hadamard transform of a table that has one, as levels of sums and differences.
#pragma once

#include "heads.h"

namespace rope {

// The levels from `kDistance` up, of those whose two channels lie in one vector.
template <int kDistance = 1>
ROPE_DEVICE Floats<kLanes> butterflies_within(Floats<kLanes> values, uint32_t size) {
  if constexpr (kDistance == kLanes) {
    return values;
  } else {
    if (kDistance == size) return values;
    Floats<kLanes> signs;
    for (int lane = 0; lane < kLanes; ++lane) signs[lane] = lane & kDistance ? -1.0f : 1.0f;
    return butterflies_within<2 * kDistance>(multiply_add(values, signs, shuffled<kDistance>(values)), size);
  }
}

// Multiplies each run of `size` channels by Sylvester's matrix over sqrt(size).
inline void transform(Values& heads, uint32_t size) {
  float* values = heads[0];
  const size_t count = size_t{heads.count} * heads.width;
  const float scale = 1 / std::sqrt(static_cast<double>(size));
  size_t distance = 1;
  if (count % kLanes == 0) {
    distance = std::min<size_t>(size, kLanes);
    const float factor = distance == size ? scale : 1.0f;
    for (size_t i = 0; i < count; i += kLanes) {
      store<kLanes>(values, i, butterflies_within(load<kLanes>(values, i), size) * factor);
    }
  }
  for (; distance < size; distance *= 2) {
    const float factor = 2 * distance == size ? scale : 1.0f;
    for (float* run = values; run != values + count; run += 2 * distance) {
      for_each_vector(distance, [&](auto lanes, size_t i) ROPE_INLINED {
        const auto first = load<lanes>(run, i), second = load<lanes>(run, distance + i);
        store<lanes>(run, i, (first + second) * factor), store<lanes>(run, distance + i, (first - second) * factor);
      });
    }
  }
}

}  // namespace rope
