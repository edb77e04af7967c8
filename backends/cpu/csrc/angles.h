// A token's angles, read from a table or computed, and the rotation by them.
#pragma once

#include "even_odd.h"
#include "norm.h"
#include "positions.h"

namespace rope {

class Angles {
 public:
  Angles(const Kind& kind, const Job& job)
      : kind_(kind),
        job_(job),
        heads_(kind.has_angles_by_head ? kind.segments[0].heads : 1),
        by_pair_(heads_, kind.pairs),
        of_other_axis_(kind.position_axes > 1, kind.pairs),
        by_channel_(heads_, is_by_channel() ? 2 * kind.pairs : 0),
        reordered_(kind.reads_interleaved != kind.writes_interleaved, 2 * kind.pairs),
        even_odd_(suits_even_odd() ? 3 : 0, 2 * kind.pairs) {}

  void find(Token token) {
    const auto [position, is_backward] = load_distance(kind_, job_, token);
    find_at(token, position, kind_.has_angles_by_channel ? by_channel_ : by_pair_);
    for (uint32_t axis = 1; axis < kind_.position_axes; ++axis) take_axis(token, axis);
    if (kind_.is_shift && !kind_.computes_angles) drop_amplitude();
    if (kind_.has_angles_by_channel) {
      arrange_channels();
    } else if (kind_.writes_interleaved) {
      spread_over_channels();
    }
    if (kind_.negates_sin != is_backward) transpose();
  }

  // Rotates the channels from `offset` on, within the order that the job writes. Both are dense, in one float dtype.
  void rotate(const Heads& from, const Heads& to, uint32_t offset) const {
    with_float_dtype(from.dtype, [&](auto dtype) { rotate_heads<dtype, false>(from, to, offset, {}); });
  }

  // The same for whole heads, which are normalised on the way.
  void rotate(const Heads& from, const Heads& to, const NormFactors& factors) const {
    with_float_dtype(from.dtype, [&](auto dtype) { rotate_heads<dtype, true>(from, to, 0, factors); });
  }

  // From the order that the job reads to the one that it writes.
  void rotate(Values& values, uint32_t offset) {
    reorder(values, offset, kind_.writes_interleaved);
    rotate(values.heads(), values.heads(), offset);
  }

  void rotate_back(Values& values, uint32_t offset) {
    transpose();
    rotate(values.heads(), values.heads(), offset);
    transpose();
    reorder(values, offset, kind_.reads_interleaved);
  }

 private:
  struct Planes {
    Values cos, sin;

    Planes(uint32_t heads, uint32_t width) : cos(heads, width), sin(heads, width) {}
  };

  // If so, each channel becomes itself times its cos, plus its partner times its sin.
  bool is_by_channel() const { return kind_.writes_interleaved || kind_.has_angles_by_channel; }
  const Planes& planes() const { return is_by_channel() ? by_channel_ : by_pair_; }

  bool suits_even_odd() const {
    const uint32_t run = kind_.writes_interleaved ? 2 * kind_.pairs : kind_.pairs;
    return kind_.dtype == Dtype::kBFloat16 && heads_ == 1 && run % kEvenOddLanes == 0;
  }

  void find_at(Token token, uint32_t position, Planes& planes) const {
    const uint32_t pairs = kind_.pairs;
    if (!kind_.computes_angles) {
      planes.cos.read(row_of_plane(job_.cos, token, position), {0, planes.cos.width});
      planes.sin.read(row_of_plane(job_.sin, token, position), {0, planes.sin.width});
      return;
    }
    float* __restrict cos = planes.cos[0];
    float* __restrict sin = planes.sin[0];
    for (uint32_t pair = 0; pair < pairs; ++pair) {  // a loop of its own, as few processors vectorise 64-bit products
      const auto turns = [&](const Operand& row) { return load_unaligned<uint64_t>(row.data + pair * row.channel); };
      cos[pair] = __uint_as_float(phase_at(kind_, job_, position, turns(job_.cos), turns(job_.sin)));
    }
    for (size_t pair = 0; pair < pairs; ++pair) {
      cos_and_sin_of(__float_as_uint(cos[pair]), cos[pair], sin[pair]);
      cos[pair] *= job_.amplitude, sin[pair] *= job_.amplitude;
    }
  }

