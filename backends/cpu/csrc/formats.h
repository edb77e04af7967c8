// A token's heads in a tensor of any format, and the way between their codes and their values.
#pragma once

#include "heads.h"
#include "shifts.h"
#include "slots.h"

namespace rope {

class StoredHeads {
 public:
  Heads codes;

  // `first_channel` is the place of the tensor's first channel in a head that has others in front.
  StoredHeads(const Format& format, uint32_t count, const Operand& operand, const Coding& coding, const Vector& scale,
              uint32_t first_channel = 0)
      : codes(heads_of(operand, {}, format.dtype, count)),
        format_(format),
        operand_(operand),
        scales_operand_(coding.group_scales),
        scale_(scale),
        first_byte_(first_channel * operand.channel),
        group_scales_(heads_of(scales_operand_, {}, format.scales_dtype, count)) {
    if (format.has_runs) codes.run_elements = codes.elements(format.run_width), codes.run_stride = coding.run;
  }

  // A tensor that is addressed by slot takes the slot, in the given layer, and any other the token.
  ROPE_DEVICE void move_to(const Job& job, Token token, int32_t slot, const LayerOffsets& layer) {
    if (format_.is_by_slot) token = page_and_row(job, slot);
    codes.data = head_address(operand_, token, 0) + (format_.is_by_slot ? layer.codes : 0) - first_byte_;
    scale_offset_ = layer.scale;
    if (!format_.has_group_scales) return;
    group_scales_.data = head_address(scales_operand_, token, 0) + (format_.is_by_slot ? layer.group_scales : 0);
  }

  void copy_group_scales(const StoredHeads& to, uint32_t width) const {
    if (format_.has_group_scales) copy(group_scales_, to.group_scales_, {0, width / format_.group_width});
  }

  // With group scales, this and `encode` take whole heads.
  void decode(Values& values, Span channels) const {
    values.read(codes, channels);
    for_each_group(channels, [&](uint32_t head, Span group, float factor, const char* group_scale) {
      if (group_scale != nullptr) factor = divisor_of(format_, scale_bits(group_scale), factor);
      float* own = values[head] + group.begin;
      for (size_t i = 0; i < group.size(); ++i) own[i] *= factor;
    });
  }

  // Only a format with scales needs `quotients`. A shift gives its source, and may give a dither for each head.
  void encode(Values& values, Span channels, float min_scale, Values& quotients, const StoredHeads* unshifted,
              const float* dithers) const {
    for_each_group(channels, [&](uint32_t head, Span group, float divisor, char* group_scale) {
      const float* own = values[head] + group.begin;
      if (group_scale != nullptr) {
        const float most = amax(own, group.size());
        const uint32_t bits = unshifted ? unshifted->shifted_scale(head, group, most, min_scale, divisor)
                                        : group_scale_for(format_, most, min_scale, divisor);
        has_wide_scales() ? void(std::memcpy(group_scale, &bits, sizeof bits)) : void(*group_scale = bits);
        divisor = divisor_of(format_, bits, divisor);
      }
      float* quotient = quotients[head] + group.begin;
      const bool is_zero = group_scale != nullptr && divisor == 0.0f;
      for (size_t i = 0; i < group.size(); ++i) quotient[i] = is_zero ? 0.0f : own[i] / divisor;
    });
    Values& results = has_scales() ? quotients : values;
    if (dithers != nullptr) dither(results, channels, dithers);
    results.write(codes, channels);
  }

  bool has_scales() const { return format_.has_scale || format_.has_group_scales; }

 private:
  bool has_wide_scales() const { return format_.scales_dtype == Dtype::kFloat32; }

  uint32_t scale_bits(const char* group_scale) const {
    return has_wide_scales() ? load_unaligned<uint32_t>(group_scale) : *group_scale & 255;
  }

  uint32_t shifted_scale(uint32_t head, Span group, float amax, float min_scale, float scale) const {
    const uint32_t earlier = scale_bits(group_scales_.at(head, group.begin / format_.group_width));
    return shifted_group_scale(format_, earlier, amax, min_scale, scale);
  }

  void dither(Values& values, Span channels, const float* dithers) const {
    // fnuz has e4m3's steps.
    const Dtype steps = format_.dtype == Dtype::kE4M3Fnuz ? Dtype::kE4M3 : format_.dtype;
    with_constant<Dtype::kBFloat16, Dtype::kFloat16, Dtype::kE4M3, Dtype::kInt8>(steps, [&](auto dtype) {
      for (uint32_t head = 0; head < codes.count; ++head) {
        float *own = values[head], amount = dithers[head];
        for (int32_t i = channels.begin, end = channels.end; i < end; ++i) {
          own[i] = dithered(own[i], dither_at(i, amount), dtype);
        }
      }
    });
  }

  // NaN aside.
  static float amax(const float* values, size_t count) {
    const auto larger = [](auto most, auto other) ROPE_INLINED { return other > most ? other : most; };
    const auto take = [&](auto lanes, size_t i, auto most) ROPE_INLINED {
      return larger(most, Floats<lanes>(Words<lanes>(load<lanes>(values, i)) & 0x7fffffff));
    };
    return reduce(count, take, larger);
  }

  // Calls `function(head, channels, the head's scale, the group's scale or null)` for the channels of each scale.
  template <typename Function>
  void for_each_group(Span channels, Function function) const {
    if (!has_scales()) return;
    const uint32_t width = format_.has_group_scales ? format_.group_width : channels.size();
    for (uint32_t head = 0; head < codes.count; ++head) {
      const float scale = load_scale(format_, scale_, head, scale_offset_);
      for (uint32_t group = 0, begin = channels.begin; begin < channels.end; ++group, begin += width) {
        function(head, {begin, begin + width}, scale,
                 format_.has_group_scales ? group_scales_.at(head, group) : nullptr);
      }
    }
  }

  const Format format_;
  const Operand operand_, scales_operand_;
  const Vector scale_;
  const int64_t first_byte_;
  int64_t scale_offset_ = 0;
  Heads group_scales_;
};

}  // namespace rope
