// A token's slot, given or found in a page table.
#pragma once

#include "tokens.h"

namespace rope {

ROPE_DEVICE int64_t load_entry(const IndexList& list, uint64_t place, uint32_t bytes) {
  return place < static_cast<uint64_t>(list.length) ? load_index(list.data + place * list.stride, bytes) : -1;
}

// Loading and `find` are apart, so that a kernel can send other loads before it waits for these.
struct SlotIndices {
  int64_t index = -1, request = -1;

  ROPE_DEVICE void load(const Kind& kind, const Job& job, Token token) {
    index = load_index(head_address(job.slots, token, 0), kind.slot_bytes);
    if (kind.request_bytes) request = load_index(head_address(job.page_table.requests, token, 0), kind.request_bytes);
  }

  // Negative for padding. A token without a page gets a slot past the cache.
  ROPE_DEVICE int64_t find(const Kind& kind, const Job& job) const {
    if (!kind.request_bytes) return index;
    const PageTable& table = job.page_table;
    const Division place = divide(index & 0x7fffffff, job.page_size);
    const uint64_t start = load_entry(table.starts, request, kind.start_bytes);
    const int64_t end = load_entry(table.starts, static_cast<uint64_t>(request) + 1, kind.start_bytes);
    const int64_t entry = start + place.quotient;
    const uint64_t page = load_entry(table.pages, entry, kind.page_bytes);
    const bool has_page = index >> 31 == 0 && entry < end && page < job.slot_count;
    return index == -1 || request < 0 ? -1 : has_page ? page * job.page_size.value + place.remainder : job.slot_count;
  }
};

ROPE_DEVICE Token page_and_row(const Job& job, uint32_t slot) {
  const Division page = divide(slot, job.page_size);
  return {page.quotient, page.remainder};
}

}  // namespace rope
