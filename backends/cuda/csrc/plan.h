// Shares a job out among blocks and threads, for chunks of a given number of channels.
#pragma once

#include "job.h"

namespace rope {

constexpr int kNarrowChunk = 4;  // the fewest channels in a chunk, but for single ones
constexpr uint32_t kMaxTiles = 65535;
// About as many as run at once. Much further ahead, the rows leave L2 before they are used.
constexpr uint32_t kBlocksToLookAhead = 1600;
// Keeps the added blocks to an eighth of the grid, since launching blocks takes time too.
constexpr uint32_t kMinBlocksPerTileToLookAhead = 8;

struct Grid {
  uint32_t chunk, blocks_per_tile, tiles;

  uint64_t blocks() const { return uint64_t{blocks_per_tile} * tiles; }
};

inline uint32_t ceil_div(uint32_t number, uint32_t divisor) { return (number + divisor - 1) / divisor; }
inline uint32_t smaller(uint32_t a, uint32_t b) { return a < b ? a : b; }
inline uint32_t larger(uint32_t a, uint32_t b) { return a > b ? a : b; }

inline bool is_norm_backward(const Job& job) { return job.norm_gradients[0].weight_sums != nullptr; }

// Whether every chunk, of this power of two or a narrow one, is one aligned access at an offset that 32 bits hold.
inline bool fits_chunks(const Job& job, uint32_t chunk) {
  const int64_t last_sequence = job.sequence_length.value - 1, last_batch = job.tokens / job.sequence_length.value - 1;
  // `strides` is the bitwise or of those that lead to a run of channels.
  const auto is_aligned = [&](const char* data, int64_t strides, int64_t channel_stride, Dtype dtype) {
    const uint32_t alignment = smaller(chunk * element_bytes(dtype), kVectorBytes);
    return channel_stride == 1 && !(strides & (chunk - 1)) && !(reinterpret_cast<uintptr_t>(data) & (alignment - 1));
  };
  const auto plane_fits = [&](const TablePlane& plane, int64_t rows, Dtype dtype) {
    return plane.data == nullptr || (is_aligned(plane.data, plane.batch | plane.row, plane.pair, dtype) &&
                                     last_batch * plane.batch + rows * plane.row <= INT32_MAX);
  };
  const auto indices_fit = [&](const Indices& indices) {
    return last_batch * indices.batch_bytes + last_sequence * indices.sequence_bytes <= UINT32_MAX;
  };
  for (int i = 0; i < job.segment_count; ++i) {
    const Segment& segment = job.segments[i];
    const int64_t last_head = larger(segment.heads.value, segment.summed_heads) - 1;
    const auto fits = [&](const Operand& operand, Dtype dtype, int64_t last_token) {
      return operand.data == nullptr ||
             (is_aligned(operand.data, operand.outer | operand.inner | operand.head, operand.channel, dtype) &&
              last_token + last_head * operand.head + segment.width <= int64_t{UINT32_MAX} * kNarrowChunk);
    };
    const auto fits_densely = [&](const Operand& operand) {
      return fits(operand, job.dtype, last_batch * operand.outer + last_sequence * operand.inner);
    };
    const Norm& norm = segment.norm;
    if ((segment.width | segment.rotary_offset | segment.rotary_width / 2) & (chunk - 1)) return false;
    if (!fits_densely(segment.source) || !fits_densely(segment.output)) return false;
    if (!fits(segment.cache, job.cache_dtype, 0) || last_head * segment.scale_stride > UINT32_MAX) return false;
    if (norm.weight != nullptr && !is_aligned(norm.weight, 0, norm.weight_stride, norm.weight_dtype)) return false;
    if (is_norm_backward(job) && !fits_densely(job.norm_gradients[i].input)) return false;
  }
  return plane_fits(job.cos, job.table_rows, job.table_dtype) && plane_fits(job.sin, job.table_rows, job.table_dtype) &&
         plane_fits(job.axis_masks, job.axis_count, Dtype::kByte) && indices_fit(job.positions) &&
         indices_fit(job.slots);
}

inline void plan_units(const Job& job, Segment& segment, uint32_t chunk) {
  const bool has_norm = segment.norm.weight != nullptr, has_cache = segment.cache.data != nullptr;
  const bool rest_stays_put = segment.output.data == segment.source.data && !has_norm;
  segment.rotating_units = segment.rotary_width / (2 * chunk);
  segment.first_rotating_chunk = segment.rotary_offset / chunk;
  segment.passing_chunks = rest_stays_put && !has_cache ? 0 : (segment.width - segment.rotary_width) / chunk;
  segment.units = segment.rotating_units + ceil_div(segment.passing_chunks, 2);
  segment.output_units = segment.output.data == nullptr ? 0 : rest_stays_put ? segment.rotating_units : segment.units;
  segment.slot_bytes = has_cache ? job.slots.bytes : 0;
  segment.threads_per_head = make_divisor(smaller(segment.units, kBlockThreads));
  // A head's threads add up their squares by shuffles, which need a power of two.
  if (has_norm) segment.threads_per_head = make_divisor(1u << segment.threads_per_head.shift);
  segment.heads_per_block = kBlockThreads / segment.threads_per_head.value;
}

inline Grid plan(Job& job, uint32_t chunk) {
  const uint32_t tokens_per_tile = ceil_div(job.tokens, smaller(ceil_div(job.tokens, kTokensPerTile), kMaxTiles));
  Grid grid{chunk, 0, is_norm_backward(job) ? 1 : ceil_div(job.tokens, tokens_per_tile)};
  for (int i = 0; i < job.segment_count; ++i) {
    Segment& segment = job.segments[i];
    plan_units(job, segment, chunk);
    job.first_block[i] = grid.blocks_per_tile;
    if (is_norm_backward(job)) {
      segment.tokens_per_tile = ceil_div(job.tokens, job.norm_gradients[i].groups);
      grid.blocks_per_tile += job.norm_gradients[i].groups;
    } else {
      // A sum's blocks run long. With larger tiles they all start early, and none is left as a tail.
      segment.tokens_per_tile = segment.summed_heads != 0 ? 4 * tokens_per_tile : tokens_per_tile;
      grid.blocks_per_tile += ceil_div(segment.tokens_per_tile * segment.heads.value, segment.heads_per_block);
    }
  }
  for (int i = job.segment_count; i < kMaxSegments; ++i) job.first_block[i] = grid.blocks_per_tile;
  job.lookahead_block = grid.blocks_per_tile;
  return grid;
}

// Adds the block of `lookahead.cuh` to each tile, where that pays.
inline void plan_lookahead(Job& job, Grid& grid) {
  if (grid.chunk * element_bytes(job.dtype) != kVectorBytes) return;
  if (grid.blocks_per_tile < kMinBlocksPerTileToLookAhead) return;
  const uint32_t tiles_ahead = ceil_div(kBlocksToLookAhead, grid.blocks_per_tile);
  if (job.positions.bytes == 0 || grid.tiles <= tiles_ahead || job.tokens > kMaxTiles * kTokensPerTile) return;
  uint32_t pairs = 0;
  for (int i = 0; i < job.segment_count; ++i) pairs = larger(pairs, job.segments[i].rotary_width / 2);
  job.table_row_bytes = pairs * element_bytes(job.table_dtype);
  job.lookahead_tokens = tiles_ahead * kTokensPerTile;
  job.lookahead_block = grid.blocks_per_tile++;
}

// Whether some head has more units than a block has threads.
inline bool takes_passes(const Job& job) {
  for (int i = 0; i < job.segment_count; ++i) {
    if (job.segments[i].units > kBlockThreads) return true;
  }
  return false;
}

inline void count_strides_in_chunks(Job& job, uint32_t chunk) {
  const uint32_t shift = make_divisor(chunk).shift;
  const auto convert = [&](Operand& operand) {
    operand = {operand.data, operand.outer >> shift, operand.inner >> shift, operand.head >> shift, operand.channel};
  };
  for (int i = 0; i < job.segment_count; ++i) {
    convert(job.segments[i].source);
    convert(job.segments[i].output);
    convert(job.segments[i].cache);
  }
  for (NormGradient& gradient : job.norm_gradients) convert(gradient.input);
}

}  // namespace rope
