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
inline int64_t stride(const c10::TensorImpl& tensor, int64_t dim) {
  return dim == kAbsent || tensor.sizes()[dim] == 1 ? 0 : tensor.strides()[dim];
}

inline Operand bind(const OperandRecipe& recipe, Tensors tensors, bool written) {
  if (recipe.tensor == kAbsent) return {};
  c10::TensorImpl& tensor = *tensors[recipe.tensor];
  char* data = static_cast<char*>(written ? tensor.mutable_data() : const_cast<void*>(tensor.data()));
  const int64_t channel = tensor.strides().back();
  return {data + recipe.first_channel * channel * tensor.itemsize(), stride(tensor, recipe.axes[0]),
          stride(tensor, recipe.axes[1]), stride(tensor, recipe.axes[2]), channel};
}

inline Indices bind_indices(const OperandRecipe& recipe, Tensors tensors) {
  if (recipe.tensor == kAbsent) return {};
  const Operand operand = bind(recipe, tensors, false);
  const uint32_t bytes = tensors[recipe.tensor]->itemsize();
  return {operand.data, operand.outer * bytes, operand.inner * bytes, bytes};
}

inline int64_t table_rows(const c10::TensorImpl& plane) { return plane.sizes()[plane.dim() - 2]; }

inline TablePlane bind_plane(const c10::TensorImpl& plane) {
  const int64_t dims = plane.dim();
  return {static_cast<const char*>(plane.data()), stride(plane, dims == 3 ? 0 : kAbsent),
          static_cast<uint32_t>(stride(plane, dims - 2)), static_cast<uint32_t>(stride(plane, dims - 1))};
}

inline Norm bind_norm(const SegmentRecipe& recipe, Tensors tensors) {
  if (recipe.weight == kAbsent) return {};
  const c10::TensorImpl& weight = *tensors[recipe.weight];
  return {
      static_cast<const char*>(weight.data()),  stride(weight, 0),  dtype_of(weight), static_cast<float>(recipe.eps),
      static_cast<float>(recipe.weight_offset), 1.0f / recipe.width};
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
    job.position_axis_bytes = stride(*tensors[recipe.positions.tensor], recipe.positions.axes[2]) * job.positions.bytes;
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
    segment.norm = bind_norm(from, tensors);
    if (from.scale != kAbsent) {
      const c10::TensorImpl& scale = *tensors[from.scale];
      segment.scale = static_cast<const float*>(scale.data());
      segment.scale_stride = stride(scale, scale.dim() == 0 ? kAbsent : 0);
    }
    if (from.weight_sums != kAbsent) {
      c10::TensorImpl& sums = *tensors[from.weight_sums];
      job.norm_gradients[i] = {bind(from.norm_input, tensors, false), static_cast<float*>(sums.mutable_data()),
                               static_cast<uint32_t>(sums.sizes()[0])};
    }
  }
  return job;
}

}  // namespace rope
