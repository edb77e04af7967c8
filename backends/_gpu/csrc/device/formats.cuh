// A unit in a tensor of any format: where its codes and scales lie, and the way between them and its values.
#pragma once

#include "shifts.h"
#include "unit.cuh"

namespace rope {

// Divides by two multiplications, with the reciprocal in two parts. The error before the one rounding
// is 2^-43, so a quotient that lies on a tie between two codes is exact. With one part it would not be.
struct Reciprocal {
  float high, low;

  ROPE_DEVICE explicit Reciprocal(float divisor) {
    const float estimate = __fdividef(1.0f, divisor);
    high = estimate * (1.0f - 1.0f / (1 << 20));  // too small, so that the parts have one sign and keep an infinity
    const float shortfall = fmaf(-high, divisor, 1.0f);
    low = shortfall == shortfall ? shortfall * estimate : estimate;
  }

  ROPE_DEVICE float times(float value) const { return fmaf(value, high, value * low); }
};

// For groups whose chunks lie in neighbouring threads. A group that is the whole head has both chunks of each.
ROPE_DEVICE ByChunk<float> amax_by_shuffles(const Kind& kind, const SegmentKind& shape, ByChunk<float> amax) {
  const bool is_whole_head = shape.group_width == shape.width;
  if (is_whole_head) amax.first = fmaxf(amax.first, amax.second);
#pragma unroll
  for (uint32_t distance = 1; distance < kWarpLanes; distance *= 2) {
    if (distance >= kind.group_lanes) break;
    const float first = shuffled(amax.first, distance);
    const float second = kind.has_split_heads ? shuffled(amax.second, distance) : 0.0f;
    if (distance < shape.group_lanes) amax = {fmaxf(amax.first, first), fmaxf(amax.second, second)};
  }
  return {amax.first, is_whole_head ? amax.first : amax.second};
}

// For groups of any shape, such as those that span the edge of a partial rotation.
ROPE_DEVICE ByChunk<float> amax_in_shared_memory(const Kind& kind, const Work& work, Item item, Places places,
                                                 ByChunk<float> own) {
  __shared__ float of_chunks[2 * kMaxBlockThreads];
  const bool takes_part = work.exists && work.shape.finds_scales;
  const uint32_t head_start = 2 * (threadIdx.x - item.unit), group_chunks = work.shape.group_width / kind.chunk;
  if (takes_part) of_chunks[head_start + places.first] = own.first, of_chunks[head_start + places.second] = own.second;
  team_barrier(kind.scale_threads);
  if (!takes_part) return {};
  const auto of_group = [&](uint32_t place) {
    const float* group = of_chunks + head_start + place / group_chunks * group_chunks;
    float amax = 0.0f;
    for (uint32_t chunk = 0; chunk < group_chunks; ++chunk) amax = fmaxf(amax, group[chunk]);
    return amax;
  };
  return {of_group(places.first), of_group(places.second)};
}

// The largest magnitude, NaN aside, in the group of each chunk. Every thread must call it, and none returns before
// the others of its groups have read their source.
template <int kChunk>
ROPE_DEVICE ByChunk<float> find_amax(const Kind& kind, const Work& work, Item item, Places places,
                                     const float* values) {
  ByChunk<float> own{};
#pragma unroll
  for (int i = 0; i < kChunk; ++i)
    own = {fmaxf(own.first, fabsf(values[i])), fmaxf(own.second, fabsf(values[kChunk + i]))};
  if (kind.group_lanes) return amax_by_shuffles(kind, work.shape, work.exists ? own : ByChunk<float>{});
  return amax_in_shared_memory(kind, work, item, places, own);
}

template <int kChunk>
ROPE_DEVICE Unit<kChunk> encode(const Format& format, const float* values, ByChunk<float> divisors) {
  const Reciprocal first(divisors.first), second(divisors.second);
  const bool may_be_zero = format.has_group_scales && format.scales_dtype == Dtype::kE4M3;
  float scaled[2 * kChunk];
#pragma unroll
  for (int i = 0; i < 2 * kChunk; ++i) {
    const float quotient = i < kChunk ? first.times(values[i]) : second.times(values[i]);
    scaled[i] = format.has_scale || format.has_group_scales ? quotient : values[i];
    if (may_be_zero && (i < kChunk ? divisors.first : divisors.second) == 0.0f) scaled[i] = 0.0f;
  }
  return Unit<kChunk>::from_floats(format.dtype, scaled);
}

// Another thread may write the byte's other half at the same time.
ROPE_DEVICE void store_nibble(char* byte, bool is_high, uint32_t code) {
  const uint32_t within_word = reinterpret_cast<uint64_t>(byte) % 4, shift = 8 * within_word + 4 * is_high;
  uint32_t* word = reinterpret_cast<uint32_t*>(byte - within_word);
  uint32_t seen = 0, expected;
  do {
    expected = seen;
    seen = atomicCAS(word, expected, (expected & ~(0xfu << shift)) | (code & 0xf) << shift);
  } while (seen != expected);
}

template <int kChunk>
class StoredUnit {
 public:
  // `token` is a page and a row, if the tensor is addressed by slot.
  ROPE_DEVICE StoredUnit(const Format& format, const Operand& operand, const Coding& coding, Token token, uint32_t head,
                         Places places, LayerOffsets layer = {})
      : format_(format), places_(places) {
    char* codes = head_address(operand, token, head) + layer.codes;
    char* scales = head_address(coding.group_scales, token, head) + layer.group_scales;
    const auto codes_at = [&](uint32_t place) {
      if (!format.has_runs) return codes + Unit<kChunk>::offset(place, operand.channel, format.dtype);
      const uint32_t chunks = format.run_width / kChunk;
      return codes + place / chunks * coding.run + Unit<kChunk>::offset(place % chunks, operand.channel, format.dtype);
    };
    const auto scale_at = [&](uint32_t place) {
      return format.has_one_group ? scales : scales + place * kChunk / format.group_width * coding.group_scales.channel;
    };
    codes_ = {codes_at(places.first), codes_at(places.second)};
    scales_ = {scale_at(places.first), scale_at(places.second)};
  }

