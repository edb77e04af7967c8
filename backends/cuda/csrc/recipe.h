// A job described without its tensors, so that one description serves many calls.
// recipe.py writes these structs; the two must list the same fields.
#pragma once

#include <c10/core/TensorImpl.h>

#include "job.h"

namespace rope {

constexpr int64_t kAbsent = -1;

struct OperandRecipe {
  int64_t tensor;  // its place among the call's arguments
  int64_t axes[3];
  int64_t first_channel;
};

struct SegmentRecipe {
  int64_t heads, width, rotary_offset, summed_heads;
  OperandRecipe source, output, cache, norm_input;
  int64_t scale, weight, weight_sums;
  double eps, weight_offset;
};

struct Recipe {
  int64_t cos, sin, axis_masks, reads_interleaved, writes_interleaved, negates_sin;
  OperandRecipe positions, slots;
  int64_t segment_count;
  SegmentRecipe segments[kMaxSegments];
};

using Tensors = c10::TensorImpl* const*;

inline Dtype dtype_of(const c10::TensorImpl& tensor) {
  switch (tensor.dtype().toScalarType()) {
    case c10::ScalarType::BFloat16: return Dtype::kBFloat16;
    case c10::ScalarType::Half: return Dtype::kFloat16;
    case c10::ScalarType::Float8_e4m3fn: return Dtype::kE4M3;
    case c10::ScalarType::Float8_e4m3fnuz: return Dtype::kE4M3Fnuz;
    case c10::ScalarType::Float8_e5m2: return Dtype::kE5M2;
    default: return Dtype::kFloat32;
  }
}

inline int64_t axis_size(const OperandRecipe& recipe, int axis, Tensors tensors) {
  return recipe.axes[axis] == kAbsent ? 1 : tensors[recipe.tensor]->sizes()[recipe.axes[axis]];
}

// A dimension of size 1 broadcasts, whatever stride PyTorch gave it.
inline int64_t stride_bytes(const c10::TensorImpl& tensor, int64_t dim) {
  return dim == kAbsent || tensor.sizes()[dim] == 1 ? 0 : tensor.strides()[dim] * tensor.itemsize();
}

inline Operand bind(const OperandRecipe& recipe, Tensors tensors, bool written) {
  if (recipe.tensor == kAbsent) return {};
  c10::TensorImpl& tensor = *tensors[recipe.tensor];
  char* data = static_cast<char*>(written ? tensor.mutable_data() : const_cast<void*>(tensor.data()));
  const int64_t channel_bytes = tensor.strides().back() * tensor.itemsize();
  return {data + recipe.first_channel * channel_bytes, stride_bytes(tensor, recipe.axes[0]),
          stride_bytes(tensor, recipe.axes[1]), stride_bytes(tensor, recipe.axes[2]), channel_bytes};
}

inline Indices bind_indices(const OperandRecipe& recipe, Tensors tensors) {
  if (recipe.tensor == kAbsent) return {};
  const Operand operand = bind(recipe, tensors, false);
  return {operand.data, operand.outer_bytes, operand.inner_bytes, tensors[recipe.tensor]->itemsize() == 8};
}

inline int64_t table_rows(const c10::TensorImpl& plane) { return plane.sizes()[plane.dim() - 2]; }

inline TablePlane bind_plane(const c10::TensorImpl& plane) {
  const int64_t dims = plane.dim();
  return {static_cast<const char*>(plane.data()), stride_bytes(plane, dims == 3 ? 0 : kAbsent),
          static_cast<uint32_t>(stride_bytes(plane, dims - 2)), static_cast<uint32_t>(stride_bytes(plane, dims - 1))};
}

inline Fusion bind_fusion(const SegmentRecipe& recipe, Tensors tensors) {
  Fusion fusion{};
  if (recipe.weight != kAbsent) {
    const c10::TensorImpl& weight = *tensors[recipe.weight];
    fusion.weight = static_cast<const char*>(weight.data());
    fusion.weight_channel_bytes = stride_bytes(weight, 0);
    fusion.weight_dtype = dtype_of(weight);
    fusion.eps = recipe.eps;
    fusion.weight_offset = recipe.weight_offset;
    fusion.inverse_width = 1.0 / recipe.width;
  }
  if (recipe.scale != kAbsent) {
    const c10::TensorImpl& scale = *tensors[recipe.scale];
    fusion.scale = static_cast<const char*>(scale.data());
    fusion.scale_head_bytes = stride_bytes(scale, scale.dim() == 0 ? kAbsent : 0);
  }
  return fusion;
}

inline Job bind(const Recipe& recipe, Tensors tensors, int64_t first_position) {
  Job job{};
  const OperandRecipe& leader = recipe.segments[0].source;
  job.sequence_length = make_divisor(axis_size(leader, 1, tensors));
  job.tokens = axis_size(leader, 0, tensors) * job.sequence_length.value;
  job.dtype = dtype_of(*tensors[leader.tensor]);
  job.slots = bind_indices(recipe.slots, tensors);
  job.positions = bind_indices(recipe.positions, tensors);
  job.first_position = first_position;
  job.table_rows = INT32_MAX;  // without a table, no position is bad

  uint32_t rotary_width = 0;
  if (recipe.cos != kAbsent) {
    const c10::TensorImpl& cos = *tensors[recipe.cos];
    job.cos = bind_plane(cos);
    job.sin = bind_plane(*tensors[recipe.sin]);
    job.table_rows = table_rows(cos);
    job.table_dtype = dtype_of(cos);
    job.sin_sign = recipe.negates_sin ? -1.0f : 1.0f;
    job.reads_interleaved = recipe.reads_interleaved;
    job.writes_interleaved = recipe.writes_interleaved;
    rotary_width = 2 * cos.sizes().back();
  }
  if (recipe.axis_masks != kAbsent) {
    job.axis_masks = bind_plane(*tensors[recipe.axis_masks]);
    job.axis_count = axis_size(recipe.positions, 2, tensors);
    job.position_axis_bytes = stride_bytes(*tensors[recipe.positions.tensor], recipe.positions.axes[2]);
  }

  job.segment_count = recipe.segment_count;
  for (int i = 0; i < job.segment_count; ++i) {
    const SegmentRecipe& from = recipe.segments[i];
    Segment& segment = job.segments[i];
    // Written operands come first: taking a writable pointer moves a copy-on-write tensor.
    segment.output = bind(from.output, tensors, true);
    segment.cache = bind(from.cache, tensors, true);
    segment.source = bind(from.source, tensors, false);
    segment.heads = make_divisor(from.heads);
    segment.width = from.width;
    segment.summed_heads = from.summed_heads;
    if (from.rotary_offset != kAbsent) {
      segment.rotary_offset = from.rotary_offset;
      segment.rotary_width = rotary_width;
    }
    if (from.cache.tensor != kAbsent) {
      job.page_size = make_divisor(axis_size(from.cache, 1, tensors));
      job.slot_count = axis_size(from.cache, 0, tensors) * job.page_size.value;
      job.cache_dtype = dtype_of(*tensors[from.cache.tensor]);
    }
    job.fusions[i] = bind_fusion(from, tensors);
    if (from.weight_sums != kAbsent) {
      c10::TensorImpl& sums = *tensors[from.weight_sums];
      job.norm_gradients[i] = {bind(from.norm_input, tensors, false), static_cast<float*>(sums.mutable_data()),
                               static_cast<uint32_t>(sums.sizes()[0])};
    }
  }
  return job;
}

}  // namespace rope
