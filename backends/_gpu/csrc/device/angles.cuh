// The angles of one unit's pairs, read from a table or computed, and the rotation by them.
#pragma once

#include "positions.h"
#include "unit.cuh"

namespace rope {

// `phase` counts 2^-32 turns. The error is below 2^-22, which the chips' own instructions do not reach. Taking those
// for 16-bit results alone would make a token's bits depend on the call's other sinks.
ROPE_DEVICE void cos_and_sin_of(uint32_t phase, float& cos, float& sin) {
  // A half turn changes both signs, and leaves x half turns, within a half of 0.
  const uint32_t sign = (phase + 0x40000000u) & 0x80000000u;
  const float x = static_cast<int32_t>(phase << 1) * 0x1p-32f, square = x * x;
  const auto polynomial = [&](float c0, float c1, float c2, float c3, float c4) {
    return fmaf(fmaf(fmaf(fmaf(c4, square, c3), square, c2), square, c1), square, c0);
  };
  const auto with_sign = [&](float value) { return __uint_as_float(__float_as_uint(value) ^ sign); };
  cos = with_sign(polynomial(1.0f, -4.93479538f, 4.05845118f, -1.33209383f, 0.220080644f));
  sin = with_sign(x) * polynomial(3.1415925f, -5.16770697f, 2.55003142f, -0.59804517f, 0.077220127f);
}

template <int kChunk>
struct Angles {
  float cos[kChunk], sin[kChunk];
  float second_cos[kChunk] = {}, second_sin[kChunk] = {};  // of a pair's second channel, if that has its own

  // `position` is the first axis's.
  ROPE_DEVICE void find(const Kind& kind, const Job& job, Token token, Item item, uint32_t position) {
    if (kind.computes_angles) return compute(kind, job, token, item.unit, position);
    if (kind.has_angles_by_channel) {
      load_both(kind, job.cos, row_address(kind, job.cos, token, item.head, position), item.unit, cos, second_cos);
      load_both(kind, job.sin, row_address(kind, job.sin, token, item.head, position), item.unit, sin, second_sin);
      return;
    }
    if constexpr (kChunk == 1) {
      uint32_t own[1];
      find_positions(kind, job, token, item.unit, position, own);
      return load_row(kind, job, token, item, own[0]);
    }
    load_row(kind, job, token, item, position);
    for (uint32_t axis = 1; axis < kind.position_axes; ++axis) {
      Angles other;
      other.load_row(kind, job, token, item, load_position(kind, job, token, axis));
      bool reads_axis[kChunk];
      load_mask(kind, job, axis, item.unit, reads_axis);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        cos[i] = choose(reads_axis[i], other.cos[i], cos[i]);
        sin[i] = choose(reads_axis[i], other.sin[i], sin[i]);
      }
    }
  }

  ROPE_DEVICE static void load_plane(const Kind& kind, const char* row, int64_t stride, Dtype dtype, uint32_t unit,
                                     float* values) {
    if constexpr (kChunk > 2) {
      if (kind.has_pairs_within_chunks) {
        return Unit<kHalf>::load(row, stride, halves_of(kind, unit), dtype).to_floats(dtype, values);
      }
    }
    Chunk<kChunk> chunk;
    chunk.load(row + Unit<kChunk>::offset(unit, stride, dtype), dtype);
    chunk.to_floats(dtype, values);
  }

  // A bad position makes every rotated channel NaN.
  ROPE_DEVICE void rotate(const Kind& kind, bool is_bad, float* values, bool transposed = false) const {
    const bool reads_interleaved = transposed ? kind.writes_interleaved : kind.reads_interleaved;
    const bool writes_interleaved = transposed ? kind.reads_interleaved : kind.writes_interleaved;
    const bool by_channel = kind.has_angles_by_channel, turns_back = kind.negates_sin != transposed;
    const float sin_factor = is_bad ? __uint_as_float(kNanBits) : turns_back ? -1.0f : 1.0f;
    float firsts[kChunk], seconds[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const float x = choose(reads_interleaved, values[2 * i], values[i]);
      const float y = choose(reads_interleaved, values[2 * i + 1], values[kChunk + i]);
      const float sin_of_first = choose(by_channel && turns_back, second_sin[i], sin[i]) * sin_factor;
      const float sin_of_second = choose(by_channel && !turns_back, second_sin[i], sin[i]) * sin_factor;
      firsts[i] = fmaf(x, cos[i], -(y * sin_of_first));
      seconds[i] = fmaf(y, choose(by_channel, second_cos[i], cos[i]), x * sin_of_second);
    }
#pragma unroll
    for (int i = 0; i < 2 * kChunk; ++i) {
      const float interleaved = i % 2 ? seconds[i / 2] : firsts[i / 2];
      values[i] = choose(writes_interleaved, interleaved, i < kChunk ? firsts[i % kChunk] : seconds[i % kChunk]);
    }
  }

 private:
  // The unit's pairs are two runs of this many. With pairs within chunks, each chunk has its own run.
  static constexpr int kHalf = (kChunk + 1) / 2;

  ROPE_DEVICE static Places halves_of(const Kind& kind, uint32_t unit) {
    if (kChunk == 1) return {unit, unit};
    return kind.has_pairs_within_chunks ? Places{unit, unit + kind.pairs / kChunk} : Places{2 * unit, 2 * unit + 1};
  }

