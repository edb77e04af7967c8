// The kernels of index jobs. They are the same in both forms.
#pragma once

#include "index_jobs.h"

namespace rope {

using Atomic = unsigned long long;  // the one type of 64 bits for which every vendor has every atomic operation

struct GpuBlock {
  ROPE_DEVICE uint32_t thread() const { return threadIdx.x; }
  ROPE_DEVICE uint32_t threads() const { return blockDim.x; }
  ROPE_DEVICE uint32_t thread_in_grid() const { return blockIdx.x * blockDim.x + threadIdx.x; }
  ROPE_DEVICE uint32_t threads_in_grid() const { return gridDim.x * blockDim.x; }
  ROPE_DEVICE bool is_dealt(uint32_t hash) const { return __umulhi(hash, gridDim.x) == blockIdx.x; }
  ROPE_DEVICE void barrier() const { __syncthreads(); }

  // Neither is negative.
  ROPE_DEVICE void raise_to(int64_t& entry, int64_t value) const {
    atomicMax(reinterpret_cast<Atomic*>(&entry), static_cast<Atomic>(value));
  }

  // All of the block's threads must call it.
  ROPE_DEVICE uint64_t sum(uint64_t term) const {
    __shared__ Atomic total;
    if (threadIdx.x == 0) total = 0;
    __syncthreads();
    if (term) atomicAdd(&total, static_cast<Atomic>(term));
    __syncthreads();
    const uint64_t result = total;
    __syncthreads();
    return result;
  }

  // Returns whether the job goes on.
  ROPE_DEVICE bool record(const IndexTensor& faults, uint32_t fault) const {
    atomicOr(reinterpret_cast<uint32_t*>(faults.data), fault);
    return true;
  }
};

// A slot's owner is the first token to claim it. `owners` needs no clearing, because an entry counts only if it names
// a token with that slot, and any such token may be the owner.
ROPE_DEVICE void find_indices(const Repeats& job, GpuBlock& block) {
  const Atomic tokens = job.tokens;
  for (Atomic token = block.thread_in_grid(); token < tokens; token += block.threads_in_grid()) {
    const int64_t slot = job.slots.load(token);
    Atomic owner = token;
    if (slot >= 0 && slot < job.slot_count) {
      Atomic* entry = reinterpret_cast<Atomic*>(job.owners.entries() + slot);
      const Atomic seen = owner = *entry;
      if (seen >= tokens || job.slots.load(seen) != slot) {
        owner = atomicCAS(entry, seen, token);
        if (owner == seen) owner = token;
      }
    }
    job.kept.store(token, owner == token ? slot : -1);
  }
}

}  // namespace rope

#define ROPE_INDEX_KERNEL(name, IndexJob)                                             \
  extern "C" __global__ void __launch_bounds__(1024) name(const rope::IndexJob job) { \
    rope::GpuBlock block;                                                             \
    rope::wait_for_previous_kernel(true);                                             \
    rope::find_indices(job, block);                                                   \
  }

ROPE_INDEX_KERNEL(rope_packing_kernel, Packing)
ROPE_INDEX_KERNEL(rope_paging_kernel, Paging)
ROPE_INDEX_KERNEL(rope_repeats_kernel, Repeats)