  // A result that takes its source's place.
  ROPE_DEVICE StoredUnit(const Format& format, Addresses source, Places places)
      : format_(format), places_(places), codes_(source), scales_{} {}

  // The same unit, this many heads further on.
  ROPE_DEVICE StoredUnit after(uint32_t heads, const Operand& operand, const Coding& coding) const {
    StoredUnit later = *this;
    later.codes_ = {codes_.first + heads * operand.head, codes_.second + heads * operand.head};
    later.scales_ = {scales_.first + heads * coding.group_scales.head,
                     scales_.second + heads * coding.group_scales.head};
    return later;
  }

  ROPE_DEVICE uint64_t digest() const { return codes_.digest(); }

  // Two neighbouring units share both sectors, so each prefetches one.
  ROPE_DEVICE void prefetch_codes() const { prefetch(places_.first % 2 ? codes_.second : codes_.first); }

  ROPE_DEVICE Unit<kChunk> load() const {
    Unit<kChunk> bits;
    bits.first.load_any(codes_.first, format_.dtype);
    bits.second.load_any(codes_.second, format_.dtype);
    if (has_nibbles()) bits.first.words[0] >>= places_.first % 2 * 4, bits.second.words[0] >>= places_.second % 2 * 4;
    return bits;
  }

  ROPE_DEVICE void store(const Unit<kChunk>& bits) const {
    if (!has_nibbles()) return bits.store(codes_, format_.dtype);
    store_nibble(codes_.first, places_.first % 2, bits.first.words[0]);
    store_nibble(codes_.second, places_.second % 2, bits.second.words[0]);
  }

  ROPE_DEVICE ByChunk<uint32_t> load_group_scales() const {
    if (!format_.has_group_scales) return {};
    const auto load = [&](const char* address) -> uint32_t {
      return has_wide_scales() ? *reinterpret_cast<const uint32_t*>(address)
                               : *reinterpret_cast<const uint8_t*>(address);
    };
    return {load(scales_.first), load(scales_.second)};
  }

