// A token's positions, the angles of one unit's pairs, and the rotation by them.
#pragma once

#include "unit.cuh"
#include "work.cuh"

namespace rope {

ROPE_DEVICE int64_t load_position(const Kind& kind, const Job& job, Token token, uint32_t axis) {
  if (kind.position_bytes == 0) return job.first_position + token.sequence;
  return load_index(head_address(job.positions, token, axis), kind.position_bytes);
}

// -1 is padding. The host has checked positions that are no tensor.
ROPE_DEVICE bool has_bad_position(const Kind& kind, const Job& job, Token token, int64_t first_axis) {
  if (kind.position_bytes == 0) return false;
  bool is_bad = static_cast<uint64_t>(first_axis) + 1 > job.table_rows;
  for (uint32_t axis = 1; axis < kind.position_axes; ++axis) {
    is_bad |= static_cast<uint64_t>(load_position(kind, job, token, axis)) + 1 > job.table_rows;
  }
  return is_bad;
}

// Padding and bad positions read row 0.
ROPE_DEVICE const char* row_address(const Kind& kind, const Job& job, const Operand& plane, Token token,
                                    uint32_t position) {
  return head_address(plane, {kind.position_bytes ? 0 : token.batch, position < job.table_rows ? position : 0}, 0);
}

template <int kChunk>
struct Angles {
  float cos[kChunk], sin[kChunk];

  // `position` is the first axis's.
  ROPE_DEVICE void load(const Kind& kind, const Job& job, const SegmentKind& shape, Token token, uint32_t unit,
                        uint32_t position) {
    load_row(kind, job, shape, token, unit, position);
    for (uint32_t axis = 1; axis < kind.position_axes; ++axis) {
      Angles other;
      other.load_row(kind, job, shape, token, unit, load_position(kind, job, token, axis));
      bool reads_axis[kChunk];
      load_mask(kind, shape, head_address(job.axis_masks, {0, axis}, 0), job.axis_masks.channel, unit, reads_axis);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        cos[i] = reads_axis[i] ? other.cos[i] : cos[i];
        sin[i] = reads_axis[i] ? other.sin[i] : sin[i];
      }
    }
  }

  // A bad position makes every rotated channel NaN.
  ROPE_DEVICE void rotate(const Kind& kind, bool is_bad, float* values) const {
    const float sin_factor = is_bad ? __uint_as_float(0x7fffffffu) : kind.negates_sin ? -1.0f : 1.0f;
    float firsts[kChunk], seconds[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const float x = kind.reads_interleaved ? values[2 * i] : values[i];
      const float y = kind.reads_interleaved ? values[2 * i + 1] : values[kChunk + i];
      const float signed_sin = sin[i] * sin_factor;
      firsts[i] = x * cos[i] - y * signed_sin;
      seconds[i] = x * signed_sin + y * cos[i];
    }
#pragma unroll
    for (int i = 0; i < 2 * kChunk; ++i) {
      const float interleaved = i % 2 ? seconds[i / 2] : firsts[i / 2];
      values[i] = kind.writes_interleaved ? interleaved : i < kChunk ? firsts[i % kChunk] : seconds[i % kChunk];
    }
  }

 private:
  // With pairs within chunks, the unit's pairs are two runs of this many, one for each chunk.
  static constexpr int kHalf = (kChunk + 1) / 2;

  ROPE_DEVICE void load_row(const Kind& kind, const Job& job, const SegmentKind& shape, Token token, uint32_t unit,
                            uint32_t position) {
    load_plane(kind, shape, row_address(kind, job, job.cos, token, position), job.cos.channel, unit, cos);
    load_plane(kind, shape, row_address(kind, job, job.sin, token, position), job.sin.channel, unit, sin);
  }

  ROPE_DEVICE static void load_plane(const Kind& kind, const SegmentKind& shape, const char* row, int64_t stride,
                                     uint32_t unit, float* values) {
    const Dtype dtype = kind.table_dtype;
    if constexpr (kChunk > 2) {
      if (kind.has_pairs_within_chunks) {
        return Unit<kHalf>::load(row, stride, {unit, unit + shape.rotating_units}, dtype).to_floats(dtype, values);
      }
    }
    Chunk<kChunk> chunk;
    chunk.load(row + Unit<kChunk>::offset(unit, stride, dtype), dtype);
    chunk.to_floats(dtype, values);
  }

  ROPE_DEVICE static void load_mask(const Kind& kind, const SegmentKind& shape, const char* row, int64_t stride,
                                    uint32_t unit, bool* is_set) {
    const uint32_t first = kind.has_pairs_within_chunks ? unit * kHalf : unit * kChunk;
    const uint32_t second = first + (kind.has_pairs_within_chunks ? shape.rotating_units * kHalf : kChunk / 2);
    uint32_t halves[2];
    load_words<kHalf>(row + first * (kChunk == 1 ? stride : 1), halves);
    if constexpr (kChunk > 1) load_words<kHalf>(row + second, halves + 1);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) is_set[i] = halves[i / kHalf] & 0xffu << i % kHalf * 8;
  }
};

}  // namespace rope