  Heads row_of_plane(const Operand& plane, Token token, uint32_t position) const {
    char* row = const_cast<char*>(row_address(kind_, plane, token, 0, row_of(job_, position)));
    return {row, kind_.table_dtype, heads_, plane.head, plane.channel};
  }

  void take_axis(Token token, uint32_t axis) {
    find_at(token, load_position(kind_, job_, token, axis), of_other_axis_);
    const char* mask = head_address(job_.axis_masks, {0, axis}, 0);
    for (uint32_t pair = 0; pair < kind_.pairs; ++pair) {
      if (!mask[pair * job_.axis_masks.channel]) continue;
      by_pair_.cos[0][pair] = of_other_axis_.cos[0][pair], by_pair_.sin[0][pair] = of_other_axis_.sin[0][pair];
    }
  }

  // A table's amplitude is its first cos.
  void drop_amplitude() {
    float amplitude = 1.0f;
    with_float_dtype(kind_.table_dtype, [&](auto dtype) { amplitude = load<1, dtype>(job_.cos.data, 0)[0]; });
    float *cos = by_pair_.cos[0], *sin = by_pair_.sin[0];
    for (size_t pair = 0, pairs = kind_.pairs; pair < pairs; ++pair) cos[pair] /= amplitude, sin[pair] /= amplitude;
  }

  void spread_over_channels() {
    const float *cos = by_pair_.cos[0], *sin = by_pair_.sin[0];
    float* __restrict own = by_channel_.cos[0];
    float* __restrict neighbours = by_channel_.sin[0];
    for (size_t pair = 0, pairs = size_t{heads_} * kind_.pairs; pair < pairs; ++pair) {
      own[2 * pair] = own[2 * pair + 1] = cos[pair];
      neighbours[2 * pair] = -sin[pair], neighbours[2 * pair + 1] = sin[pair];
    }
  }

  void arrange_channels() {
    if (kind_.negates_sin) {  // the columns lie in the order that the job reads
      reorder(by_channel_.cos, 0, kind_.writes_interleaved), reorder(by_channel_.sin, 0, kind_.writes_interleaved);
    }
    for_each_pair_of_sines([](float& first, float&) { first = -first; });
  }

  void transpose() {
    if (is_by_channel()) return for_each_pair_of_sines([](float& first, float& second) { std::swap(first, second); });
    float* sin = by_pair_.sin[0];
    for (size_t i = 0, count = size_t{heads_} * kind_.pairs; i < count; ++i) sin[i] = -sin[i];
  }

  template <typename Function>
  void for_each_pair_of_sines(Function function) {
    const size_t pairs = kind_.pairs;
    for (uint32_t head = 0; head < heads_; ++head) {
      float* sin = by_channel_.sin[head];
      if (kind_.writes_interleaved) {
        for (size_t pair = 0; pair < pairs; ++pair) function(sin[2 * pair], sin[2 * pair + 1]);
      } else {
        for (size_t pair = 0; pair < pairs; ++pair) function(sin[pair], sin[pairs + pair]);
      }
    }
  }

  void reorder(Values& values, uint32_t offset, bool to_interleaved) {
    if (kind_.reads_interleaved == kind_.writes_interleaved) return;
    const size_t pairs = kind_.pairs;
    for (uint32_t head = 0; head < values.count; ++head) {
      float* __restrict to = values[head] + offset;
      float* __restrict from = reordered_[0];
      std::copy_n(to, 2 * pairs, from);
      if (to_interleaved) {
        for (size_t pair = 0; pair < pairs; ++pair) to[2 * pair] = from[pair], to[2 * pair + 1] = from[pairs + pair];
      } else {
        for (size_t pair = 0; pair < pairs; ++pair) to[pair] = from[2 * pair], to[pairs + pair] = from[2 * pair + 1];
      }
    }
  }