  // A group's first chunk stores its scale. A head's first chunk is always the first of its unit.
  ROPE_DEVICE void store_group_scales(ByChunk<uint32_t> bits) const {
    const auto store = [&](char* address, uint32_t place, uint32_t scale) {
      if (!format_.has_group_scales || place * kChunk % format_.group_width) return;
      has_wide_scales() ? store_words<4>(address, &scale) : store_words<1>(address, &scale);
    };
    store(scales_.first, places_.first, bits.first);
    if (!format_.has_one_group) store(scales_.second, places_.second, bits.second);
  }

  // Returns what the values are still to be multiplied by. A shift leaves a head's one scale out, as it would divide by
  // it again.
  ROPE_DEVICE float decode(const Unit<kChunk>& bits, ByChunk<uint32_t> group_scales, float scale, bool is_shift,
                           float* values) const {
    bits.first.any_to_floats(format_.dtype, values);
    bits.second.any_to_floats(format_.dtype, values + kChunk);
    const ByChunk<float> factors = divisors(group_scales, scale);
    const bool is_left_out =
        format_.has_group_scales ? is_shift && format_.has_one_group : is_shift || !format_.has_scale;
    if (is_left_out) return factors.first;
#pragma unroll
    for (int i = 0; i < 2 * kChunk; ++i) values[i] *= i < kChunk ? factors.first : factors.second;
    return 1.0f;
  }

  // `amax` and `min_scale` matter only with group scales.
  ROPE_DEVICE void store_values(const float* values, float scale, ByChunk<float> amax, float min_scale) const {
    ByChunk<uint32_t> group_scales{};
    if (format_.has_group_scales) {
      group_scales = {group_scale_for(format_, amax.first, min_scale, scale),
                      group_scale_for(format_, amax.second, min_scale, scale)};
    }
    store_group_scales(group_scales);
    store(encode<kChunk>(format_, values, divisors(group_scales, scale)));
  }

  // `bits` are the `values` in the job's dtype, or the source's own if nothing changed them.
  ROPE_DEVICE void store_result(Dtype dtype, const Unit<kChunk>& bits, const float* values, float scale,
                                ByChunk<float> amax, float min_scale) const {
    if (format_.dtype == dtype) return store(bits);
    store_values(values, scale, amax, min_scale);
  }

  // As `store_values`, for a shift, which starts from the source's scales. `left_out` is what `decode` returned.
  ROPE_DEVICE void store_shifted(float* values, float left_out, float scale, ByChunk<float> amax, float min_scale,
                                 ByChunk<uint32_t> group_scales, bool dithers, float dither) const {
    ByChunk<float> factors{1.0f, 1.0f};
    if (format_.has_group_scales) {
      const auto renew = [&](uint32_t& bits, float own_amax) {
        bits = shifted_group_scale(format_, bits, fmaxf(own_amax * fabsf(left_out), 0.0f), min_scale, scale);
        const float divisor = divisor_of(format_, bits, scale);
        return divisor == 0.0f ? 0.0f : __fdividef(left_out, divisor);
      };
      factors.first = renew(group_scales.first, amax.first);
      factors.second = format_.has_one_group ? factors.first : renew(group_scales.second, amax.second);
    }
    store_group_scales(group_scales);
#pragma unroll
    for (int i = 0; i < 2 * kChunk; ++i) {
      const uint32_t channel = (i < kChunk ? places_.first : places_.second) * kChunk + i % kChunk;
      values[i] *= i < kChunk ? factors.first : factors.second;
      if (dithers) values[i] = dithered(values[i], dither_at(channel, dither), format_.dtype);
    }
    store(Unit<kChunk>::from_floats(format_.dtype, values));
  }

 private:
  ROPE_DEVICE bool has_nibbles() const { return kChunk == 1 && format_.dtype == Dtype::kE2M1; }
  ROPE_DEVICE bool has_wide_scales() const { return format_.scales_dtype == Dtype::kFloat32; }

  ROPE_DEVICE ByChunk<float> divisors(ByChunk<uint32_t> group_scales, float scale) const {
    if (!format_.has_group_scales) return {scale, scale};
    return {divisor_of(format_, group_scales.first, scale), divisor_of(format_, group_scales.second, scale)};
  }

  const Format format_;
  const Places places_;
  Addresses codes_, scales_;
};

}  // namespace rope
