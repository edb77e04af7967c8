// What a kernel is told, in two parts. `Kind` holds what a kernel may be compiled for, and `Job` what
// changes between calls of one kind: addresses, strides and counts.
//
// This is the only declaration of these structs. structs.py reads it, so keep each member a plain
// `Type name, name[count];`.
//
// The headers of this folder serve the GPUs and the CPU alike. Each of those builds brings its own platform.h.
#pragma once

namespace rope {

// A run-time compiler has no standard headers.
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned int;
#ifdef __APPLE__
using int64_t = long long;
using uint64_t = unsigned long long;
#else
// `long` where that has 64 bits, and else `long long`, as on Windows.
using int64_t = decltype(0x100000000);
using uint64_t = decltype(0x100000000u);
#endif
static_assert(sizeof(int64_t) == 8);

constexpr int kMaxSegments = 4;
constexpr int kMaxNormedSegments = 2;  // in a backward pass
constexpr int kBlockThreads = 128;
constexpr int kMaxBlockThreads = 512;  // where a norm spans more than a warp, or a block shares its angles
constexpr int kWarpLanes = 32;         // every GPU's warp has at least this many
constexpr int kVectorBytes = 16;
constexpr int kSummedColumns = 8;  // of the partial sums, by one block

enum class Dtype : int32_t { kFloat32, kFloat16, kBFloat16, kE4M3, kE4M3Fnuz, kE5M2, kInt8, kE2M1, kE8M0 };

// A chunk is a run of channels that moves in one access. A unit is two chunks of a head, which either rotate
// together or pass through. A head's rotating units come first.
// A team is the threads that serve one head, or all of a token's heads if they share one norm. Its items are the
// units of those heads, in order.

// How a sink, or the source of a job that reads a cache, holds its values.
struct Format {
  Dtype dtype, scales_dtype;
  bool has_scale, has_group_scales, power_of_two, has_runs, is_by_slot;
  bool has_one_group;  // the group is the whole head
  uint32_t heads_per_scale;
  uint32_t group_width, run_width;  // the channels that share a scale, and those that lie together in a 5-D cache
  uint32_t units;                   // the head's first units are written; 0 if there is no such sink
};

struct NormKind {
  bool exists, has_weight, has_bias, differs_by_head, centered, after_rotation;
  bool sums_weight, sums_bias;  // a backward pass finds their gradients
  Dtype weight_dtype, bias_dtype;
};

struct SegmentKind {
  uint32_t heads, width, rotary_offset, rotary_width;
  uint32_t front_width;   // the head's first channels come from `Segment::second_input`
  uint32_t summed_heads;  // unless 0, the source is the sum of this many heads
  uint32_t heads_per_team;
  uint32_t group_width;  // of the one sink that has group scales
  bool is_in_place, keeps_rest, finds_scales, dithers, has_factor, has_hadamard;
  NormKind norm;
  Format output, cache;  // in a job that reads a cache, `cache` is the one sink, even if that is dense
  Format source;         // only in such a job

  // Set by tiling.py, for a GPU.
  uint32_t units, rotating_units, passing_chunks;
  uint32_t teams, items;  // of a token, and of a team
  uint32_t first_thread;  // among a token's threads
  uint32_t threads_per_team, threads_per_unit;
  uint32_t group_lanes;  // unless 0, each group with a scale lies in this many neighbouring threads
};

struct Kind {
  Dtype dtype, table_dtype;
  bool is_norm_backward, reads_cache, is_shift, has_batch, reads_interleaved, writes_interleaved, negates_sin;
  bool computes_angles, has_amplitude, has_float_positions, has_angles_by_head;
  bool has_angles_by_channel;                              // `StoredAngles.by_channel` in job.py
  uint32_t position_bytes, slot_bytes, source_slot_bytes;  // of one index; 0 without that tensor
  uint32_t request_bytes, page_bytes, start_bytes;         // the same, for a `PageTable`
  int64_t reserved_slot;                                   // as in job.py's `Operand`, or -1
  uint32_t position_axes, pairs;
  uint32_t hadamard;  // these three are as in job.py's `Rotation`
  bool hadamard_first, hadamard_last;
  uint32_t segment_count;
  SegmentKind segments[kMaxSegments];

