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

// The levels that mix `kRows` channels, `distance` apart. Two levels at once halve the loads and stores.
template <int kRows>
ROPE_DEVICE void butterflies_between(float* values, size_t count, size_t distance, float factor) {
  for (float* run = values; run != values + count; run += kRows * distance) {
    for_each_vector(distance, [&](auto lanes, size_t i) ROPE_INLINED {
      Floats<lanes> rows[kRows];
      for (int row = 0; row < kRows; ++row) rows[row] = load<lanes>(run, row * distance + i);
      for (int apart = 1; apart < kRows; apart *= 2) {
        for (int row = 0; row < kRows; ++row) {
          if (row & apart) continue;
          const auto first = rows[row], second = rows[row + apart];
          rows[row] = first + second, rows[row + apart] = first - second;
        }
      }
      for (int row = 0; row < kRows; ++row) store<lanes>(run, row * distance + i, rows[row] * factor);
    });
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
  for (; 4 * distance <= size; distance *= 4) {
    butterflies_between<4>(values, count, distance, 4 * distance == size ? scale : 1.0f);
  }
  if (distance < size) butterflies_between<2>(values, count, distance, scale);
}

}  // namespace rope
