// Checks a job's indices before anything is written, and finds each token's slots.
#pragma once

#include <c10/util/SmallVector.h>

#include <vector>

#include "positions.h"
#include "slots.h"

namespace rope {

// Each is negative, or within the cache.
struct TokenSlots {
  int32_t source = -1, sink = -1;
};

class Indices {
 public:
  // False if one is bad.
  bool read(const Kind& kind, const Job& job) {
    if (kind.slot_bytes || kind.reads_cache) slots_.resize(job.tokens);
    for (uint32_t number = 0; number < job.tokens; ++number) {
      const Token token = token_at(kind, job, number);
      if (has_bad_position(kind, job, token, load_distance(kind, job, token).value)) return false;
      if (slots_.empty()) continue;
      SlotIndices given;
      if (kind.slot_bytes) given.load(kind, job, token);
      const int64_t sink = given.find(kind, job);
      const int64_t source =
          kind.reads_cache ? load_index(head_address(job.source_slots, token, 0), kind.source_slot_bytes) : -1;
      if (sink >= job.slot_count || source >= job.slot_count) return false;
      slots_[number].source = source < 0 ? -1 : source;
      slots_[number].sink = sink < 0 || (kind.reads_cache && source < 0) ? -1 : sink;
    }
    return true;
  }

  // Of the tokens that share a slot only the last stores, so that threads give what one thread would.
  void drop_overwritten(const Kind& kind, const Job& job) {
    if (!kind.slot_bytes) return;
    const uint32_t per_layer = kind.reads_cache ? job.sequence_length.value : job.tokens;
    std::vector<int32_t> taken(size_t{2} * per_layer, -1);  // a hash set
    for (uint32_t number = per_layer; number-- > 0;) {
      const int32_t slot = slots_[number].sink;
      if (slot < 0) continue;
      size_t place = uint64_t{slot * 0x9e3779b9u} * taken.size() >> 32;
      while (taken[place] >= 0 && taken[place] != slot) place = (place + 1) % taken.size();
      if (taken[place] == slot) {
        for (size_t same = number; same < job.tokens; same += per_layer) slots_[same].sink = -1;
      }
      taken[place] = slot;
    }
  }

  TokenSlots slots_of(uint32_t number) const { return slots_.empty() ? TokenSlots{} : slots_[number]; }

 private:
  c10::SmallVector<TokenSlots, 64> slots_;
};

}  // namespace rope
