// One thread's share of a head: two chunks of channels, which either rotate together or pass through.
#pragma once

#include "chunk.cuh"

namespace rope {

// Where a unit's chunks lie in the head, counted in chunks.
struct Places {
  uint32_t first, second;
};

// Rotating chunks lie half the rotary width apart, unless they hold interleaved pairs side by side. Passing
// chunks are numbered as if the rotating ones were cut out; with an odd count, the last unit has one twice.
ROPE_DEVICE Places places_of(const Kind& kind, const SegmentKind& shape, uint32_t unit, bool interleaved) {
  const uint32_t start = shape.rotary_offset / kind.chunk;
  if (unit < shape.rotating_units) {
    if (interleaved && !kind.has_pairs_within_chunks) return {start + 2 * unit, start + 2 * unit + 1};
    return {start + unit, start + unit + shape.rotating_units};
  }
  const uint32_t first = unit - shape.rotating_units, next = first + shape.units - shape.rotating_units;
  const uint32_t second = next < shape.passing_chunks ? next : first, gap = 2 * shape.rotating_units;
  return {first < start ? first : first + gap, second < start ? second : second + gap};
}

template <int kChunk>
struct Unit {
  static constexpr int kChannels = 2 * kChunk;
  Chunk<kChunk> first, second;

  // Only chunks of one channel serve tensors whose channels are not adjacent.
  ROPE_DEVICE static int64_t offset(uint32_t place, int64_t channel_stride, Dtype dtype) {
    return kChunk == 1 ? place * channel_stride : place * kChunk * element_bytes(dtype);
  }

  ROPE_DEVICE static Unit load(const char* head, int64_t channel_stride, Places places, Dtype dtype) {
    Unit unit;
    unit.first.load(head + offset(places.first, channel_stride, dtype), dtype);
    unit.second.load(head + offset(places.second, channel_stride, dtype), dtype);
    return unit;
  }

  ROPE_DEVICE void store(char* head, int64_t channel_stride, Places places, Dtype dtype) const {
    first.store(head + offset(places.first, channel_stride, dtype), dtype);
    second.store(head + offset(places.second, channel_stride, dtype), dtype);
  }

  ROPE_DEVICE void to_floats(Dtype dtype, float* values) const {
    first.to_floats(dtype, values);
    second.to_floats(dtype, values + kChunk);
  }

  ROPE_DEVICE static Unit from_floats(Dtype dtype, const float* values) {
    Unit unit;
    unit.first.from_floats(dtype, values);
    unit.second.from_floats(dtype, values + kChunk);
    return unit;
  }

  // Counts a chunk once, even if the unit has it twice.
  ROPE_DEVICE static float dot(const float* a, const float* b, Places places) {
    float first = 0.0f, second = 0.0f;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      first += a[i] * b[i];
      second += a[kChunk + i] * b[kChunk + i];
    }
    return places.first == places.second ? first : first + second;
  }
};

}  // namespace rope
