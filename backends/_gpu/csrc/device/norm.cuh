// What a norm's two passes share: sums over a team, and the weight and the bias.
#pragma once

#include "unit.cuh"
#include "work.cuh"

namespace rope {

constexpr float kNoTerm = -0.0f;  // adding it changes no bit, not even of -0

template <int kCount>
ROPE_DEVICE float sum_as_tree(const float* terms) {
  if constexpr (kCount == 1) {
    return terms[0];
  } else {
    return sum_as_tree<kCount / 2>(terms) + sum_as_tree<kCount / 2>(terms + kCount / 2);
  }
}

// From the sums of each warp to those of its team. The whole block must call it. A thread that `has_item` gives its
// `place` in the team. Calls with the same `kUse` need a barrier between them.
template <int kUse, int kCount>
ROPE_DEVICE void sum_over_warps(const Kind& kind, const SegmentKind& shape, bool has_item, uint32_t place,
                                float (&values)[kCount]) {
  if (kind.norm_threads <= kWarpLanes) return;

  constexpr int kWarps = kMaxBlockThreads / kWarpLanes;
  __shared__ float of_warps[kCount][kWarps];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (threadIdx.x % kWarpLanes == 0) of_warps[i][threadIdx.x / kWarpLanes] = values[i];
  }
  __syncthreads();
  if (!has_item || !shape.norm.exists || shape.threads_per_team <= kWarpLanes) return;
  const uint32_t first_warp = (threadIdx.x - place) / kWarpLanes;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    float terms[kWarps];
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const bool is_own = warp < kind.norm_threads / kWarpLanes && warp < shape.threads_per_team / kWarpLanes;
      terms[warp] = is_own ? of_warps[i][first_warp + warp] : kNoTerm;
    }
    values[i] = sum_as_tree<kWarps>(terms);
  }
}

// The same from each thread's own sums.
template <int kUse, int kCount>
ROPE_DEVICE void sum_over_team(const Kind& kind, const SegmentKind& shape, bool has_item, uint32_t place,
                               float (&values)[kCount]) {
#pragma unroll
  for (float& value : values) {
    value = sum_over_threads(has_item ? value : 0.0f, shape.threads_per_team, kind.norm_threads);
  }
  sum_over_warps<kUse>(kind, shape, has_item, place, values);
}

ROPE_DEVICE float mean_of(const SegmentKind& shape, float sum) {
  return sum * (1.0f / (shape.heads_per_team * shape.width));
}

ROPE_DEVICE float inverse_std_of(const SegmentKind& shape, const Segment& segment, float squares) {
  return rsqrtf(fmaf(squares, mean_of(shape, 1.0f), segment.eps));
}

template <int kChunk>
ROPE_DEVICE void subtract(float amount, float* values) {
#pragma unroll
  for (int i = 0; i < 2 * kChunk; ++i) values[i] -= amount;
}

template <int kChunk>
ROPE_DEVICE Unit<kChunk> load_parameter(const NormKind& norm, const Parameter& parameter, Dtype dtype, uint32_t head,
                                        Places places) {
  const char* row = parameter.data + (norm.differs_by_head ? head * parameter.head : 0);
  return Unit<kChunk>::load(row, parameter.channel, places, dtype);
}

template <int kChunk>
struct NormParameters {
  Unit<kChunk> weight, bias;

  ROPE_DEVICE void load(const NormKind& norm, const Segment& segment, uint32_t head, Places places) {
    if (norm.has_weight) weight = load_parameter<kChunk>(norm, segment.weight, norm.weight_dtype, head, places);
    if (norm.has_bias) bias = load_parameter<kChunk>(norm, segment.bias, norm.bias_dtype, head, places);
  }

  // `values` have lost their mean.
  ROPE_DEVICE void apply(const NormKind& norm, const Segment& segment, float inverse_std, float* values) const {
    float weights[2 * kChunk], biases[2 * kChunk];
    weight.to_floats(norm.weight_dtype, weights);
    bias.to_floats(norm.bias_dtype, biases);
    const float offset = segment.weight_offset * inverse_std;
#pragma unroll
    for (int i = 0; i < 2 * kChunk; ++i) {
      const float factor = norm.has_weight ? fmaf(weights[i], inverse_std, offset) : inverse_std;
      values[i] = fmaf(values[i], factor, norm.has_bias ? biases[i] : kNoTerm);
    }
  }
};

}  // namespace rope
