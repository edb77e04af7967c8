// The backward pass of a norm and a rotation.
#pragma once

#include "angles.h"
#include "hadamard.h"
#include "norm.h"

namespace rope {

// Each group of tokens adds to a row of sums of its own, in order, so it does not matter which thread serves it.
inline void serve_norm_backward(const Kind& kind, const Job& job, uint32_t segment_index, uint32_t first_group,
                                uint32_t end_group) {
  const SegmentKind& shape = kind.segments[segment_index];
  const Segment& segment = job.segments[segment_index];
  Norm norm(shape, segment);
  Angles angles(kind, job);
  Values input(shape.heads, shape.width), gradient(shape.heads, shape.width);
  const Span whole{0, shape.width};
  for (uint32_t group = first_group; group < end_group; ++group) {
    float* sums = reinterpret_cast<float*>(segment.partial_sums.data + group * segment.partial_sums.stride);
    std::fill_n(sums, norm.sums_count(), 0.0f);
    const uint32_t first = group * segment.tokens_per_group;
    for (uint32_t number = first; number < std::min(job.tokens, first + segment.tokens_per_group); ++number) {
      const Token token = token_at(kind, job, number);
      input.read(heads_of(segment.second_input, token, kind.dtype, shape.heads), whole);
      gradient.read(heads_of(segment.source, token, kind.dtype, shape.heads), whole);
      if (kind.hadamard_first) transform(gradient, kind.hadamard);
      if (kind.hadamard_last) transform(input, kind.hadamard);
      if (shape.has_factor) gradient.multiply(factor_of(job, token));
      angles.find(token);
      if (shape.norm.after_rotation) {
        angles.rotate_back(input, shape.rotary_offset);  // the job's rotation is the forward pass's, transposed
        norm.backward(input, gradient, sums);
        angles.rotate(gradient, shape.rotary_offset);
      } else {
        angles.rotate(gradient, shape.rotary_offset);
        norm.backward(input, gradient, sums);
      }
      if (kind.hadamard_last) transform(gradient, kind.hadamard);
      gradient.write(heads_of(segment.output.operand, token, kind.dtype, shape.heads), whole);
    }
  }
}

// Adds the groups' rows up. Heads that share a parameter may each have columns of their own.
inline void add_up_parameter_sums(const NormKind& norm, const Segment& segment, const ParameterGradients& gradients) {
  const char* partial = segment.partial_sums.data;
  const int64_t stride = segment.partial_sums.stride, bytes = stride / (norm.sums_weight && norm.sums_bias ? 2 : 1);
  for (const auto& [gradient, dtype] :
       {std::pair{gradients.of_weight, norm.weight_dtype}, std::pair{gradients.of_bias, norm.bias_dtype}}) {
    const size_t length = gradient.length;
    if (length == 0) continue;
    Values totals(1, length);
    float* __restrict total = totals[0];
    std::fill_n(total, length, 0.0f);
    for (uint32_t group = 0; group < segment.groups; ++group) {
      const float* row = reinterpret_cast<const float*>(partial + group * stride);
      for (size_t first = 0; first < bytes / sizeof(float); first += length) {
        for (size_t i = 0; i < length; ++i) total[i] += row[first + i];
      }
    }
    totals.write({gradient.data, dtype, 1, 0, element_bytes(dtype)}, {0, gradient.length});
    partial += bytes;
  }
}

}  // namespace rope
