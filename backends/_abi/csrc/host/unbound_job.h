// A job without its tensors' addresses, so that it serves many calls. structs.py reads these structs too.
#pragma once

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

inline Job bound(const UnboundJob& unbound, const Arguments& arguments, uint32_t tokens, uint32_t first_position) {
  Job job = unbound.job;
  job.tokens = tokens, job.first_position = first_position;
  for (uint32_t i = 0; i < unbound.relocation_count; ++i) {
    const auto [offset, place] = unbound.relocations[i];
    char*& pointer = *reinterpret_cast<char**>(reinterpret_cast<char*>(&job) + offset);
    pointer = static_cast<char*>(const_cast<void*>(arguments[place]->data())) + reinterpret_cast<intptr_t>(pointer);
  }
  if (unbound.has_page_table) {
    job.page_table.pages.length = arguments[unbound.pages_place]->numel();
    job.page_table.starts.length = arguments[unbound.starts_place]->numel();
  }
  return job;
}

}  // namespace rope
