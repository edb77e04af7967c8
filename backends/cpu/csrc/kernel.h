// The kernel behind every op, and every gradient but a norm's. Read `SegmentKernel::serve` first.
//
// A thread takes a run of tokens. Each step takes all of a token's heads, so the branches on `kind` cost little.
#pragma once

#include <optional>

#include "angles.h"
#include "formats.h"
#include "hadamard.h"
#include "indices.h"
#include "norm.h"

namespace rope {

class SegmentKernel {
 public:
  SegmentKernel(const Kind& kind, const Job& job, uint32_t index)
      : kind_(kind), job_(job), index_(index), shape_(kind.segments[index]), segment_(job.segments[index]) {}

  void serve(Token token, TokenSlots slots, Angles& angles) {
    // Find the source and the sinks. A gather has a dense sink in the cache's place.
    const bool is_gather = kind_.reads_cache && !kind_.slot_bytes;
    const bool has_output = shape_.output.units, has_cache = shape_.cache.units && (is_gather || slots.sink >= 0);
    if (!has_output && !has_cache) return;
    const LayerOffsets layer = kind_.reads_cache ? load_layer(kind_, job_, token, index_) : LayerOffsets{};
    if (has_output) output_.move_to(job_, token, 0, layer);
    if (has_cache) cache_.move_to(job_, token, slots.sink, layer);
    if (is_gather && slots.source < 0) return write_zeros();
    source_.move_to(job_, token, slots.source, layer);
    if (shape_.front_width) front_.data = head_address(segment_.second_input, token, 0);

    if (rotates_directly_ && shape_.norm.exists) factors_ = norm_.factors_of(source_.codes);
    if (!decoded_.is_empty()) compute_values(token, angles);

    // The output comes last, because it may be the source.
    if (has_cache) write(shape_.cache, cache_, shape_.is_in_place && kind_.reads_cache, angles);
    if (has_output) write(shape_.output, output_, shape_.is_in_place, angles);
  }

 private:
  // All the steps between the source's values and the sinks', in fp32.
  void compute_values(Token token, Angles& angles) {
    if (decoded_.begin < shape_.front_width) values_.read(front_, {0, shape_.front_width});
    const Span own{std::max(decoded_.begin, shape_.front_width), decoded_.end};
    source_.decode(shape_.summed_heads ? summands_ : values_, own);
    if (shape_.summed_heads) sum_heads();
    if (shape_.dithers) find_dithers();
    if (shape_.has_hadamard && kind_.hadamard_first) transform(values_, kind_.hadamard);
    if (shape_.norm.exists && !shape_.norm.after_rotation) norm_.apply(values_);
    if (shape_.rotary_width) angles.rotate(values_, shape_.rotary_offset);
    if (shape_.norm.after_rotation) norm_.apply(values_);
    if (shape_.has_factor) values_.multiply(factor_of(job_, token));
    if (shape_.has_hadamard && kind_.hadamard_last) transform(values_, kind_.hadamard);
  }

  // Channels that keep their values and their format are copied, unless the sink is the source.
  ROPE_DEVICE void write(const Format& format, const StoredHeads& sink, bool is_source, const Angles& angles) {
    if (converts(format)) return encode(sink, whole_);
    if (rotates_directly_ && shape_.norm.exists) {
      angles.rotate(source_.codes, sink.codes, factors_);
    } else if (rotates_directly_) {
      angles.rotate(source_.codes, sink.codes, shape_.rotary_offset);
    } else if (!changed_.is_empty()) {
      encode(sink, changed_);
    }
    if (is_source || changed_.size() == shape_.width) return;
    copy(front_, sink.codes, {0, shape_.front_width});
    copy(source_.codes, sink.codes, {shape_.front_width, changed_.begin});
    copy(source_.codes, sink.codes, {std::max(shape_.front_width, changed_.end), shape_.width});
    source_.copy_group_scales(sink, shape_.width);
  }

  void encode(const StoredHeads& sink, Span channels) {
    const float* dithers = shape_.dithers ? dithers_[0] : nullptr;
    sink.encode(values_, channels, codings_.min_scale, quotients_, kind_.is_shift ? &source_ : nullptr, dithers);
  }

  void find_dithers() {
    for (uint32_t head = 0; head < shape_.heads; ++head) {
      const float* rotating = values_[head] + shape_.rotary_offset;
      uint32_t sum = 0;
      for (size_t i = 0; i < shape_.rotary_width; ++i) sum += dither_term(rotating[i]);
      dithers_[0][head] = dither_of(sum);
    }
  }