  template <Dtype kDtype, bool kNormalizes>
  void rotate_heads(const Heads& from, const Heads& to, uint32_t offset, NormFactors factors) const {
    const float *cos = planes().cos[0], *sin = planes().sin[0];
    if constexpr (kDtype == Dtype::kBFloat16) {
      if (even_odd_.count && factors.head_stride == 0) {
        cos = in_even_odd_order(cos, planes().cos.width, even_odd_[0]);
        sin = in_even_odd_order(sin, planes().cos.width, even_odd_[1]);
        if (kNormalizes) factors.weights = in_even_odd_order(factors.weights, even_odd_.width, even_odd_[2]);
        return rotate_in_steps<kDtype, kNormalizes, kEvenOddLanes>(from, to, offset, cos, sin, factors);
      }
    }
    rotate_in_steps<kDtype, kNormalizes, kLanes>(from, to, offset, cos, sin, factors);
  }

  // The loop reads only locals, since for all that the compiler knows a store could change a member.
  // Each form rounds the partner's product, and fuses the channel's own, so that all give the same bits.
  template <Dtype kDtype, bool kNormalizes, int kStep>
  ROPE_DEVICE void rotate_in_steps(const Heads& from, const Heads& to, uint32_t offset, const float* cos,
                                   const float* sin, const NormFactors& factors) const {
    const size_t pairs = kind_.pairs, angles_stride = heads_ > 1 ? planes().cos.width : 0;
    const bool is_interleaved = kind_.writes_interleaved, by_channel = kind_.has_angles_by_channel;
    const char* source = from.data + offset * element_bytes(kDtype);
    char* sink = to.data + offset * element_bytes(kDtype);
    const int64_t source_stride = from.head_stride, sink_stride = to.head_stride, to_next_token = from.token_stride;
    for (uint32_t head = 0, heads = from.count; head < heads; ++head) {
      const float* weight = kNormalizes ? factors.weights + head * factors.head_stride : nullptr;
      const float inverse_std = kNormalizes ? factors.inverse_stds[head] : 1.0f;
      const auto value = [&](auto lanes, size_t i) ROPE_INLINED {
        __builtin_prefetch(source + i * element_bytes(kDtype) + to_next_token);  // the processor fetches it too late
        const auto own = load_channels<lanes, kDtype>(source, i);
        return kNormalizes ? own * (load_channels<lanes>(weight, i) * inverse_std) : own;
      };
      const auto store_by_channel = [&](auto lanes, size_t i, auto own, auto partner) ROPE_INLINED {
        store<lanes, kDtype>(sink, i,
                             multiply_add(own, load_channels<lanes>(cos, i), partner * load_channels<lanes>(sin, i)));
      };
      if (is_interleaved) {
        for_each_vector<2, kStep>(2 * pairs, [&](auto lanes, size_t i) ROPE_INLINED {
          const auto own = value(lanes, i);
          store_by_channel(lanes, i, own, partners(own));
        });
      } else if (by_channel) {
        for_each_vector<1, kStep>(pairs, [&](auto lanes, size_t i) ROPE_INLINED {
          const auto x = value(lanes, i), y = value(lanes, pairs + i);
          store_by_channel(lanes, i, x, y), store_by_channel(lanes, pairs + i, y, x);
        });
      } else {
        for_each_vector<1, kStep>(pairs, [&](auto lanes, size_t i) ROPE_INLINED {
          const auto x = value(lanes, i), y = value(lanes, pairs + i);
          const auto own_cos = load_channels<lanes>(cos, i), own_sin = load_channels<lanes>(sin, i);
          store<lanes, kDtype>(sink, i, multiply_add(x, own_cos, -(y * own_sin)));
          store<lanes, kDtype>(sink, pairs + i, multiply_add(y, own_cos, x * own_sin));
        });
      }
      source += source_stride, sink += sink_stride, cos += angles_stride, sin += angles_stride;
    }
  }

  const Kind& kind_;
  const Job& job_;
  const uint32_t heads_;
  Planes by_pair_, of_other_axis_, by_channel_;
  Values reordered_;
  Values even_odd_;  // room for the cos, the sin and the weights in that order, if they fill whole steps of it
};

}  // namespace rope