  // Set by tiling.py, for a GPU.
  uint32_t chunk, block_threads, threads_per_token, tokens_per_tile;
  uint32_t chunk_gap;           // unless 0, unit u of every head has chunk u and the one this far after it
  uint32_t norm_threads;        // the most threads that share one norm. If they exceed a warp, a block has one token
  uint32_t scale_threads;       // the most threads in a team that finds scales
  uint32_t heads_in_turn;       // those that one team serves, in a job that reads a cache
  uint32_t dither_threads;      // those in a team that dithers
  uint32_t hadamard_threads;    // the most in a team that transforms
  uint32_t hadamard_gap;        // unless 0, shuffles do that, and a unit's chunks lie this far apart
  uint32_t passes;              // a power of two that no thread's items outnumber
  uint32_t group_lanes;         // the most of any segment, or 0 if one that finds scales has 0
  uint32_t lookahead;           // unless 0, a token prefetches for the token this far ahead
  uint32_t most_cached_tokens;  // a source of more tokens is not in L2, and is prefetched
  bool threads_cooperate, reorders_in_place, has_pairs_within_chunks;
  bool overwrites_sources;  // each thread writes its dense result just where it read
  bool has_split_heads;     // a segment finds several scales for a head
  bool centers, loads_angles_first, shares_angles, shares_angles_early, prefetches_rows, prefetches_next_item;
};

// A tensor as [batch, sequence, head, channel], a cache as [page, row, head, channel], a table as
// [batch, position, head, pair], or indices as [batch, sequence, axis]. Strides are in bytes.
struct Operand {
  char* data;
  int64_t outer, inner, head, channel;
};

struct Vector {
  char* data;
  int64_t stride;
};

// A norm's weight or bias.
struct Parameter {
  char* data;
  int64_t head, channel;
};

struct Sink {
  Operand operand;
  Vector scale;  // by head
};

struct Segment {
  Operand source;
  Sink output, cache;
  Parameter weight, bias;
  float eps, weight_offset;
  Operand second_input;  // the channels in front of the source's, or in a backward pass the forward pass's input

  // For a norm's backward pass. One block serves each group of tokens, and writes one row of `partial_sums`.
  Vector partial_sums;
  uint32_t groups, tokens_per_group;
};

// What a segment's partial sums add up to. The length is 0 if the parameter is absent or frozen.
struct ParameterGradient {
  char* data;
  uint32_t length;
};

struct ParameterGradients {
  ParameterGradient of_weight, of_bias;
};

// What only some formats need, for each end of a segment. Kept apart, so that other kernels read no further.
struct Coding {
  Operand group_scales;  // its channels are groups
  int64_t run;           // the stride between the runs of a 5-D cache
};

struct SegmentCodings {
  Coding source, output, cache;
  Vector source_scale;
  float min_scale;
};

// In a move, the bytes from the first layer's tensors of one segment to those of another layer.
struct LayerOffsets {
  int64_t codes, scale, group_scales;
};

struct IndexList {
  char* data;
  uint32_t stride, length;  // entries past 2^31 - 1 do not count
};

// As in job.py. With one, `Job::slots` holds each token's position in its request.
struct PageTable {
  Operand requests;
  IndexList pages, starts;
};

// Divides any number below 2^31 by `value` with one multiplication and one shift.
struct Divisor {
  uint32_t value, multiplier, shift;
};

// The words of flags.py, in pinned host memory.
struct Faults {
  int32_t bad_position, bad_slot;
};

struct Job {
  uint32_t tokens, table_rows, slot_count;
  uint32_t first_position;  // of each sequence, or the one signed shift, when there is no tensor of positions
  Divisor sequence_length, page_size;
  Faults* faults;
  float amplitude;  // of computed angles
  Operand positions, slots;
  Operand cos, sin;    // for computed angles, the two rows of their turns
  Operand axis_masks;  // M-RoPE's, as [1, axis, 1, pair]
  Segment segments[kMaxSegments];
  Operand source_slots;
  Vector layers;  // for each, the `LayerOffsets` of the segments
  SegmentCodings codings[kMaxSegments];
  PageTable page_table;
  Operand factor;  // of the segment that has one
  ParameterGradients gradients[kMaxNormedSegments];
  bool adds_up;  // set for the second launch of a norm's backward pass on a GPU
};

}  // namespace rope
