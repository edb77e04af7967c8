// Brings what a later token reads into L2.
#pragma once

#include "angles.cuh"

namespace rope {

// A thread has few loads in flight, and none while it computes, so the threads that fit on the chip cannot keep its
// memory busy by their own loads. So a large job prefetches the source of a later token, where there is one.
ROPE_DEVICE bool prefetches_source(const Kind& kind, const Job& job, const Work& work) {
  const uint32_t end = job.tokens > kind.most_cached_tokens ? job.tokens : 0;
  return kind.lookahead && work.token + kind.lookahead < end;
}

// Saves a token's threads from waiting for memory twice: once for the position, and again for the table's row.
// For each axis, a few of the token's first threads each prefetch one line of the row's cos or sin.
// They also prefetch its slot, which all threads that rotate wait for.
class RowPrefetch {
 public:
  ROPE_DEVICE RowPrefetch(const Kind& kind, const Job& job, const Work& work)
      : place_(work.place),
        has_work_(kind.prefetches_rows && place_ < kAxisThreads * kind.position_axes &&
                  work.token + kind.lookahead < job.tokens) {
    const uint32_t axis = kind.position_axes > 1 ? place_ / kAxisThreads : 0;
    position_ = has_work_ ? load_position(kind, job, token_at(kind, job, work.token + kind.lookahead), axis) : 0;
    if (has_work_ && kind.slot_bytes) {
      const Operand& indices = kind.request_bytes && place_ % 2 ? job.page_table.requests : job.slots;
      prefetch(head_address(indices, token_at(kind, job, work.token + kind.lookahead), 0));
    }
  }

  // Called last, when the position has arrived.
  ROPE_DEVICE void issue(const Kind& kind, const Job& job) const {
    const uint32_t offset = place_ % kLines * kLineBytes;
    if (has_work_ && offset < kind.pairs * element_bytes(kind.table_dtype)) {
      const Operand& plane = place_ % kAxisThreads < kLines ? job.cos : job.sin;
      prefetch(row_address(kind, plane, {}, 0, row_of(job, position_)) + offset);
    }
  }

 private:
  static constexpr uint32_t kLines = 4, kLineBytes = 64, kAxisThreads = 2 * kLines;
  const uint32_t place_;
  const bool has_work_;
  uint32_t position_;
};

}  // namespace rope
