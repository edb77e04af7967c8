// The Hadamard transform of a head, as sums and differences of channels that lie 1, 2, 4 and so on apart.
#pragma once

#include "unit.cuh"

namespace rope {

constexpr uint32_t kMaxHadamard = 256;

// A channel of each of the chunks `distance` away from the unit's, wherever in the head those lie.
ROPE_DEVICE ByChunk<float> partners_in_shared_memory(const Kind& kind, bool takes_part, uint32_t unit, Places places,
                                                     uint32_t distance, ByChunk<float> own) {
  __shared__ float of_chunks[2 * kMaxBlockThreads];
  const uint32_t head_start = 2 * (threadIdx.x - unit);
  team_barrier(kind.hadamard_threads);  // the last call may still be reading
  if (takes_part) of_chunks[head_start + places.first] = own.first, of_chunks[head_start + places.second] = own.second;
  team_barrier(kind.hadamard_threads);
  if (!takes_part) return {};
  return {of_chunks[head_start + (places.first ^ distance)], of_chunks[head_start + (places.second ^ distance)]};
}

// The same, where the units hold the head's chunks in order, each with the one `kind.hadamard_gap` after it.
ROPE_DEVICE ByChunk<float> partners_by_shuffles(const Kind& kind, uint32_t distance, ByChunk<float> own) {
  if (distance == kind.hadamard_gap) return {own.second, own.first};
  const uint32_t lanes = distance < kind.hadamard_gap ? distance : distance / 2;
  return {shuffled(own.first, lanes), shuffled(own.second, lanes)};
}

// Leaves the values of a segment without a transform alone. The whole block must call it.
template <int kChunk>
ROPE_DEVICE void hadamard_transform(const Kind& kind, const SegmentKind& shape, bool has_item, uint32_t unit,
                                    Places places, float* values) {
  if (kind.hadamard_gap && !shape.has_hadamard) return;  // such a segment has warps of its own
#pragma unroll
  for (int distance = 1; distance < kChunk; distance *= 2) {
    if (!shape.has_hadamard || distance >= kind.hadamard) break;
#pragma unroll
    for (int i = 0; i < 2 * kChunk; ++i) {
      if (i & distance) continue;
      const float first = values[i], second = values[i + distance];
      values[i] = first + second, values[i + distance] = first - second;
    }
  }
#pragma unroll
  for (uint32_t distance = 1; distance < kMaxHadamard / kChunk; distance *= 2) {
    if (distance >= kind.hadamard / kChunk) break;
    const ByChunk<float> signs{places.first & distance ? -1.0f : 1.0f, places.second & distance ? -1.0f : 1.0f};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const ByChunk<float> own{values[i], values[kChunk + i]};
      const ByChunk<float> other = kind.hadamard_gap ? partners_by_shuffles(kind, distance, own)
                                                     : partners_in_shared_memory(kind, has_item && shape.has_hadamard,
                                                                                 unit, places, distance, own);
      if (!shape.has_hadamard) continue;
      values[i] = fmaf(signs.first, own.first, other.first);
      values[kChunk + i] = fmaf(signs.second, own.second, other.second);
    }
  }
  if (shape.has_hadamard) multiply<kChunk>(1.0f / sqrtf(kind.hadamard), values);
}

}  // namespace rope
