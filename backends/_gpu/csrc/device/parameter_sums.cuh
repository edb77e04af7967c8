// The second launch of a norm's backward pass. It adds the groups' rows of partial sums up, in a fixed order, and
// rounds the totals to the parameters' dtypes. A block serves a few columns (grid x) of one segment (grid y).
#pragma once

#include "chunk.cuh"

namespace rope {

// `partial` is at the first of the parameter's `columns`. Heads that share the parameter may each have their own.
template <int kMostThreads>
ROPE_DEVICE void add_up(const Kind& kind, const Segment& segment, const char* partial, uint32_t columns,
                        ParameterGradient gradient, Dtype dtype) {
  constexpr uint32_t kLoadsInFlight = 16;
  const uint32_t column = blockIdx.x * kSummedColumns + threadIdx.x % kSummedColumns;
  const uint32_t rows_at_once = kind.block_threads / kSummedColumns;
  const bool exists = column < gradient.length;
  float total = 0.0f;
  for (uint32_t own = column; exists && own < columns; own += gradient.length) {
    for (uint32_t first = threadIdx.x / kSummedColumns; first < segment.groups;
         first += kLoadsInFlight * rows_at_once) {
      float terms[kLoadsInFlight] = {};
#pragma unroll
      for (uint32_t i = 0, group = first; i < kLoadsInFlight; ++i, group += rows_at_once) {
        const float* row = reinterpret_cast<const float*>(partial + group * segment.partial_sums.stride);
        if (group < segment.groups) terms[i] = row[own];
      }
#pragma unroll
      for (const float term : terms) total += term;
    }
  }

  __shared__ float totals[kMostThreads];
  __syncthreads();  // the last call may still be reading
  totals[threadIdx.x] = total;
  __syncthreads();
  if (!exists || threadIdx.x >= kSummedColumns) return;
  for (uint32_t row = 1; row < rows_at_once; ++row) total += totals[row * kSummedColumns + threadIdx.x];
  Chunk<1> rounded;
  rounded.from_floats(dtype, &total);
  rounded.store(gradient.data + column * element_bytes(dtype), dtype);
}

template <int kMostThreads>
ROPE_DEVICE void serve_parameter_sums(const Kind& kind, const NormKind& norm, const Segment& segment,
                                      const ParameterGradients& gradients) {
  const char* partial = segment.partial_sums.data;
  const uint32_t bytes = segment.partial_sums.stride / (norm.sums_weight && norm.sums_bias ? 2 : 1);  // of a parameter
  const uint32_t columns = bytes / sizeof(float);
  if (norm.sums_weight) {
    add_up<kMostThreads>(kind, segment, partial, columns, gradients.of_weight, norm.weight_dtype);
    partial += bytes;
  }
  if (norm.sums_bias) add_up<kMostThreads>(kind, segment, partial, columns, gradients.of_bias, norm.bias_dtype);
}

}  // namespace rope
