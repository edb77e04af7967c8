// Runs the work of index_jobs.h on the calling thread.
#pragma once

#include <algorithm>

#include "index_jobs.h"

namespace rope {

struct CpuBlock {
  bool has_refused = false;

  int64_t thread() const { return 0; }
  int64_t threads() const { return 1; }
  int64_t thread_in_grid() const { return 0; }
  int64_t threads_in_grid() const { return 1; }
  bool is_dealt(uint32_t) const { return true; }
  void barrier() const {}
  void raise_to(int64_t& entry, int64_t value) const { entry = std::max(entry, value); }
  uint64_t sum(uint64_t term) const { return term; }

  // Returns whether the job goes on.
  bool record(const IndexTensor& faults, uint32_t fault) {
    if (faults.exists()) *faults.entries() |= fault;
    has_refused = !faults.exists();
    return !has_refused;
  }
};

}  // namespace rope
