// The kernel behind every op that reads no cache, and every gradient but a norm's. Read `serve` first.
//
// Compiled for a job, `kind` is a constant, and each branch on it disappears. In the general form it is a parameter.
#pragma once

#include "angles.cuh"
#include "formats.cuh"
#include "hadamard.cuh"
#include "lookahead.cuh"
#include "slots.h"
#include "statistics.cuh"

namespace rope {

template <int kChunk>
ROPE_DEVICE char* source_address(const Kind& kind, const SegmentKind& shape, const Segment& segment, Token token,
                                 uint32_t head, uint32_t place) {
  const bool is_in_front = place < shape.front_width / kChunk;
  const Operand& operand = is_in_front ? segment.second_input : segment.source;
  const uint32_t own_place = is_in_front ? place : place - shape.front_width / kChunk;
  return head_address(operand, token, head) + Unit<kChunk>::offset(own_place, operand.channel, kind.dtype);
}

template <int kChunk>
ROPE_DEVICE Addresses source_addresses(const Kind& kind, const SegmentKind& shape, const Segment& segment, Token token,
                                       uint32_t head, Places places) {
  return {source_address<kChunk>(kind, shape, segment, token, head, places.first),
          source_address<kChunk>(kind, shape, segment, token, head, places.second)};
}

// The threads of a unit take the source's heads in turn, and then add up their sums.
template <int kChunk>
ROPE_DEVICE void sum_heads(const Kind& kind, const Operand& source, const Work& work, Token token, Places places,
                           float* sums) {
#pragma unroll
  for (int i = 0; i < 2 * kChunk; ++i) sums[i] = 0.0f;
#pragma unroll 2
  for (uint32_t head = work.lane; head < work.shape.summed_heads; head += work.shape.threads_per_unit) {
    float values[2 * kChunk];
    Unit<kChunk>::load(head_address(source, token, head), source.channel, places, kind.dtype)
        .to_floats(kind.dtype, values);
#pragma unroll
    for (int i = 0; i < 2 * kChunk; ++i) sums[i] += values[i];
  }
#pragma unroll
  for (int i = 0; i < 2 * kChunk; ++i) {
    sums[i] = sum_over_threads(sums[i], work.shape.threads_per_unit, work.shape.threads_per_unit);
  }
}

// A number that depends on the parameters which an append first needs after its loads. Each would then miss the cache
// of constants in turn. A plain rotation has few of them, and is slower for reading them early.
ROPE_DEVICE uint64_t later_parameters(const Job& job, const Work& work, Token token, uint32_t head) {
  const auto number = [](const char* address) { return reinterpret_cast<uint64_t>(address); };
  const Segment& segment = job.segments[work.segment];
  const uint64_t of_table = number(job.cos.data) + number(job.sin.data) + job.cos.inner + job.sin.inner;
  const uint64_t of_slot = number(head_address(job.slots, token, 0)) + job.page_size.multiplier;
  const uint64_t of_norm = work.shape.norm.has_weight ? number(segment.weight.data) + __float_as_uint(segment.eps) : 0;
  return of_table + of_slot + of_norm + number(head_address(segment.cache.operand, {1, 1}, head));
}

// One of a thread's later items, as the norm sees it.
template <int kChunk>
ROPE_DEVICE void load_for_norm(const Kind& kind, const Job& job, const Work& work, Token token, Item item,
                               float* values) {
  const SegmentKind& shape = work.shape;
  const Places places = places_of(kind, shape, item.unit, kind.reads_interleaved);
  const Addresses source = source_addresses<kChunk>(kind, shape, job.segments[work.segment], token, item.head, places);
  Unit<kChunk>::load(source, kind.dtype).to_floats(kind.dtype, values);
  if (shape.norm.after_rotation && item.unit < shape.rotating_units) {
    Angles<kChunk> angles;
    angles.find(kind, job, token, item, load_position(kind, job, token, 0));
    angles.rotate(kind, false, values);
  }
}

template <int kChunk>
ROPE_DEVICE void serve(const Kind& kind, const Job& job) {
  // Find this thread's item. Where threads cooperate, those without work stay for the shuffles.
  const Work work = find_work(kind, job);
  if (!work.exists && !kind.threads_cooperate) return;
  const SegmentKind& shape = work.shape;
  const NormKind& norm = shape.norm;
  const Segment& segment = job.segments[work.segment];
  const SegmentCodings& codings = job.codings[work.segment];
  const Token token = token_at(kind, job, work.token);
  const bool serves_many_tokens = kChunk * element_bytes(kind.dtype) == kVectorBytes;
  __shared__ SharedAngles shared_angles;

  // A thread serves one item, unless its team has more items than it can have threads.
  Statistics statistics{};
  uint32_t number = work.item;
  do {
    // Find the addresses that depend on no tensor. With few tokens, the time is that of one thread's longest chain of
    // dependent instructions, so `keep_order` moves all that it can to where the thread waits anyway.
    const Item item = item_at(shape, work.team, number);
    const bool is_first_pass = kind.passes == 1 || number == work.item, rotates = item.unit < shape.rotating_units;
    const Places from = places_of(kind, shape, item.unit, kind.reads_interleaved);
    const auto to = [&] { return places_of(kind, shape, item.unit, kind.writes_interleaved); };
    const Addresses source = source_addresses<kChunk>(kind, shape, segment, token, item.head, from);
    const auto output = [&] {
      if (kind.overwrites_sources) return StoredUnit<kChunk>(shape.output, source, from);
      return StoredUnit<kChunk>(shape.output, segment.output.operand, codings.output, token, item.head, to());
    };
    if (!serves_many_tokens) {
      uint32_t unused = 0;
      const uint64_t position_address = reinterpret_cast<uint64_t>(head_address(job.positions, token, 0));
      const uint64_t later = kind.slot_bytes ? later_parameters(job, work, token, item.head) : 0;
      keep_order(source.digest() + position_address + later, unused, job.tokens);
    }
    if (prefetches_source(kind, job, work)) {  // two neighbouring units share both sectors, so each prefetches one
      const Token later = token_at(kind, job, work.token + kind.lookahead);
      prefetch(
          source_address<kChunk>(kind, shape, segment, later, item.head, item.unit % 2 ? from.second : from.first));
    }
    if (is_first_pass) wait_for_previous_kernel(serves_many_tokens);

    // Load the token's indices, the item, and all else that does not depend on them.
    const int64_t loaded_position = load_position(kind, job, token, 0);
    SlotIndices slot_indices;
    const bool shows_bad_index = rotates || norm.after_rotation || shape.has_hadamard;
    const bool has_slot = kind.slot_bytes && (shape.cache.units || shows_bad_index);
    if (has_slot) slot_indices.load(kind, job, token);
    const RowPrefetch row_prefetch(kind, job, work);
    Unit<kChunk> bits = Unit<kChunk>::load(source, kind.dtype);
    NormParameters<kChunk> parameters;
    parameters.load(norm, segment, item.head, norm.after_rotation ? to() : from);
    const float output_scale = load_scale(shape.output, segment.output.scale, item.head);
    const float cache_scale = load_scale(shape.cache, segment.cache.scale, item.head);
    const float factor = load_factor(shape, job, token);
    uint32_t position = loaded_position;  // a valid one fits, and `is_bad` sees the high half too
    if ((kind.shares_angles && kind.position_bytes) || (serves_many_tokens && !kind.norm_threads)) {
      keep_order(0, position, job.tokens);
    }

    // Find the angles, unless they wait for the norm, and with few tokens the row of the cache.
    const bool finds_angles_first = !kind.shares_angles && (kind.loads_angles_first || norm.after_rotation);
    const auto find_bad = [&] {
      return has_bad_position(kind, job, token, (loaded_position & ~int64_t{0xffffffff}) | position);
    };
    bool is_bad = serves_many_tokens && find_bad();  // frees the positions' registers for the angles
    Angles<kChunk> angles;
    const Angles<1> shared_angle = SharedAngles::find_own(kind, job, token, position, is_first_pass);
    if (kind.shares_angles_early && is_first_pass) shared_angles.publish(kind, shared_angle);
    if (rotates && finds_angles_first) angles.find(kind, job, token, item, position);
    if (!serves_many_tokens) is_bad = find_bad();
    int64_t slot = has_slot && !serves_many_tokens ? slot_indices.find(kind, job) : -1;
    const auto cache = [&] {
      return StoredUnit<kChunk>(shape.cache, segment.cache.operand, codings.cache, page_and_row(job, slot), item.head,
                                to());
    };
    if (!serves_many_tokens) {
      keep_order(output().digest() + (kind.slot_bytes ? cache().digest() : 0), bits.first.words[0], job.tokens);
    } else if (kind.loads_angles_first && !kind.shares_angles) {
      keep_order(0, bits.first.words[0], job.tokens);
    }
    // A thread that reorders in place writes channels that others read.
    if (kind.reorders_in_place && is_first_pass) team_barrier(kind.hadamard_threads);

    // Sum, normalise, rotate and transform, in fp32.
    float values[2 * kChunk];
    bits.to_floats(kind.dtype, values);
    if (shape.summed_heads) sum_heads<kChunk>(kind, segment.source, work, token, from, values);
    const auto transform = [&](Places places) {
      if (is_first_pass) hadamard_transform<kChunk>(kind, shape, work.exists, item.unit, places, values);
    };
    if (kind.hadamard_first) transform(from);
    if (rotates && norm.after_rotation) angles.rotate(kind, false, values);
    if (kind.norm_threads && is_first_pass) {
      const auto load = [&](Item later, float* own) { load_for_norm<kChunk>(kind, job, work, token, later, own); };
      statistics = find_statistics<kChunk>(kind, segment, work, values, load);
    }
    if (norm.centered) subtract<kChunk>(statistics.mean, values);
    if (norm.exists) parameters.apply(norm, segment, statistics.inverse_std, values);
    if (kind.shares_angles && !kind.shares_angles_early && is_first_pass) {
      shared_angles.publish(kind, shared_angle);
      __syncthreads();
    }
    if (rotates && !norm.after_rotation) {
      if (kind.shares_angles) shared_angles.read(kind, item.unit, angles);
      if (!kind.shares_angles && !finds_angles_first) angles.find(kind, job, token, item, position);
      angles.rotate(kind, false, values);
    }
    if (shape.has_factor) multiply<kChunk>(factor, values);
    if (kind.hadamard_last) transform(to());
    if (rotates || norm.exists || shape.has_factor || shape.has_hadamard)
      bits = Unit<kChunk>::from_floats(kind.dtype, values);
    ByChunk<float> amax{};
    if (kind.scale_threads && is_first_pass) amax = find_amax<kChunk>(kind, work, item, to(), values);

    // Write the sinks. A token with a bad index stores nothing. Threads without work leave only here, because the
    // assembler would move the loads above behind an earlier exit, where they would wait for the norm.
    if (!work.exists || work.lane != 0) return;
    if (item.unit < shape.output.units) {
      output().store_result(kind.dtype, bits, values, output_scale, amax, codings.min_scale);
    }
    if (has_slot && serves_many_tokens) slot = slot_indices.find(kind, job);
    if (shape.cache.units && static_cast<uint64_t>(slot) < job.slot_count && !is_bad) {
      cache().store_result(kind.dtype, bits, values, cache_scale, amax, codings.min_scale);
    }
    // A bad index shows as NaN, by a second write. The first then neither waits for the slot nor pays for the check.
    if (is_bad || slot >= job.slot_count) {
      if (is_bad) job.faults->bad_position = 1;
      if (slot >= job.slot_count) job.faults->bad_slot = 1;
      if (shows_bad_index && item.unit < shape.output.units) output().store(Unit<kChunk>::nans(shape.output.dtype));
    }
    row_prefetch.issue(kind, job);
    number += shape.threads_per_team;
  } while (kind.passes > 1 && number < shape.items);
}

}  // namespace rope
