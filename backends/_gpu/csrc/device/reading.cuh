// The kernel that reads a cache: `gather`, and either half of `move_tokens`.
#pragma once

#include "angles.cuh"
#include "formats.cuh"
#include "hadamard.cuh"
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

// The head's dither, from the units that `rotate`. The whole block must call it.
template <int kChunk>
ROPE_DEVICE float find_dither(const Kind& kind, bool rotates, const float* values) {
  uint32_t sum = 0;
#pragma unroll
  for (int i = 0; i < 2 * kChunk; ++i) sum += dither_term(values[i]);
  sum = rotates ? sum : 0;
#pragma unroll
  for (uint32_t distance = 1; distance < kWarpLanes; distance *= 2) {
    if (distance >= kind.dither_threads) break;
    sum += __float_as_uint(shuffled(__uint_as_float(sum), distance));
  }
  if (kind.dither_threads > kWarpLanes) {
    __shared__ uint32_t of_warps[kMaxBlockThreads / kWarpLanes];
    const uint32_t warp = threadIdx.x / kWarpLanes;
    if (threadIdx.x % kWarpLanes == 0) of_warps[warp] = sum;
    __syncthreads();
    for (uint32_t other = 1; other < kind.dither_threads / kWarpLanes; ++other) sum += of_warps[warp ^ other];
  }
  return dither_of(sum);
}

template <int kChunk>
struct LoadedUnit {
  Unit<kChunk> bits;
  ByChunk<uint32_t> group_scales;
  float scale;
};

template <int kChunk>
ROPE_DEVICE void serve_reading(const Kind& kind, const Job& job) {
  // Find this thread's unit. Where threads cooperate, those without work stay for the shuffles and barriers.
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
    const LayerOffsets offsets = format.is_by_slot ? layer : LayerOffsets{};
    return StoredUnit<kChunk>(format, operand, coding, place, item.head, places, offsets);
  };
  const auto first_source = stored_at(shape.source, segment.source, codings.source, is_read ? source_slot : 0, from);
  const auto first_sink = stored_at(shape.cache, segment.cache.operand, codings.cache, slot, to);
  const auto source_at = [&](uint32_t turn) {
    return first_source.after(turn * shape.teams, segment.source, codings.source);
  };
  const auto load = [&](uint32_t turn) -> LoadedUnit<kChunk> {
    return {source_at(turn).load(), source_at(turn).load_group_scales(),
            load_scale(shape.source, codings.source_scale, item.head + turn * shape.teams, layer.scale)};
  };

  // Load the unit of the first head, and the angles. Each turn loads the next, so later ones are only prefetched.
  LoadedUnit<kChunk> next = load(0);
#pragma unroll
  for (uint32_t turn = 2; turn < kind.heads_in_turn; ++turn) source_at(turn).prefetch_codes();
  const bool is_bad = has_bad_position(kind, job, token, position);
  Angles<kChunk> angles;
  if (rotates) angles.find(kind, job, token, item, position);
  if (rotates && kind.is_shift) to_shift(kind, job, is_backward, angles);
  const bool is_written = !is_move || (is_read && static_cast<uint64_t>(slot) < job.slot_count && !is_bad);

#pragma unroll
  for (uint32_t turn = 0; turn < kind.heads_in_turn; ++turn) {
    const LoadedUnit<kChunk> unit = next;
    if (turn + 1 < kind.heads_in_turn) next = load(turn + 1);

    // Decode and rotate, in fp32.
    float values[2 * kChunk];
    const float left_out = first_source.decode(unit.bits, unit.group_scales, unit.scale, kind.is_shift, values);
    const float dither = kind.dither_threads ? find_dither<kChunk>(kind, work.exists && rotates, values) : 0.0f;
    if (kind.hadamard_first) hadamard_transform<kChunk>(kind, shape, work.exists, item.unit, from, values);
    if (rotates) angles.rotate(kind, is_bad, values);
    if (kind.hadamard_last) hadamard_transform<kChunk>(kind, shape, work.exists, item.unit, to, values);
    ByChunk<float> amax{};
    if (kind.scale_threads) amax = find_amax<kChunk>(kind, work, item, to, values);
    if (!is_move && !is_read) {
#pragma unroll
      for (float& value : values) value = source_slot < 0 ? 0.0f : __uint_as_float(kNanBits);
    }

    // Write the sink. Codes that keep their values and their scale are copied.
    if (work.exists && is_written) {
      const auto sink = shape.is_in_place ? source_at(turn)
                                          : first_sink.after(turn * shape.teams, segment.cache.operand, codings.cache);
      if (shape.cache.dtype == shape.source.dtype && !rotates && !shape.has_hadamard && !shape.finds_scales &&
          is_read) {
        sink.store(unit.bits);
        sink.store_group_scales(unit.group_scales);
      } else if (kind.is_shift) {
        sink.store_shifted(values, left_out, unit.scale, amax, codings.min_scale, unit.group_scales, shape.dithers,
                           dither);
      } else {
        sink.store_values(values, unit.scale, amax, codings.min_scale);
      }
    }
  }
  if (!work.exists) return;
  if (is_bad) job.faults->bad_position = 1;
  if (source_slot >= job.slot_count || slot >= job.slot_count) job.faults->bad_slot = 1;
}

}  // namespace rope
