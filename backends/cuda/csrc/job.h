// The kernel's one parameter, and what the Python binding needs from the launcher.
// Plain C++: both the host compiler and the device compiler read this file.
#pragma once

#include <stdint.h>

namespace rope {

constexpr int kMaxSegments = 4;
constexpr int kBlockThreads = 128;
constexpr int kVectorBytes = 16;
constexpr int kMaxBackwardSegments = 2;

enum class Dtype : int32_t { kFloat32, kFloat16, kBFloat16, kByte, kE4M3, kE4M3Fnuz, kE5M2 };

constexpr int element_bytes(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : dtype < Dtype::kByte ? 2 : 1; }

// A tensor addressed as [batch, sequence, head, channel], or a cache as [page, row, head, channel].
struct Operand {
  char* data;  // null when the operand is absent
  int64_t outer_bytes, inner_bytes, head_bytes, channel_bytes;
};

// cos or sin, [batch, position, pair]; or M-RoPE's masks, [1, axis, pair].
struct TablePlane {
  const char* data;
  int64_t batch_bytes;
  uint32_t position_bytes, pair_bytes;
};

// Positions or slots, [batch, sequence].
struct Indices {
  const char* data;  // null when absent
  int64_t batch_bytes, sequence_bytes;
  bool is_int64;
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

// The same work for every head of one tensor: read, maybe normalise and rotate, write densely and/or by slot.
struct Segment {
  Operand source, output, cache;
  Divisor heads;
  uint32_t width;
  uint32_t rotary_offset, rotary_width;  // a width of 0 if nothing rotates
  uint32_t summed_heads;                 // unless 0, the source is the sum of this many heads

  // Set by the launcher. A unit is one thread's share of a head: two chunks of channels.
  uint32_t rotating_units, passing_units, passing_chunks;
  Divisor threads_per_head;
  uint32_t heads_per_block, tokens_per_tile;
};

// What only some segments have. It stands apart, so that the usual kernels read fewer lines of their parameter.
struct Fusion {
  const char* weight;  // null without a norm
  const char* scale;   // an fp8 cache's; null for 1
  int64_t weight_channel_bytes, scale_head_bytes;
  Dtype weight_dtype;
  float eps, weight_offset, inverse_width;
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

struct Job {
  uint32_t first_block[kMaxSegments];  // of each segment within a tile; set by the launcher
  uint32_t releases_early;             // set by the launcher
  uint32_t tokens;
  Divisor sequence_length;

  Indices positions;
  uint32_t first_position;  // used when `positions` is absent
  uint32_t table_rows;
  TablePlane cos, sin;
  Dtype table_dtype;
  float sin_sign;

  Indices slots;
  uint32_t slot_count;
  Divisor page_size;
  Dtype cache_dtype;

  Faults* faults;
  Dtype dtype;
  bool reads_interleaved, writes_interleaved;
  int32_t segment_count;
  Segment segments[kMaxSegments];

  Fusion fusions[kMaxSegments];
  TablePlane axis_masks;  // absent unless the positions have axes
  int64_t position_axis_bytes;
  uint32_t axis_count;
  NormGradient norm_gradients[kMaxBackwardSegments];
};

// These return null, or the runtime's description of what went wrong.
const char* launch(Job& job, int device, void* stream);
const char* allocate_faults(Faults** faults);

}  // namespace rope