  void write_zeros() {
    Values zeros(shape_.heads, shape_.width);
    std::fill(zeros[0], zeros[shape_.heads], 0.0f);
    zeros.write(cache_.codes, whole_);
  }

  // Whether a sink needs the values of all channels.
  bool converts(const Format& format) const {
    return format.units && (format.dtype != source_format_.dtype || (format.has_group_scales && shape_.finds_scales));
  }

  // Each changes whole heads, and only in `values_`.
  bool has_rarer_steps() const { return shape_.summed_heads || shape_.has_factor || shape_.has_hadamard; }

  Span find_changed() const {
    const bool rotates_nibbles = shape_.rotary_width && source_format_.dtype == Dtype::kE2M1;
    if (shape_.norm.exists || has_rarer_steps() || rotates_nibbles) return whole_;
    return {shape_.rotary_offset, shape_.rotary_offset + shape_.rotary_width};
  }

  Span find_decoded() const {
    if (converts(shape_.output) || converts(shape_.cache)) return whole_;
    return rotates_directly_ ? Span{} : changed_;
  }

  // The commonest work needs no values in between: it rotates dense heads, perhaps behind an RMSNorm, into
  // dense heads of their own dtype.
  bool can_rotate_directly() const {
    const auto is_plain = [&](const Format& format, const Operand& operand) {
      return !format.units || (!converts(format) && !format.has_runs && operand.channel == element_bytes(format.dtype));
    };
    const NormKind& norm = shape_.norm;
    const bool only_scales = !norm.centered && !norm.has_bias && !norm.after_rotation;
    return shape_.rotary_width && (!norm.exists || (only_scales && shape_.rotary_width == shape_.width)) &&
           !has_rarer_steps() && !shape_.dithers && kind_.reads_interleaved == kind_.writes_interleaved &&
           element_bytes(source_format_.dtype) > 1 && is_plain(source_format_, segment_.source) &&
           is_plain(shape_.output, segment_.output.operand) && is_plain(shape_.cache, segment_.cache.operand);
  }

  Format find_source_format() const {
    Format dense{};
    dense.dtype = kind_.dtype, dense.units = 1;
    return kind_.reads_cache ? shape_.source : dense;
  }

  // Pairwise, so that the error grows only with the logarithm of the count.
  void sum_heads() {
    for (uint32_t count = shape_.summed_heads; count > 1; count -= count / 2) {
      float* __restrict sums = summands_[0];
      const float* terms = summands_[count - count / 2];
      for (size_t i = 0, size = size_t{count / 2} * shape_.width; i < size; ++i) sums[i] += terms[i];
    }
    std::copy_n(summands_[0], shape_.width, values_[0]);
  }

  const Kind& kind_;
  const Job& job_;
  const uint32_t index_;
  const SegmentKind& shape_;
  const Segment& segment_;
  const SegmentCodings& codings_ = job_.codings[index_];
  const Format source_format_ = find_source_format();
  StoredHeads source_{source_format_,        std::max(shape_.summed_heads, shape_.heads),
                      segment_.source,       codings_.source,
                      codings_.source_scale, shape_.front_width};
  StoredHeads output_{shape_.output, shape_.heads, segment_.output.operand, codings_.output, segment_.output.scale};
  StoredHeads cache_{shape_.cache, shape_.heads, segment_.cache.operand, codings_.cache, segment_.cache.scale};
  Heads front_ = heads_of(segment_.second_input, {}, kind_.dtype, shape_.heads);
  const bool rotates_directly_ = can_rotate_directly();
  // The channels whose values change, and those that go through `values_`.
  const Span whole_{0, shape_.width}, changed_ = find_changed();
  const Span decoded_ = find_decoded();
  Values values_{decoded_.is_empty() ? 0 : shape_.heads, shape_.width};
  Values quotients_{output_.has_scales() || cache_.has_scales() ? values_.count : 0, shape_.width};
  Values summands_{shape_.summed_heads, shape_.width};
  Values dithers_{shape_.dithers, shape_.heads};
  Norm norm_{shape_, segment_};
  NormFactors factors_{};
};

inline void serve(const Kind& kind, const Job& job, const Indices& indices, uint32_t first_token, uint32_t end_token) {
  Angles angles(kind, job);
  std::optional<SegmentKernel> kernels[kMaxSegments];
  for (uint32_t i = 0; i < kind.segment_count; ++i) kernels[i].emplace(kind, job, i);
  for (uint32_t number = first_token; number < end_token; ++number) {
    const Token token = token_at(kind, job, number);
    if (kind.pairs) angles.find(token);
    for (uint32_t i = 0; i < kind.segment_count; ++i) kernels[i]->serve(token, indices.slots_of(number), angles);
  }
}

}  // namespace rope
