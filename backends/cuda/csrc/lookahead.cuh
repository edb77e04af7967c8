// One block of each tile fetches a later tile's table rows into L2.
//
// A thread can load its angles only once it has its position. If both come from memory, it holds its
// registers twice as long, and too few loads are under way to use the bandwidth.
#pragma once

#include "unit.cuh"

namespace rope {

// It is only a hint, so it does not wait for the previous kernel, and any position will do.
template <typename Unit>
ROPE_DEVICE void prefetch_later_rows(const Job& job) {
  constexpr uint32_t kThreadsPerPlane = 4, kThreadsPerToken = 2 * kThreadsPerPlane, kBytesPerPrefetch = 64;
  static_assert(kTokensPerTile * kThreadsPerToken == kBlockThreads);
  const uint32_t token = blockIdx.y * kTokensPerTile + job.lookahead_tokens + threadIdx.x / kThreadsPerToken;
  if (token >= job.tokens) return;
  const Division place = divide(token, job.sequence_length);
  const Work work{true, true, place.quotient, place.remainder, 0, 0};
  uint32_t axis = 0;
#pragma unroll 1
  do {
    const uint32_t position = peek(Unit::address(job.positions, work) + axis * job.position_axis_bytes);
    const Both<const char*> rows = Unit::angle_addresses(job, work, position, job.table_dtype);
    const char* row = threadIdx.x & kThreadsPerPlane ? rows.second : rows.first;
#pragma unroll 1
    for (uint32_t byte = threadIdx.x % kThreadsPerPlane * kBytesPerPrefetch; byte < job.table_row_bytes;
         byte += kThreadsPerPlane * kBytesPerPrefetch) {
      prefetch(row + byte);
    }
  } while (++axis < job.axis_count);
}

}  // namespace rope
