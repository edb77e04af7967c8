// A token's slot, given or found in a page table.
#pragma once

#include "tokens.h"

namespace rope {

// Every thread that rotates walks the page table, so the walk counts in 32 bits. Larger numbers name no page anyway.
ROPE_DEVICE int32_t saturated(int64_t number, uint32_t bytes) {
  return bytes == 4 || number == static_cast<int32_t>(number) ? number : number < 0 ? -0x7fffffff - 1 : 0x7fffffff;
}

ROPE_DEVICE int32_t load_entry(const IndexList& list, uint32_t place, uint32_t bytes) {
  return saturated(load_index(list.data + uint64_t{place} * list.stride, bytes), bytes);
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
    if (!kind.request_bytes) return index == kind.reserved_slot ? -1 : index;
    const PageTable& table = job.page_table;
    const int32_t position = saturated(index, kind.slot_bytes), own = saturated(request, kind.request_bytes);
    const Division place = divide(position & 0x7fffffff, job.page_size);
    int32_t start = 0, end = 0;
    if ((own >= 0) & (own + 1u < table.starts.length)) {  // `&&` would be a branch
      start = load_entry(table.starts, own, kind.start_bytes);
      end = load_entry(table.starts, own + 1, kind.start_bytes);
    }
    const uint32_t entry = start + place.quotient;
    const bool is_in_range = kind.slot_bytes == 4 ? position >= 0 : index >> 31 == 0;
    const bool has_entry = is_in_range && entry < table.pages.length && static_cast<int32_t>(entry) < end;
    const uint32_t page = has_entry ? load_entry(table.pages, entry, kind.page_bytes) : -1;
    // A negative page is past the cache too, and its slot still fits.
    return position == -1 || own < 0 ? -1 : uint64_t{page} * job.page_size.value + place.remainder;
  }
};

ROPE_DEVICE Token page_and_row(const Job& job, uint32_t slot) {
  const Division page = divide(slot, job.page_size);
  return {page.quotient, page.remainder};
}

}  // namespace rope
