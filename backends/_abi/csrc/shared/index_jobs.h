// The jobs of index_jobs.py, which explains their members, and the work of those that the CPU does too.
//
// A `Block` is the threads that run this code together. On the CPU it is the only block, and has one thread.
#pragma once

#include "tokens.h"

namespace rope {

constexpr int64_t kBadPosition = -(1 << 30);
constexpr uint32_t kPageFault = 4, kBoundsFault = 8;  // as `Fault` in faults.py

struct IndexTensor {
  char* data;
  int64_t outer, inner, entry_bytes;

  ROPE_DEVICE bool exists() const { return entry_bytes != 0; }

  ROPE_DEVICE int64_t load(int64_t row, int64_t column = 0) const {
    return load_index(data + row * outer + column * inner, entry_bytes);
  }

  ROPE_DEVICE void store(int64_t row, int64_t value) const {
    if (entry_bytes == 8) {
      *reinterpret_cast<int64_t*>(data + row * outer) = value;
    } else {
      *reinterpret_cast<int32_t*>(data + row * outer) = static_cast<int32_t>(value);
    }
  }

  // Of a contiguous int64 tensor.
  ROPE_DEVICE int64_t* entries() const { return reinterpret_cast<int64_t*>(data); }
};

struct Packing {
  int64_t tokens, sequences;
  IndexTensor bounds, offsets, positions, rows, faults;
  int64_t offsets_are_ends, padding, keeps_padding;
};

struct Paging {
  int64_t tokens, length, sequences, max_pages, page_count, page_size, slot_count, window, sinks;
  IndexTensor positions, rows, page_table, slots, latest, faults;
};

struct Repeats {
  int64_t tokens, slot_count;
  IndexTensor slots, kept, owners;
};

template <typename Block>
ROPE_DEVICE bool has_bad_bounds(const Packing& job, Block& block) {
  uint64_t falls = 0, sum = 0;
  for (int64_t place = block.thread(); place <= job.sequences; place += block.threads()) {
    const int64_t bound = job.bounds.load(place);
    const int64_t next = place < job.sequences ? job.bounds.load(place + 1) : job.tokens;
    falls += bound < 0 || bound > next;
    sum += bound;
  }
  if (block.sum(falls)) return true;
  // Lengths may happen to be in order, but they add up to at most the tokens. Bounds that do so must start at 0.
  return job.bounds.load(0) > 0 && block.sum(sum) <= static_cast<uint64_t>(job.tokens);
}

// The last sequence that starts at or before the token, or -1 if the token is in none.
ROPE_DEVICE int64_t sequence_of(const Packing& job, int64_t token) {
  int64_t low = 0, high = job.sequences + 1;
  while (low < high) {
    const int64_t middle = (low + high) >> 1;
    if (job.bounds.load(middle) <= token) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low <= job.sequences ? low - 1 : -1;
}

template <typename Block>
ROPE_DEVICE void find_indices(const Packing& job, Block& block) {
  const bool is_bad = has_bad_bounds(job, block);
  if (is_bad && !block.record(job.faults, kBoundsFault)) return;
  for (int64_t token = block.thread_in_grid(); token < job.tokens; token += block.threads_in_grid()) {
    const int64_t row = sequence_of(job, token);
    uint64_t position = job.padding;  // unsigned, as an offset may make it overflow
    if (row >= 0) {
      position = job.offsets.exists() ? job.offsets.load(row) : 0;
      position += static_cast<uint64_t>(token) - job.bounds.load(row + job.offsets_are_ends);
    }
    job.rows.store(token, row);
    if (row >= 0 || !job.keeps_padding)
      job.positions.store(token, is_bad ? kBadPosition : static_cast<int64_t>(position));
  }
}

struct PagedToken {
  int64_t position;
  uint64_t sequence;
};

ROPE_DEVICE PagedToken load_token(const Paging& job, uint64_t token) {
  const uint64_t row = job.length == 1 ? token : token / job.length;
  const uint64_t sequence = job.rows.exists() ? job.rows.load(row) : row;
  return {job.positions.load(row, token - row * job.length), sequence};
}

// -1 if there is no page. Negative indices become large ones, so that one comparison checks both ends of a range.
ROPE_DEVICE int64_t slot_of(const Paging& job, PagedToken own) {
  if (own.position < 0 || own.sequence >= static_cast<uint64_t>(job.sequences)) return -1;
  uint64_t place = own.position;
  if (job.window && own.position >= job.window) place = job.sinks + (place - job.sinks) % (job.window - job.sinks);
  const uint64_t page_size = job.page_size, column = place / page_size;
  if (column >= static_cast<uint64_t>(job.max_pages)) return -1;
  const uint64_t page = job.page_table.exists() ? job.page_table.load(own.sequence, column) : own.sequence;
  if (page >= static_cast<uint64_t>(job.page_count)) return -1;
  return (page - column) * page_size + place;
}

// A slot past the cache stores nothing, and makes the append record the fault as well.
template <typename Block>
ROPE_DEVICE int64_t checked_slot(const Paging& job, PagedToken own, int64_t slot, Block& block) {
  if (slot >= 0 || own.position == -1) return slot;
  block.record(job.faults, kPageFault);
  return job.slot_count;
}

// Of the tokens that share a slot, those of the latest position keep it. A hash deals the slots out among the blocks,
// so all such tokens meet in one block, and only the entries of `latest` that it has written are read.
template <typename Block>
ROPE_DEVICE void find_ring_slots(const Paging& job, Block& block) {
  int64_t *const slots = job.slots.entries(), *const latest = job.latest.entries();
  // An odd step, as one that divided the window would bring all of a slot's tokens to one thread.
  const int64_t step = (block.threads() - 1) | 1, end = block.thread() < step ? job.tokens : 0;

  // Find the block's tokens. Until its result is known, each names the thread's token before it.
  int64_t last = -1;
  PagedToken next = block.thread() < end ? load_token(job, block.thread()) : PagedToken{};
  for (int64_t token = block.thread(); token < end; token += step) {
    const PagedToken own = next;
    if (token + step < end) next = load_token(job, token + step);
    const int64_t slot = slot_of(job, own);
    if (!block.is_dealt(static_cast<uint32_t>(slot < 0 ? token : slot) * 0x9e3779b9u)) continue;
    if (slot < 0) {
      slots[token] = checked_slot(job, own, slot, block);
    } else {
      latest[slot] = 0;
      slots[token] = last, last = token;
    }
  }

  // Find each slot's latest position, and then the results.
  block.barrier();
  for (int64_t token = last; token >= 0; token = slots[token]) {
    const PagedToken own = load_token(job, token);
    block.raise_to(latest[slot_of(job, own)], own.position);
  }
  block.barrier();
  for (int64_t token = last; token >= 0; token = last) {
    const PagedToken own = load_token(job, token);
    const int64_t slot = slot_of(job, own);
    last = slots[token];
    slots[token] = own.position < latest[slot] ? -1 : slot;
  }
}

template <typename Block>
ROPE_DEVICE void find_indices(const Paging& job, Block& block) {
  if (job.latest.exists()) return find_ring_slots(job, block);
  for (int64_t token = block.thread_in_grid(); token < job.tokens; token += block.threads_in_grid()) {
    const PagedToken own = load_token(job, token);
    job.slots.entries()[token] = checked_slot(job, own, slot_of(job, own), block);
  }
}

}  // namespace rope
