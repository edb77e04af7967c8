// A token's positions. A float position travels as its bits.
#pragma once

#include "tokens.h"

namespace rope {

ROPE_DEVICE int64_t load_position(const Kind& kind, const Job& job, Token token, uint32_t axis) {
  if (kind.position_bytes == 0) return job.first_position + token.sequence;
  return load_index(head_address(job.positions, token, axis), kind.position_bytes);
}

// A position, or a shift without its sign.
struct Distance {
  int64_t value;
  bool is_backward;
};

ROPE_DEVICE Distance load_distance(const Kind& kind, const Job& job, Token token) {
  const bool has_one_shift = kind.is_shift && !kind.position_bytes;
  const int64_t given = has_one_shift ? static_cast<int32_t>(job.first_position) : load_position(kind, job, token, 0);
  const bool is_backward = kind.is_shift && given < 0;
  return {is_backward ? static_cast<int64_t>(0 - static_cast<uint64_t>(given)) : given, is_backward};
}

// -1 is padding. A float has no padding, and need only be finite.
ROPE_DEVICE bool is_bad_position(const Kind& kind, const Job& job, int64_t position) {
  if (kind.has_float_positions) return (position & 0x7f800000) == 0x7f800000;
  return static_cast<uint64_t>(position) + 1 > job.table_rows;
}

// The host has checked positions that are no tensor.
ROPE_DEVICE bool has_bad_position(const Kind& kind, const Job& job, Token token, int64_t first_axis) {
  if (kind.position_bytes == 0) return false;
  bool is_bad = is_bad_position(kind, job, first_axis);
  for (uint32_t axis = 1; axis < kind.position_axes; ++axis) {
    is_bad |= is_bad_position(kind, job, load_position(kind, job, token, axis));
  }
  return is_bad;
}

// Padding and bad positions take row 0.
ROPE_DEVICE uint32_t row_of(const Job& job, uint32_t position) { return position < job.table_rows ? position : 0; }

ROPE_DEVICE const char* row_address(const Kind& kind, const Operand& plane, Token token, uint32_t head, uint32_t row) {
  return head_address(plane, {kind.position_bytes ? 0 : token.batch, row}, kind.has_angles_by_head ? head : 0);
}

// A pair's angle in 2^-32 turns, from its entries in the two rows of `ComputedAngles.turns` in job.py. The products
// overflow, which drops whole turns and nothing else.
ROPE_DEVICE int32_t phase_at(const Kind& kind, const Job& job, uint32_t position, uint64_t fraction,
                             uint64_t twice_whole) {
  if (!kind.has_float_positions) return row_of(job, position) * fraction >> 32;
  const float value = fminf(fmaxf(__uint_as_float(position), -0x1p62f), 0x1p62f), rounded = rintf(value);
  const int64_t whole = rounded, rest = (value - rounded) * 0x1p63f;
  const uint32_t of_both_fractions = (rest >> 32) * static_cast<int32_t>(fraction >> 32) >> 31;
  return ((whole * fraction + rest * twice_whole) >> 32) + of_both_fractions;
}

}  // namespace rope