  // Loads an entry of `kBytes` for each pair. Each run starts a new word.
  template <int kBytes>
  ROPE_DEVICE static void load_entries(const Kind& kind, const char* row, int64_t stride, uint32_t unit,
                                       uint32_t* words) {
    const Places halves = halves_of(kind, unit);
    load_words<kHalf * kBytes>(row + halves.first * (kChunk == 1 ? stride : kHalf * kBytes), words);
    if constexpr (kChunk > 1) {
      load_words<kHalf * kBytes>(row + halves.second * kHalf * kBytes, words + (kHalf * kBytes + 3) / 4);
    }
  }

  ROPE_DEVICE void load_row(const Kind& kind, const Job& job, Token token, Item item, uint32_t position) {
    const uint32_t row = row_of(job, position);
    const Dtype dtype = kind.table_dtype;
    load_plane(kind, row_address(kind, job.cos, token, item.head, row), job.cos.channel, dtype, item.unit, cos);
    load_plane(kind, row_address(kind, job.sin, token, item.head, row), job.sin.channel, dtype, item.unit, sin);
  }

  // From a row with a column for each channel.
  ROPE_DEVICE static void load_both(const Kind& kind, const Operand& plane, const char* row, uint32_t unit,
                                    float* firsts, float* seconds) {
    const bool interleaved = kind.negates_sin ? kind.reads_interleaved : kind.writes_interleaved;
    const bool are_adjacent = interleaved && (kChunk == 1 || !kind.has_pairs_within_chunks);
    const Places places = are_adjacent ? Places{2 * unit, 2 * unit + 1} : Places{unit, unit + kind.pairs / kChunk};
    float values[2 * kChunk];
    Unit<kChunk>::load(row, plane.channel, places, kind.table_dtype).to_floats(kind.table_dtype, values);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      firsts[i] = choose(interleaved, values[2 * i], values[i]);
      seconds[i] = choose(interleaved, values[2 * i + 1], values[kChunk + i]);
    }
  }

  ROPE_DEVICE static void load_mask(const Kind& kind, const Job& job, uint32_t axis, uint32_t unit, bool* is_set) {
    uint32_t halves[2];
    load_entries<1>(kind, head_address(job.axis_masks, {0, axis}, 0), job.axis_masks.channel, unit, halves);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) is_set[i] = halves[i / kHalf] & 0xffu << i % kHalf * 8;
  }

  // Each pair's position, on its own axis.
  ROPE_DEVICE static void find_positions(const Kind& kind, const Job& job, Token token, uint32_t unit,
                                         uint32_t first_axis, uint32_t* positions) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) positions[i] = first_axis;
    for (uint32_t axis = 1; axis < kind.position_axes; ++axis) {
      const uint32_t other = load_position(kind, job, token, axis);
      bool reads_axis[kChunk];
      load_mask(kind, job, axis, unit, reads_axis);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) positions[i] = choose(reads_axis[i], other, positions[i]);
    }
  }

  ROPE_DEVICE void compute(const Kind& kind, const Job& job, Token token, uint32_t unit, uint32_t position) {
    uint32_t fractions[2 * kChunk], wholes[2 * kChunk] = {}, positions[kChunk];
    load_entries<8>(kind, job.cos.data, job.cos.channel, unit, fractions);
    if (kind.has_float_positions) load_entries<8>(kind, job.sin.data, job.sin.channel, unit, wholes);
    find_positions(kind, job, token, unit, position, positions);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const uint64_t fraction = uint64_t{fractions[2 * i + 1]} << 32 | fractions[2 * i];
      const uint64_t twice_whole = uint64_t{wholes[2 * i + 1]} << 32 | wholes[2 * i];
      cos_and_sin_of(phase_at(kind, job, positions[i], fraction, twice_whole), cos[i], sin[i]);
      if (kind.has_amplitude) cos[i] *= job.amplitude, sin[i] *= job.amplitude;
    }
  }
};

// Where a block serves one token, one thread finds each pair's angle for all. A barrier must follow `publish`.
// With angles by channel, those of the pairs' second channels follow those of the first.
struct alignas(kVectorBytes) SharedAngles {
  float cos[kMaxBlockThreads], sin[kMaxBlockThreads];

  ROPE_DEVICE static Angles<1> find_own(const Kind& kind, const Job& job, Token token, uint32_t position,
                                        bool is_needed) {
    Angles<1> own{};
    if (kind.shares_angles && is_needed && threadIdx.x < kind.pairs)
      own.find(kind, job, token, {0, threadIdx.x}, position);
    return own;
  }

  ROPE_DEVICE void publish(const Kind& kind, const Angles<1>& own) {
    const uint32_t first = threadIdx.x, second = kind.pairs + first;
    if (first >= kind.pairs) return;
    cos[first] = own.cos[0], sin[first] = own.sin[0];
    if (kind.has_angles_by_channel) cos[second] = own.second_cos[0], sin[second] = own.second_sin[0];
  }

  template <int kChunk>
  ROPE_DEVICE void read(const Kind& kind, uint32_t unit, Angles<kChunk>& angles) const {
    const auto load = [&](const float* plane, float* values) {
      angles.load_plane(kind, reinterpret_cast<const char*>(plane), sizeof(float), Dtype::kFloat32, unit, values);
    };
    load(cos, angles.cos), load(sin, angles.sin);
    if (kind.has_angles_by_channel)
      load(cos + kind.pairs, angles.second_cos), load(sin + kind.pairs, angles.second_sin);
  }
};

}  // namespace rope
