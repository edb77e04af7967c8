// A run of channels that moves in one access, and its conversion to and from float.
#pragma once

#include "code_words.cuh"
#include "codes.h"

namespace rope {

template <int kBytes>
struct alignas(kBytes < kVectorBytes ? kBytes : kVectorBytes) Aligned {
  uint32_t words[kBytes / 4];
};

template <int kBytes>
ROPE_DEVICE void load_words(const char* address, uint32_t* words) {
  if constexpr (kBytes < 4) {
    words[0] = kBytes == 2 ? *reinterpret_cast<const uint16_t*>(address) : *reinterpret_cast<const uint8_t*>(address);
  } else {
    const Aligned<kBytes> loaded = *reinterpret_cast<const Aligned<kBytes>*>(address);
#pragma unroll
    for (int i = 0; i < kBytes / 4; ++i) words[i] = loaded.words[i];
  }
}

template <int kBytes>
ROPE_DEVICE void store_words(char* address, const uint32_t* words) {
  if constexpr (kBytes == 1) {
    *reinterpret_cast<uint8_t*>(address) = words[0];
  } else if constexpr (kBytes == 2) {
    *reinterpret_cast<uint16_t*>(address) = words[0];
  } else {
    Aligned<kBytes> stored;
#pragma unroll
    for (int i = 0; i < kBytes / 4; ++i) stored.words[i] = words[i];
    *reinterpret_cast<Aligned<kBytes>*>(address) = stored;
  }
}

// Holds raw bits, so that channels which are only copied keep even their NaN payloads.
template <int kChannels>
struct Chunk {
  static constexpr int kFp4Bytes = (kChannels + 1) / 2;
  uint32_t words[kChannels] = {};  // room for fp32; a narrower dtype uses the first

  // This and `to_floats` take no codes, which only a job that reads a cache has to load.
  ROPE_DEVICE void load(const char* address, Dtype dtype) {
    if (dtype == Dtype::kFloat32) return load_words<4 * kChannels>(address, words);
    load_words<2 * kChannels>(address, words);
  }

  ROPE_DEVICE void store(char* address, Dtype dtype) const {
    if (element_bytes(dtype) == 4) return store_words<4 * kChannels>(address, words);
    if (element_bytes(dtype) == 2) return store_words<2 * kChannels>(address, words);
    if (dtype == Dtype::kE2M1) return store_words<kFp4Bytes>(address, words);
    store_words<kChannels>(address, words);
  }

  ROPE_DEVICE void load_any(const char* address, Dtype dtype) {
    if (element_bytes(dtype) > 1) return load(address, dtype);
    if (dtype == Dtype::kE2M1) return load_words<kFp4Bytes>(address, words);
    load_words<kChannels>(address, words);
  }

  ROPE_DEVICE void any_to_floats(Dtype dtype, float* values) const {
    if (element_bytes(dtype) > 1) return to_floats(dtype, values);
#ifdef ROPE_HAS_FP8_CONVERSIONS
    if (unpack_by_words<kChannels>(dtype, words, values)) return;
#endif
#pragma unroll
    for (int i = 0; i < kChannels; i += 2) {
      float unused;
      const uint32_t two = dtype == Dtype::kE2M1 ? words[0] >> 4 * i : words[i / 4] >> i % 4 * 8;
      unpack_codes(two, dtype, values[i], kChannels > 1 ? values[i + 1] : unused);
    }
  }

  ROPE_DEVICE void to_floats(Dtype dtype, float* values) const {
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      const uint32_t two = words[i / 2];
      if (dtype == Dtype::kFloat16) {
        values[i] = unpack_float16(i % 2 ? two >> 16 : two);
      } else {
        values[i] = __uint_as_float(dtype == Dtype::kFloat32 ? words[i] : i % 2 ? two & 0xffff0000u : two << 16);
      }
    }
  }

  ROPE_DEVICE void from_floats(Dtype dtype, const float* values) {
    if (dtype == Dtype::kFloat32) {
#pragma unroll
      for (int i = 0; i < kChannels; ++i) words[i] = __float_as_uint(values[i]);
      return;
    }
#ifdef ROPE_HAS_FP8_CONVERSIONS
    if (pack_by_words<kChannels>(dtype, values, words)) return;
#endif
#pragma unroll
    for (int i = 0; i < kChannels; i += 2) {
      const float low = values[i], high = values[kChannels > 1 ? i + 1 : i];
      if (element_bytes(dtype) == 2) {
        words[i / 2] = dtype == Dtype::kBFloat16 ? pack_bfloat16(low, high) : pack_float16(low, high);
      } else if (const uint32_t two = pack_codes(low, high, dtype); dtype == Dtype::kE2M1) {
        words[0] = i ? words[0] | two << 4 * i : two;
      } else {
        words[i / 4] = i % 4 ? words[i / 4] | two << 16 : two;
      }
    }
  }
};

}  // namespace rope
