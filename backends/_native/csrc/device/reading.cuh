// The kernel that reads a cache: `gather`, and either half of `move_tokens`.
#pragma once

#include "angles.cuh"
#include "formats.cuh"
#include "slots.h"

namespace rope {

// Makes the angles of a distance those of a signed shift, without the table's amplitude.
template <int kChunk>
ROPE_DEVICE void to_shift(const Kind& kind, const Job& job, bool is_backward, Angles<kChunk>& angles) {
  float amplitude = 1.0f;
  if (!kind.computes_angles) {
    Chunk<1> first_cos;
    first_cos.load(job.cos.data, kind.table_dtype);
    first_cos.to_floats(kind.table_dtype, &amplitude);
  }
  if (amplitude != 1.0f) {
    const Reciprocal reciprocal(amplitude);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      angles.cos[i] = reciprocal.times(angles.cos[i]), angles.sin[i] = reciprocal.times(angles.sin[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) angles.sin[i] *= is_backward ? -1.0f : 1.0f;
}

template <int kChunk>
ROPE_DEVICE void serve_reading(const Kind& kind, const Job& job) {
  // Find this thread's unit. Where threads find scales together, those without work stay for the barrier.
  const Work work = find_work(kind, job);
  if (!work.exists && !kind.threads_cooperate) return;
  const SegmentKind& shape = work.shape;
  const Segment& segment = job.segments[work.segment];
  const SegmentCodings& codings = job.codings[work.segment];
  const Token token = token_at(kind, job, work.token);
  const Item item{work.team, work.item};
  const bool is_move = kind.slot_bytes, rotates = item.unit < shape.rotating_units;
  const Places from = places_of(kind, shape, item.unit, kind.reads_interleaved);
  const Places to = places_of(kind, shape, item.unit, kind.writes_interleaved);
  wait_for_previous_kernel(kChunk * element_bytes(kind.dtype) == kVectorBytes);

  // Load the token's indices. One that is not to be read reads slot 0.
  const int64_t source_slot = load_index(head_address(job.source_slots, token, 0), kind.source_slot_bytes);
  const int64_t slot = is_move ? load_index(head_address(job.slots, token, 0), kind.slot_bytes) : 0;
  const auto [position, is_backward] = load_distance(kind, job, token);
  const LayerOffsets layer = load_layer(kind, job, token, work.segment);
  const bool is_read = static_cast<uint64_t>(source_slot) < job.slot_count;
  const auto stored_at = [&](const Format& format, const Operand& operand, const Coding& coding, uint32_t own_slot,
                             Places places) {
    const Token place = format.is_by_slot ? page_and_row(job, own_slot) : token;
    return StoredUnit<kChunk>(format, operand, coding, place, item.head, places,
                              format.is_by_slot ? layer : LayerOffsets{});
  };

  // Load the unit, its scales and its angles.
  const auto source = stored_at(shape.source, segment.source, codings.source, is_read ? source_slot : 0, from);
  const Unit<kChunk> bits = source.load();
  const ByChunk<uint32_t> group_scales = source.load_group_scales();
  const float scale = load_scale(shape.source, codings.source_scale, item.head, layer.scale);
  const bool is_bad = has_bad_position(kind, job, token, position);
  Angles<kChunk> angles;
  if (rotates) angles.find(kind, job, token, item, position);
  if (rotates && kind.is_shift) to_shift(kind, job, is_backward, angles);

  // Decode and rotate, in fp32.
  float values[2 * kChunk];
  source.decode(bits, group_scales, scale, values);
  if (rotates) angles.rotate(kind, is_bad, values);
  ByChunk<float> amax{};
  if (kind.scale_threads) amax = find_amax<kChunk>(kind, work, item, to, values);
  if (!work.exists) return;

  // Write the sink. Codes that keep their values and their scale are copied.
  const auto sink = stored_at(shape.cache, segment.cache.operand, codings.cache, slot, to);
  const bool is_copy = shape.cache.dtype == shape.source.dtype && !rotates && !shape.finds_scales;
  if (!is_move && !is_read) {
#pragma unroll
    for (float& value : values) value = source_slot < 0 ? 0.0f : __uint_as_float(kNanBits);
  }
  if (!is_move || (is_read && static_cast<uint64_t>(slot) < job.slot_count && !is_bad)) {
    if (is_copy && is_read) {
      sink.store(bits);
      sink.store_group_scales(group_scales);
    } else {
      sink.store_values(values, scale, amax, codings.min_scale);
    }
  }
  if (is_bad) job.faults->bad_position = 1;
  if (source_slot >= job.slot_count || slot >= job.slot_count) job.faults->bad_slot = 1;
}

}  // namespace rope
