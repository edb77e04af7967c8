// The kernel behind every op, and every gradient but a norm's. Read `serve` first.
//
// Compiled for a job, `kind` is a constant, and each branch on it disappears. In the general form it is a parameter.
#pragma once

#include "angles.cuh"
#include "lookahead.cuh"

namespace rope {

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

// `squares` is the sum over the thread's first unit. A wide head has more, which are read twice.
template <int kChunk>
ROPE_DEVICE float find_inverse_rms(const Kind& kind, const Segment& segment, const Work& work, Token token,
                                   float squares) {
  const SegmentKind& shape = work.shape;
  if (kind.takes_passes && shape.has_norm) {
    for (uint32_t unit = work.unit + shape.threads_per_head; unit < shape.units; unit += shape.threads_per_head) {
      const Places places = places_of(kind, shape, unit, kind.reads_interleaved);
      float values[2 * kChunk];
      Unit<kChunk>::load(head_address(segment.source, token, work.head), segment.source.channel, places, kind.dtype)
          .to_floats(kind.dtype, values);
      squares += Unit<kChunk>::dot(values, values, places);
    }
  }
  squares = sum_over_threads(work.exists ? squares : 0.0f, shape.threads_per_head, kind.norm_threads);
  return rsqrtf(fmaf(squares, 1.0f / shape.width, segment.eps));
}

// `bits` holds `values` in the job's dtype.
template <int kChunk>
ROPE_DEVICE void write(const Kind& kind, const SinkKind& format, const Sink& sink, Token row, uint32_t head,
                       Places places, Unit<kChunk> bits, const float* values, float scale) {
  if (format.dtype != kind.dtype) {
    const Reciprocal reciprocal(scale);
    float scaled[2 * kChunk];
#pragma unroll
    for (int i = 0; i < 2 * kChunk; ++i) scaled[i] = format.has_scale ? reciprocal.times(values[i]) : values[i];
    bits = Unit<kChunk>::from_floats(format.dtype, scaled);
  }
  bits.store(head_address(sink.operand, row, head), sink.operand.channel, places, format.dtype);
}

ROPE_DEVICE float load_scale(const SinkKind& format, const Sink& sink, uint32_t head) {
  return format.has_scale ? *reinterpret_cast<const float*>(sink.scale.data + head * sink.scale.stride) : 1.0f;
}

template <int kChunk>
ROPE_DEVICE void serve(const Kind& kind, const Job& job) {
  // Find this thread's head. Where threads cooperate, those without work stay for the shuffles.
  const Work work = find_work(kind, job);
  if (!work.exists && !kind.threads_cooperate) return;
  const SegmentKind& shape = work.shape;
  const Segment& segment = job.segments[work.segment];
  const Token token = token_at(kind, job, work.token);
  const char* source = head_address(segment.source, token, work.head);
  const bool serves_many_tokens = kChunk * element_bytes(kind.dtype) == kVectorBytes;
  wait_for_previous_kernel(serves_many_tokens);

  // Load the token's indices.
  int64_t position = load_position(kind, job, token, 0);
  const int64_t slot = shape.cache.units ? load_index(head_address(job.slots, token, 0), kind.slot_bytes) : -1;
  const float output_scale = load_scale(shape.output, segment.output, work.head);
  const float cache_scale = load_scale(shape.cache, segment.cache, work.head);
  const Lookahead lookahead(kind, job, work);

  // A thread serves one unit, unless its head is too wide for the one warp that must hold it.
  float inverse_rms = 0.0f;
  uint32_t unit = work.unit;
  do {
    // Load the unit and its weights.
    const bool is_first_pass = !kind.takes_passes || unit == work.unit, rotates = unit < shape.rotating_units;
    const Places from = places_of(kind, shape, unit, kind.reads_interleaved);
    Unit<kChunk> bits = Unit<kChunk>::load(source, segment.source.channel, from, kind.dtype), weight_bits;
    if (shape.has_norm) {
      weight_bits = Unit<kChunk>::load(segment.weight.data, segment.weight.stride, from, shape.weight_dtype);
    }
    if (serves_many_tokens && !kind.norm_threads) use_after_earlier_loads(position, job.tokens);
    const bool is_bad = has_bad_position(kind, job, token, position);
    Angles<kChunk> angles;
    if (rotates && kind.loads_angles_first) angles.load(kind, job, shape, token, unit, position);
    if (kind.reorders_in_place && is_first_pass) warp_barrier();  // a thread writes channels that others read

    // Sum, normalise and rotate, in fp32.
    float values[2 * kChunk];
    bits.to_floats(kind.dtype, values);
    if (shape.summed_heads) sum_heads<kChunk>(kind, segment.source, work, token, from, values);
    if (kind.norm_threads && is_first_pass) {
      inverse_rms = find_inverse_rms<kChunk>(kind, segment, work, token, Unit<kChunk>::dot(values, values, from));
    }
    if (shape.has_norm) {
      float weights[2 * kChunk];
      weight_bits.to_floats(shape.weight_dtype, weights);
      const float offset = segment.weight_offset * inverse_rms;
#pragma unroll
      for (int i = 0; i < 2 * kChunk; ++i) values[i] *= fmaf(weights[i], inverse_rms, offset);
    }
    if (rotates) {
      if (!kind.loads_angles_first) angles.load(kind, job, shape, token, unit, position);
      angles.rotate(kind, is_bad, values);
    }
    if (rotates || shape.has_norm) bits = Unit<kChunk>::from_floats(kind.dtype, values);

    // Write the sinks. A token with a bad index stores nothing. Threads without work leave only here, because the
    // assembler would move the loads above behind an earlier exit, where they would wait for the norm.
    if (!work.exists || work.lane != 0) return;
    const Places to = places_of(kind, shape, unit, kind.writes_interleaved);
    if (unit < shape.output.units) {
      write(kind, shape.output, segment.output, token, work.head, to, bits, values, output_scale);
    }
    if (static_cast<uint64_t>(slot) < job.slot_count && !is_bad) {
      const Division page = divide(slot, job.page_size);
      write(kind, shape.cache, segment.cache, {page.quotient, page.remainder}, work.head, to, bits, values,
            cache_scale);
    }
    if (is_bad) job.faults->bad_position = 1;
    if (slot >= job.slot_count) job.faults->bad_slot = 1;
    unit += shape.threads_per_head;
  } while (kind.takes_passes && unit < shape.units);
  lookahead.prefetch_row(kind, job);
}

}  // namespace rope
