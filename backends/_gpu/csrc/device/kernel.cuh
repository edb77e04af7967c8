// The kernel behind every op that reads no cache, and every gradient but a norm's. Read `serve` first.
//
// Compiled for a job, `kind` is a constant, and each branch on it disappears. In the general form it is a parameter.
#pragma once

#include "angles.cuh"
#include "formats.cuh"
#include "lookahead.cuh"
#include "norm.cuh"
#include "slots.h"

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

struct Statistics {
  float mean, inverse_std;
};

// `first` holds the thread's first item as the norm sees it. In a wide team it has more, which are read again.
// The variance is taken about the mean, in a second round, since a sum of plain squares would cancel.
template <int kChunk>
ROPE_DEVICE Statistics find_statistics(const Kind& kind, const Job& job, const Work& work, Token token,
                                       const float* first, Places first_places) {
  const SegmentKind& shape = work.shape;
  const Segment& segment = job.segments[work.segment];
  const auto over_own_items = [&](auto term) {
    float sum = term(first, first_places);
    if (!kind.takes_passes || !shape.norm.exists) return sum;
    for (uint32_t other = work.item + shape.threads_per_team; other < shape.items; other += shape.threads_per_team) {
      const Item item = item_at(shape, work.team, other);
      const Places places = places_of(kind, shape, item.unit, kind.reads_interleaved);
      float values[2 * kChunk];
      const Addresses source = source_addresses<kChunk>(kind, shape, segment, token, item.head, places);
      Unit<kChunk>::load(source, kind.dtype).to_floats(kind.dtype, values);
      if (shape.norm.after_rotation && item.unit < shape.rotating_units) {
        Angles<kChunk> angles;
        angles.find(kind, job, token, item, load_position(kind, job, token, 0));
        angles.rotate(kind, false, values);
      }
      sum += term(values, places);
    }
    return sum;
  };

  float mean = 0.0f;
  if (kind.centers) {
    float sum[] = {
        over_own_items([](const float* values, Places places) { return Unit<kChunk>::sum(values, places); })};
    sum_over_team<0>(kind, shape, work.exists, work.item, sum);
    if (shape.norm.centered) mean = mean_of(shape, sum[0]);
  }
  float squares[] = {over_own_items([&](const float* values, Places places) {
    float deviations[2 * kChunk];
#pragma unroll
    for (int i = 0; i < 2 * kChunk; ++i) deviations[i] = values[i] - mean;
    return Unit<kChunk>::dot(deviations, deviations, places);
  })};
  sum_over_team<1>(kind, shape, work.exists, work.item, squares);
  return {mean, rsqrtf(mean_of(shape, squares[0]) + segment.eps)};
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
    const bool is_first_pass = !kind.takes_passes || number == work.item, rotates = item.unit < shape.rotating_units;
    const Places from = places_of(kind, shape, item.unit, kind.reads_interleaved);
    const auto to = [&] { return places_of(kind, shape, item.unit, kind.writes_interleaved); };
    const Addresses source = source_addresses<kChunk>(kind, shape, segment, token, item.head, from);
    const auto output = [&] {
      return Unit<kChunk>::addresses(segment.output.operand, token, item.head, to(), shape.output.dtype);
    };
    if (!serves_many_tokens) {
      uint32_t unused = 0;
      keep_order(source.digest() + reinterpret_cast<uint64_t>(head_address(job.positions, token, 0)), unused,
                 job.tokens);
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
    const bool shows_bad_index = rotates || norm.after_rotation;
    const bool has_slot = kind.slot_bytes && (shape.cache.units || shows_bad_index);
    if (has_slot) slot_indices.load(kind, job, token);
    const RowPrefetch row_prefetch(kind, job, work);
    Unit<kChunk> bits = Unit<kChunk>::load(source, kind.dtype);
    NormParameters<kChunk> parameters;
    parameters.load(norm, segment, item.head, norm.after_rotation ? to() : from);
    const float output_scale = load_scale(shape.output, segment.output.scale, item.head);
    const float cache_scale = load_scale(shape.cache, segment.cache.scale, item.head);
    uint32_t position = loaded_position;  // a valid one fits, and `is_bad` sees the high half too
    if ((kind.shares_angles && kind.position_bytes) ||
        (serves_many_tokens && !kind.norm_threads && !kind.computes_angles)) {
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
    if (kind.reorders_in_place && is_first_pass) warp_barrier();  // a thread writes channels that others read

    // Sum, normalise and rotate, in fp32.
    float values[2 * kChunk];
    bits.to_floats(kind.dtype, values);
    if (shape.summed_heads) sum_heads<kChunk>(kind, segment.source, work, token, from, values);
    if (rotates && norm.after_rotation) angles.rotate(kind, false, values);
    if (kind.norm_threads && is_first_pass) statistics = find_statistics<kChunk>(kind, job, work, token, values, from);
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
    if (rotates || norm.exists) bits = Unit<kChunk>::from_floats(kind.dtype, values);
    ByChunk<float> amax{};
    if (kind.scale_threads && is_first_pass) amax = find_amax<kChunk>(kind, work, item, to(), values);

    // Write the sinks. A token with a bad index stores nothing. Threads without work leave only here, because the
    // assembler would move the loads above behind an earlier exit, where they would wait for the norm.
    if (!work.exists || work.lane != 0) return;
    if (item.unit < shape.output.units) {
      Unit<kChunk> result = bits;
      if (shape.output.dtype != kind.dtype) result = encode<kChunk>(shape.output, values, {output_scale, output_scale});
      result.store(output(), shape.output.dtype);
    }
    if (has_slot && serves_many_tokens) slot = slot_indices.find(kind, job);
    if (shape.cache.units && static_cast<uint64_t>(slot) < job.slot_count && !is_bad) {
      if (shape.cache.dtype == kind.dtype) {
        cache().store(bits);
      } else {
        cache().store_values(values, cache_scale, amax, codings.min_scale);
      }
    }
    // A bad index shows as NaN, by a second write. The first then neither waits for the slot nor pays for the check.
    if (is_bad || slot >= job.slot_count) {
      if (is_bad) job.faults->bad_position = 1;
      if (slot >= job.slot_count) job.faults->bad_slot = 1;
      if (shows_bad_index && item.unit < shape.output.units) {
        Unit<kChunk>::nans(shape.output.dtype).store(output(), shape.output.dtype);
      }
    }
    row_prefetch.issue(kind, job);
    number += shape.threads_per_team;
  } while (kind.takes_passes && number < shape.items);
}

}  // namespace rope
