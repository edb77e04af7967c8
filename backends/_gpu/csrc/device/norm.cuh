// What a norm's two passes share: sums over a team, and the weight and the bias.
#pragma once

#include "unit.cuh"
#include "work.cuh"

namespace rope {

// Gives each thread the team's sums, added in the same order on every run. The whole block must call it. A thread that
// `has_item` gives its `place` in the team. Calls with the same `kUse` need a barrier between them.
template <int kUse, int kCount>
ROPE_DEVICE void sum_over_team(const Kind& kind, const SegmentKind& shape, bool has_item, uint32_t place,
                               float (&values)[kCount]) {
#pragma unroll
  for (float& value : values) {
    value = sum_over_threads(has_item ? value : 0.0f, shape.threads_per_team, kind.norm_threads);
  }
  if (kind.norm_threads <= kWarpLanes) return;

  __shared__ float of_warps[kCount][kMaxBlockThreads / kWarpLanes];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (threadIdx.x % kWarpLanes == 0) of_warps[i][threadIdx.x / kWarpLanes] = values[i];
  }
  __syncthreads();
  if (!has_item || !shape.norm.exists || shape.threads_per_team <= kWarpLanes) return;
  const uint32_t first_warp = (threadIdx.x - place) / kWarpLanes;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values[i] = 0.0f;
    for (uint32_t warp = 0; warp < kind.norm_threads / kWarpLanes; ++warp) {
      if (warp < shape.threads_per_team / kWarpLanes) values[i] += of_warps[i][first_warp + warp];
    }
  }
}

ROPE_DEVICE float mean_of(const SegmentKind& shape, float sum) {
  return sum * (1.0f / (shape.heads_per_team * shape.width));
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
      values[i] *= norm.has_weight ? fmaf(weights[i], inverse_std, offset) : inverse_std;
      if (norm.has_bias) values[i] += biases[i];
    }
  }
};

}  // namespace rope
