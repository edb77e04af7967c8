// A job without its tensors' addresses, so that it serves many calls. structs.py reads these structs too.
#pragma once

#include <algorithm>

#include "arguments.h"
#include "job.h"

namespace rope {

constexpr int kMaxRelocations = 48;

// The pointer at byte `offset` of the job is relative to the call's tensor at `place`.
struct Relocation {
  uint32_t offset, place;
};

struct UnboundJob {
  Job job;
  uint32_t relocation_count;
  Relocation relocations[kMaxRelocations];
  bool has_page_table;
  uint32_t pages_place, starts_place;  // of the page table's lists, whose lengths each call brings
};

// As `_set_divisor` in describe.py.
inline Divisor divisor_of(uint32_t value) {
  uint32_t shift = 0;
  while ((uint64_t{1} << shift) < value) ++shift;
  return {value, static_cast<uint32_t>((((uint64_t{1} << shift) - value) << 32) / value + 1), shift};
}

// Whether a call with this many packed tokens, or 0 if they are not packed, has the validated call's tokens.
inline bool has_same_tokens(const UnboundJob& unbound, uint32_t packed_tokens) {
  return packed_tokens == 0 || packed_tokens == unbound.job.sequence_length.value;
}

inline Job bound(const UnboundJob& unbound, const Arguments& arguments, uint32_t packed_tokens,
                 uint32_t first_position) {
  Job job = unbound.job;
  if (job.table_rows) job.first_position = first_position;  // the first half of a move has no table
  if (!has_same_tokens(unbound, packed_tokens)) {
    job.tokens = job.tokens / job.sequence_length.value * packed_tokens;  // a move has them in each layer
    job.sequence_length = divisor_of(packed_tokens);
  }
  for (uint32_t i = 0; i < unbound.relocation_count; ++i) {
    const auto [offset, place] = unbound.relocations[i];
    char*& pointer = *reinterpret_cast<char**>(reinterpret_cast<char*>(&job) + offset);
    pointer = static_cast<char*>(const_cast<void*>(arguments[place]->data())) + reinterpret_cast<intptr_t>(pointer);
  }
  if (unbound.has_page_table) {
    job.page_table.pages.length = std::min<int64_t>(arguments[unbound.pages_place]->numel(), INT32_MAX);
    job.page_table.starts.length = std::min<int64_t>(arguments[unbound.starts_place]->numel(), INT32_MAX);
  }
  return job;
}

}  // namespace rope
