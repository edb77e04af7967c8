// A run of channels moved in one access, and its conversion to and from float.
#pragma once

#include "job.h"
#include "platform.cuh"

namespace rope {

template <int kBytes>
struct WordOf {
  using Type = uint32_t;
};
template <>
struct WordOf<2> {
  using Type = uint16_t;
};
template <>
struct WordOf<1> {
  using Type = uint8_t;
};

// Holds raw bits, so that channels which are only copied keep even their NaN payloads.
template <Dtype kDtype, int kCount>
struct Chunk {
  static constexpr int kBytes = element_bytes(kDtype) * kCount;
  using Word = typename WordOf<kBytes>::Type;
  alignas(kBytes < kVectorBytes ? kBytes : kVectorBytes) Word words[kBytes / sizeof(Word)];

  ROPE_DEVICE static Chunk load(const void* address) { return in_global_memory<const Chunk>(address); }

  ROPE_DEVICE void store(Chunk* address) const { in_global_memory<Chunk>(address) = *this; }

  ROPE_DEVICE bool is_set(int byte) const { return words[byte / 4] & 0xffu << byte % 4 * 8; }

  ROPE_DEVICE void to_floats(float* values) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kDtype == Dtype::kFloat32) {
        values[i] = __uint_as_float(words[i]);
      } else {
        const uint32_t word = words[i / 2];
        if constexpr (kDtype == Dtype::kBFloat16) {
          values[i] = __uint_as_float(i % 2 ? word & 0xffff0000u : word << 16);
        } else {
          values[i] = __half2float(__ushort_as_half(static_cast<uint16_t>(i % 2 ? word >> 16 : word)));
        }
      }
    }
  }

  ROPE_DEVICE static Chunk from_floats(const float* values) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < int{kBytes / sizeof(Word)}; ++i) {
      if constexpr (kDtype == Dtype::kFloat32) {
        chunk.words[i] = __float_as_uint(values[i]);
      } else {
        const float low = values[2 * i], high = kCount > 1 ? values[2 * i + 1] : 0.0f;
        chunk.words[i] =
            static_cast<Word>(kDtype == Dtype::kBFloat16 ? pack_bfloat16(low, high) : pack_float16(low, high));
      }
    }
    return chunk;
  }
};

template <Dtype kDtype>
struct DtypeTag {
  static constexpr Dtype kValue = kDtype;
};

// Tables, weights and caches pick their dtype at run time: a uniform branch, where a template parameter
// would multiply the build time.
template <typename Visitor>
ROPE_DEVICE void visit_dtype(Dtype dtype, Visitor visit) {
  if (dtype == Dtype::kFloat32) {
    visit(DtypeTag<Dtype::kFloat32>{});
  } else if (dtype == Dtype::kBFloat16) {
    visit(DtypeTag<Dtype::kBFloat16>{});
  } else {
    visit(DtypeTag<Dtype::kFloat16>{});
  }
}

}  // namespace rope
