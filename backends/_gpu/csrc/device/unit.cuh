// One thread's share of a head: two chunks of channels, which either rotate together or pass through.
#pragma once

#include "chunk.cuh"
#include "work.cuh"

namespace rope {

// A plain `?:` on two array elements may choose an address, which would keep the array out of registers.
template <typename T>
ROPE_DEVICE T choose(bool condition, T yes, T no) {
  return condition ? yes : no;
}

// Something that each of a unit's two chunks has.
template <typename T>
struct ByChunk {
  T first, second;
};

// Where a unit's chunks lie in the head, counted in chunks.
struct Places {
  uint32_t first, second;
};

// Rotating chunks lie half the rotary width apart, unless they hold interleaved pairs side by side. Passing
// chunks are numbered as if the rotating ones were cut out; with an odd count, the last unit has one twice.
ROPE_DEVICE Places places_of(const Kind& kind, const SegmentKind& shape, uint32_t unit, bool interleaved) {
  if (kind.chunk_gap) return {unit, unit + kind.chunk_gap};
  const uint32_t start = shape.rotary_offset / kind.chunk, gap = 2 * shape.rotating_units;
  const bool are_adjacent = interleaved && !kind.has_pairs_within_chunks, rotates = unit < shape.rotating_units;
  const uint32_t rotating = start + (are_adjacent ? 2 * unit : unit);
  const uint32_t partner = rotating + (are_adjacent ? 1 : shape.rotating_units);
  // The same result as below. A branch takes fewer registers, but would lengthen the chain that few tokens wait for.
  if (rotates && kind.lookahead) return {rotating, partner};
  const uint32_t first = unit - shape.rotating_units, next = first + shape.units - shape.rotating_units;
  const uint32_t second = next < shape.passing_chunks ? next : first;
  const Places passing{first < start ? first : first + gap, second < start ? second : second + gap};
  return {rotates ? rotating : passing.first, rotates ? partner : passing.second};
}

// The same, as addresses.
struct Addresses {
  char *first, *second;

  // A number that depends on both, for `keep_order`.
  ROPE_DEVICE uint64_t digest() const { return reinterpret_cast<uint64_t>(first) ^ reinterpret_cast<uint64_t>(second); }
};

template <int kChunk>
struct Unit {
  static constexpr int kChannels = 2 * kChunk;
  Chunk<kChunk> first, second;

  // Only chunks of one channel serve tensors whose channels are not adjacent.
  ROPE_DEVICE static int64_t offset(uint32_t place, int64_t channel_stride, Dtype dtype) {
    if (dtype == Dtype::kE2M1) return kChunk == 1 ? place / 2 * channel_stride : place * (kChunk / 2);
    return kChunk == 1 ? place * channel_stride : place * kChunk * element_bytes(dtype);
  }

  ROPE_DEVICE static Addresses addresses(const char* head, int64_t channel_stride, Places places, Dtype dtype) {
    char* start = const_cast<char*>(head);
    return {start + offset(places.first, channel_stride, dtype), start + offset(places.second, channel_stride, dtype)};
  }

  ROPE_DEVICE static Addresses addresses(const Operand& operand, Token token, uint32_t head, Places places,
                                         Dtype dtype) {
    return addresses(head_address(operand, token, head), operand.channel, places, dtype);
  }

  ROPE_DEVICE static Unit load(Addresses addresses, Dtype dtype) {
    Unit unit;
    unit.first.load(addresses.first, dtype);
    unit.second.load(addresses.second, dtype);
    return unit;
  }

  ROPE_DEVICE static Unit load(const char* head, int64_t channel_stride, Places places, Dtype dtype) {
    return load(addresses(head, channel_stride, places, dtype), dtype);
  }

  ROPE_DEVICE void store(Addresses addresses, Dtype dtype) const {
    first.store(addresses.first, dtype);
    second.store(addresses.second, dtype);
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

  ROPE_DEVICE static Unit nans(Dtype dtype) {
    float values[kChannels];
#pragma unroll
    for (float& value : values) value = __uint_as_float(kNanBits);
    return from_floats(dtype, values);
  }

  // These two count a chunk once, even if the unit has it twice.
  ROPE_DEVICE static float sum(const float* values, Places places) {
    float first = 0.0f, second = 0.0f;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      first += values[i];
      second += values[kChunk + i];
    }
    return places.first == places.second ? first : first + second;
  }

  ROPE_DEVICE static float dot(const float* a, const float* b, Places places) {
    float first = 0.0f, second = 0.0f;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      first = fmaf(a[i], b[i], first);
      second = fmaf(a[kChunk + i], b[kChunk + i], second);
    }
    return places.first == places.second ? first : first + second;
  }
};

template <int kChunk>
ROPE_DEVICE void multiply(float factor, float* values) {
#pragma unroll
  for (int i = 0; i < 2 * kChunk; ++i) values[i] *= factor;
}

}  // namespace rope
