// Which token and head a thread serves.
#pragma once

#include "tokens.h"

namespace rope {

// A thread without work takes an item of another, so that it can load like the others.
struct Work {
  bool exists;
  uint32_t token, segment, team, item;
  uint32_t place;     // among the token's threads
  uint32_t lane;      // among the threads that share the item
  SegmentKind shape;  // a member that is equal in all segments stays a constant
};

struct Item {
  uint32_t head, unit;
};

ROPE_DEVICE Item item_at(const SegmentKind& shape, uint32_t team, uint32_t item) {
  return shape.heads_per_team == 1 ? Item{team, item} : Item{item / shape.units, item % shape.units};
}

// Takes the thread into the segment, if its place among the token's threads is at or past the segment's first.
// A loop over the segments would keep the compiler from seeing early that `kind` is a constant, and triple its time.
template <int kSegment>
ROPE_DEVICE void try_segments_from(const Kind& kind, Work& work) {
  const SegmentKind& shape = kind.segments[kSegment];
  if (kSegment < kind.segment_count && work.place >= shape.first_thread) {
    const uint32_t within_team = (work.place - shape.first_thread) % shape.threads_per_team;
    work.segment = kSegment;
    work.shape = shape;
    work.team = (work.place - shape.first_thread) / shape.threads_per_team;
    work.item = within_team / shape.threads_per_unit;
    work.lane = within_team % shape.threads_per_unit;
  }
  if constexpr (kSegment + 1 < kMaxSegments) try_segments_from<kSegment + 1>(kind, work);
}

// The grid's threads take the tokens in order, and each token's threads take its segments, teams and items in order.
ROPE_DEVICE Work find_work(const Kind& kind, const Job& job) {
  const uint32_t thread = blockIdx.x * kind.block_threads + threadIdx.x;
  Work work{};
  work.token = blockIdx.y * kind.tokens_per_tile + thread / kind.threads_per_token;
  work.place = thread % kind.threads_per_token;
  try_segments_from<0>(kind, work);
  work.exists = work.token < job.tokens && work.team < work.shape.teams && work.item < work.shape.items;
  if (kind.threads_cooperate && work.token >= job.tokens) work.token = 0;
  if (kind.threads_cooperate && !work.exists) work.team = work.item = 0;
  return work;
}

// Gives each of `threads` neighbouring threads their sum, added in the same order on every run. A count below
// a warp's is a power of two, and a larger one gives the warp's sum. The whole warp calls it, with one `most_threads`.
// Each run of `joined` threads already holds its own sum.
ROPE_DEVICE float sum_over_threads(float value, uint32_t threads, uint32_t most_threads, uint32_t joined = 1) {
#pragma unroll
  for (uint32_t distance = 1; distance < kWarpLanes; distance *= 2) {
    if (distance >= most_threads) break;  // with `continue`, HIP 5.2's compiler never ends
    if (distance >= joined) {
      const float other = shuffled(value, distance);
      if (distance < threads) value += other;
    }
  }
  return value;
}

// For teams of at most this many threads. The whole block must call it.
ROPE_DEVICE void team_barrier(uint32_t most_threads) {
  if (most_threads > kWarpLanes) return __syncthreads();
  warp_barrier();
}

}  // namespace rope
