// The kernels' one parameter, and what the Python binding needs from the launcher.
// Plain C++: both the host compiler and the device compiler read this file.
#pragma once

#include <stdint.h>

namespace rope {

constexpr int kMaxSegments = 4;
constexpr int kMaxBackwardSegments = 2;
constexpr int kBlockThreads = 128;
constexpr int kVectorBytes = 16;
constexpr uint32_t kTokensPerTile = 16;  // at most, unless that makes more tiles than a grid can have

enum class Dtype : int32_t { kFloat32, kFloat16, kBFloat16, kByte, kE4M3, kE4M3Fnuz, kE5M2 };

constexpr int element_bytes(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : dtype < Dtype::kByte ? 2 : 1; }

// A tensor addressed as [batch, sequence, head, channel], or a cache as [page, row, head, channel].
// The binding gives its strides in elements, and the launcher turns them into chunks.
struct Operand {
  char* data;  // null when the operand is absent
  int64_t outer, inner, head, channel;
};

// cos or sin, [batch, position, pair]; or M-RoPE's masks, [1, axis, pair]. Strides are in elements.
struct TablePlane {
  const char* data;
  int64_t batch;
  uint32_t row, pair;
};

// Positions or slots, [batch, sequence].
struct Indices {
  const char* data;
  int64_t batch_bytes, sequence_bytes;
  uint32_t bytes;  // of each: 4 or 8, or 0 when they are absent
};

// Divides any number below 2^31 by `value` with one multiplication and one shift.
struct Divisor {
  uint32_t value, multiplier, shift;
};

inline Divisor make_divisor(uint32_t value) {
  uint32_t shift = 0;
  while ((uint64_t{1} << shift) < value) ++shift;
  const uint64_t excess = (uint64_t{1} << shift) - value;
  return {value, static_cast<uint32_t>((excess << 32) / value + 1), shift};
}

// A head's RMSNorm.
struct Norm {
  const char* weight;  // null without a norm
  int64_t weight_stride;
  Dtype weight_dtype;
  float eps, weight_offset, inverse_width;
};

// The same work for every head of one tensor: read, maybe normalise and rotate, write densely and/or by slot.
struct Segment {
  // Set by the launcher. A unit is one thread's share of a head: two chunks of channels.
  Divisor threads_per_head;
  uint32_t heads_per_block, tokens_per_tile;
  uint32_t units, rotating_units, output_units;  // the first rotate, and the first are written densely
  uint32_t first_rotating_chunk, passing_chunks;
  uint32_t slot_bytes;  // as in `Indices`: 0 without a cache

  Divisor heads;
  uint32_t summed_heads;  // unless 0, the source is the sum of this many heads
  uint32_t width;
  uint32_t rotary_offset, rotary_width;  // a width of 0 if nothing rotates
  Operand source, output, cache;
  Norm norm;
  const float* scale;  // an fp8 cache's; null for 1
  int64_t scale_stride;
};

// Makes a segment the backward pass of its norm.
struct NormGradient {
  Operand input;
  float* weight_sums;  // [groups, width]; one block serves each group of tokens
  uint32_t groups;
};

// Pinned host memory, so that the host can read it without waiting for the device.
struct Faults {
  int32_t bad_position, bad_slot;
};

// The order counts. Parameters are cached in lines of 64 bytes, so what a small grid reads after its
// wait for the previous kernel lies beside what it reads before.
struct Job {
  // Set by the launcher.
  uint32_t first_block[kMaxSegments];  // of each segment within a tile
  uint32_t lookahead_block;            // past the tile's last if there is none

  uint32_t axis_count;  // 0 unless the positions have axes
  uint32_t tokens;
  Divisor sequence_length;
  float sin_sign;
  uint32_t slot_count;

  Indices positions;
  uint32_t first_position;  // used when `positions` is absent
  uint32_t table_rows;
  Faults* faults;
  Divisor page_size;
  Dtype cache_dtype;

  TablePlane cos, sin;
  Dtype table_dtype;
  Indices slots;

  Dtype dtype;
  bool reads_interleaved, writes_interleaved;
  int32_t segment_count;
  Segment segments[kMaxSegments];

  TablePlane axis_masks;
  int64_t position_axis_bytes;
  uint32_t lookahead_tokens, table_row_bytes;  // set by the launcher
  NormGradient norm_gradients[kMaxBackwardSegments];
};

// These return null, or the runtime's description of what went wrong.
const char* launch(Job& job, int device, void* stream);
const char* allocate_faults(Faults** faults);
const char* prove_launch(int device);

}  // namespace rope
