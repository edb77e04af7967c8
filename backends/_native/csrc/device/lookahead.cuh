// Brings a later token's table row into L2, so that its threads do not wait for memory twice: once for
// the position, and again for the row.
#pragma once

#include "angles.cuh"

namespace rope {

// A token's first threads each prefetch one line of the row's cos or sin.
class Lookahead {
 public:
  ROPE_DEVICE Lookahead(const Kind& kind, const Job& job, const Work& work)
      : place_(work.place),
        has_work_(kind.lookahead && place_ < 2 * kLines && work.token + kind.lookahead < job.tokens),
        position_(has_work_ ? load_position(kind, job, token_at(kind, job, work.token + kind.lookahead), 0) : 0) {}

  // Called last, when the position has arrived.
  ROPE_DEVICE void prefetch_row(const Kind& kind, const Job& job) const {
    const uint32_t offset = place_ % kLines * kLineBytes;
    if (has_work_ && offset < kind.pairs * element_bytes(kind.table_dtype)) {
      prefetch(row_address(kind, place_ < kLines ? job.cos : job.sin, {}, 0, row_of(job, position_)) + offset);
    }
  }

 private:
  static constexpr uint32_t kLines = 4, kLineBytes = 64;
  const uint32_t place_;
  const bool has_work_;
  const uint32_t position_;
};

}  // namespace rope
