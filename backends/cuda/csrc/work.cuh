// Which token, head and unit a thread serves, its indices, and sums over its head.
#pragma once

#include "job.h"
#include "platform.cuh"

namespace rope {

struct Division {
  uint32_t quotient, remainder;
};

ROPE_DEVICE Division divide(uint32_t number, const Divisor& divisor) {
  const uint32_t quotient = (__umulhi(number, divisor.multiplier) + number) >> divisor.shift;
  return {quotient, number - quotient * divisor.value};
}

ROPE_DEVICE int segment_of_block(const Job& job) {
  int index = 0;
#pragma unroll
  for (int i = 1; i < kMaxSegments; ++i) index += blockIdx.x >= job.first_block[i];
  return index;
}

struct Work {
  bool has_head, exists;  // a thread may have a head, and no unit of it
  uint32_t batch, sequence, head, unit;
};

// The block serves a tile's heads from `first_head` on, counted across its tokens, and their units from `first_unit`
// on.
ROPE_DEVICE Work find_work(const Job& job, const Segment& segment, uint32_t tile, uint32_t first_head,
                           uint32_t first_unit) {
  const Division thread = divide(threadIdx.x, segment.threads_per_head);
  const Division head = divide(first_head + thread.quotient, segment.heads);
  const uint32_t token = tile * segment.tokens_per_tile + head.quotient;
  const uint32_t unit = first_unit + thread.remainder;
  const Division place = divide(token, job.sequence_length);
  const bool has_head =
      (thread.quotient < segment.heads_per_block) & (head.quotient < segment.tokens_per_tile) & (token < job.tokens);
  return {has_head, bool(has_head & (unit < segment.units)), place.quotient, place.remainder, head.remainder, unit};
}

// An int32 or int64 as loaded. Widening it at once would stall the loads that follow.
struct Index {
  uint32_t low, high;

  // With `bytes` of 0 it stays as it is. No register has two loads, or the second would wait for the first.
  ROPE_DEVICE void load(const char* address, uint32_t bytes) {
    if (bytes != 0) low = in_global_memory<const uint32_t>(address);
    load_high(address, bytes);
  }

  ROPE_DEVICE void load_high(const char* address, uint32_t bytes) {
    if (bytes == 8) high = in_global_memory<const uint32_t>(address + 4);
  }

  ROPE_DEVICE int64_t value(uint32_t bytes) const {
    const uint32_t extension = bytes == 8 ? high : static_cast<int32_t>(low) >> 31;
    return static_cast<int64_t>(uint64_t{extension} << 32 | low);
  }
};

ROPE_DEVICE bool is_bad_position(const Job& job, const Index& position) {
  return static_cast<uint64_t>(position.value(job.positions.bytes)) + 1 > job.table_rows;
}

// Padding and bad positions read row 0.
ROPE_DEVICE uint32_t table_row(const Job& job, uint32_t position) { return position < job.table_rows ? position : 0; }

// Gives each of a head's threads their sum, added in the same order on every run. They number a power
// of two, and more than kShuffleLanes only if `kAcrossWarps`. The whole block must call it.
template <bool kAcrossWarps>
ROPE_DEVICE float sum_over_head(float value, const Segment& segment) {
  const uint32_t threads = segment.threads_per_head.value;
#pragma unroll
  for (uint32_t distance = 1; distance < kShuffleLanes; distance *= 2) {
    if (distance < threads) value += shuffled(value, distance);
  }
  if constexpr (kAcrossWarps) {
    __shared__ float partial_sums[kBlockThreads / kShuffleLanes];
    if (threads <= kShuffleLanes) return value;
    __syncthreads();  // the last sum may still be being read
    if (threadIdx.x % kShuffleLanes == 0) partial_sums[threadIdx.x / kShuffleLanes] = value;
    __syncthreads();
    const uint32_t first = (threadIdx.x & ~(threads - 1)) / kShuffleLanes;
    value = 0.0f;
    for (uint32_t i = 0; i < threads / kShuffleLanes; ++i) value += partial_sums[first + i];
  }
  return value;
}

}  // namespace rope
