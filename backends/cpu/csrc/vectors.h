// Vectors of floats, and their loads and stores in each float dtype. All that depends on the processor is here.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <type_traits>
#include <utility>

#include "codes.h"

// Compilers may leave a lambda out of line, and then pass each vector through memory.
#define ROPE_INLINED __attribute__((always_inline))

namespace rope {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

template <typename T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
};

template <int kCount>
using Floats = typename VectorOf<float, kCount>::Type;
template <int kCount>
using Words = typename VectorOf<uint32_t, kCount>::Type;
template <int kCount>
using HalfWords = typename VectorOf<uint16_t, kCount>::Type;

template <auto kValue>
using Constant = std::integral_constant<decltype(kValue), kValue>;

// In a loop over the last few channels, this stops the compiler from vectorising it, which would slow every call.
ROPE_DEVICE void keep_rolled() { asm volatile(""); }

// Calls `step(lanes, first)` for whole vectors, and for what is left in vectors of `kTailLanes`.
template <int kTailLanes = 1, int kStepLanes = kLanes, typename Step>
ROPE_DEVICE void for_each_vector(size_t count, Step step) {
  size_t first = 0;
  for (; first + kStepLanes <= count; first += kStepLanes) step(Constant<kStepLanes>{}, first);
  for (; __builtin_expect(first < count, 0); first += kTailLanes) keep_rolled(), step(Constant<kTailLanes>{}, first);
}

// Calls `function` with the dtype as a constant, if it is one of `kDtypes`.
template <Dtype... kDtypes, typename Function>
ROPE_DEVICE bool with_constant(Dtype dtype, Function function) {
  return ((dtype == kDtypes && (function(Constant<kDtypes>{}), true)) || ...);
}

template <typename Function>
ROPE_DEVICE bool with_float_dtype(Dtype dtype, Function function) {
  return with_constant<Dtype::kBFloat16, Dtype::kFloat16, Dtype::kFloat32>(dtype, function);
}

// These take and give bf16 as the high halves of words.
template <int kCount>
ROPE_DEVICE Words<kCount> widened(HalfWords<kCount> halves) {
  return __builtin_convertvector(halves, Words<kCount>) << 16;
}

template <int kCount>
ROPE_DEVICE HalfWords<kCount> narrowed(Words<kCount> words) {
  return __builtin_convertvector(words >> 16, HalfWords<kCount>);
}

template <int kCount>
ROPE_DEVICE Floats<kCount> from_float16(HalfWords<kCount> halves) {
  Floats<kCount> values{};
  for (int i = 0; i < kCount; ++i) values[i] = unpack_float16(halves[i]);
  return values;
}

template <int kCount>
ROPE_DEVICE HalfWords<kCount> to_float16(Floats<kCount> values) {
  HalfWords<kCount> halves{};
  for (int i = 0; i < kCount; ++i) halves[i] = c10::Half(values[i]).x;
  return halves;
}

// Rounded to nearest even. The low halves are left over.
template <int kCount>
ROPE_DEVICE Words<kCount> bfloat16_words(Floats<kCount> values) {
  const Words<kCount> bits = Words<kCount>(values);
  return values == values ? bits + 0x7fff + (bits >> 16 & 1) : Words<kCount>{} + kNanBits;
}

template <typename Vector>
ROPE_DEVICE Vector multiply_add(Vector a, Vector b, Vector c) {
#if defined(__FMA__) || defined(__aarch64__)
  for (size_t i = 0; i < sizeof c / sizeof(float); ++i) c[i] = multiply_add(a[i], b[i], c[i]);
  return c;
#else
  return a * b + c;
#endif
}

// GCC does not find these instructions by itself.
// clang-format off
#if defined(__AVX512F__)
template <> ROPE_DEVICE Floats<16> multiply_add(Floats<16> a, Floats<16> b, Floats<16> c) { return _mm512_fmadd_ps(a, b, c); }
template <> ROPE_DEVICE Words<16> widened<16>(HalfWords<16> it) { return Words<16>(_mm512_cvtepu16_epi32(__m256i(it))) << 16; }
template <> ROPE_DEVICE HalfWords<16> narrowed<16>(Words<16> it) { return HalfWords<16>(_mm512_cvtepi32_epi16(__m512i(it >> 16))); }
template <> ROPE_DEVICE Floats<16> from_float16<16>(HalfWords<16> it) { return _mm512_cvtph_ps(__m256i(it)); }
template <> ROPE_DEVICE HalfWords<16> to_float16<16>(Floats<16> it) { return HalfWords<16>(_mm512_cvtps_ph(it, 0)); }
#elif defined(__AVX2__)
template <> ROPE_DEVICE Floats<8> multiply_add(Floats<8> a, Floats<8> b, Floats<8> c) { return _mm256_fmadd_ps(a, b, c); }
template <> ROPE_DEVICE Words<8> widened<8>(HalfWords<8> it) {
  const __m256i bytes = _mm256_setr_epi32(0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff, 0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff);
  return Words<8>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(it)), bytes));
}
template <> ROPE_DEVICE HalfWords<8> narrowed<8>(Words<8> it) {
  const __m256i halves = _mm256_shuffle_epi8(__m256i(it), _mm256_set1_epi64x(0x0f0e0b0a07060302));
  return HalfWords<8>(_mm_blend_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1), 0b1100));
}
template <> ROPE_DEVICE Floats<8> from_float16<8>(HalfWords<8> it) { return _mm256_cvtph_ps(__m128i(it)); }
template <> ROPE_DEVICE HalfWords<8> to_float16<8>(Floats<8> it) { return HalfWords<8>(_mm256_cvtps_ph(it, 0)); }
#elif defined(__aarch64__)
template <> ROPE_DEVICE Floats<4> multiply_add(Floats<4> a, Floats<4> b, Floats<4> c) { return vfmaq_f32(c, a, b); }
template <> ROPE_DEVICE Floats<4> from_float16<4>(HalfWords<4> it) { return vcvt_f32_f16(float16x4_t(it)); }
template <> ROPE_DEVICE HalfWords<4> to_float16<4>(Floats<4> it) { return HalfWords<4>(vcvt_f16_f32(it)); }
#endif
// clang-format on

// `first` counts elements from `start`.
template <int kCount, Dtype kDtype = Dtype::kFloat32>
ROPE_DEVICE Floats<kCount> load(const void* start, size_t first) {
  const char* address = static_cast<const char*>(start) + first * element_bytes(kDtype);
  if constexpr (kDtype == Dtype::kFloat32) return load_unaligned<Floats<kCount>>(address);
  const auto halves = load_unaligned<HalfWords<kCount>>(address);
  return kDtype == Dtype::kFloat16 ? from_float16<kCount>(halves) : Floats<kCount>(widened<kCount>(halves));
}

template <int kCount, Dtype kDtype = Dtype::kFloat32>
ROPE_DEVICE void store(void* start, size_t first, Floats<kCount> values) {
  char* address = static_cast<char*>(start) + first * element_bytes(kDtype);
  if constexpr (kDtype == Dtype::kFloat32) {
    std::memcpy(address, &values, sizeof values);
  } else {
    const auto halves =
        kDtype == Dtype::kFloat16 ? to_float16<kCount>(values) : narrowed<kCount>(bfloat16_words<kCount>(values));
    std::memcpy(address, &halves, sizeof halves);
  }
}

// Each lane takes the value of the lane whose index differs by the bits of `kDistance`.
template <int kDistance, int... kLane>
ROPE_DEVICE auto shuffled(Floats<sizeof...(kLane)> values, std::integer_sequence<int, kLane...>) {
  return Floats<sizeof...(kLane)>{values[kLane ^ kDistance]...};
}

template <int kDistance, typename Vector>
ROPE_DEVICE Vector shuffled(Vector values) {
  return shuffled<kDistance>(values, std::make_integer_sequence<int, sizeof values / sizeof(float)>{});
}

template <int kCount, typename Join>
ROPE_DEVICE float join_lanes(Floats<kCount> values, Join join) {
  if constexpr (kCount == 4) {
    values = join(values, shuffled<2>(values));
    return join(values[0], values[1]);
  } else {
    constexpr int kHalf = kCount / 2;
    return join_lanes<kHalf>(join(load<kHalf>(&values, 0), load<kHalf>(&values, kHalf)), join);
  }
}

// Reduces `count` channels, starting from 0, in an order that only `count` decides. `take(lanes, first, so_far)` joins
// some channels to as many partial results, and `join` joins two of those.
template <typename Take, typename Join>
ROPE_DEVICE float reduce(size_t count, Take take, Join join) {
  Floats<kLanes> even{}, odd{};  // two, so that a step need not wait for the one before
  size_t first = 0;
  for (; first + 2 * kLanes <= count; first += 2 * kLanes) {
    even = take(Constant<kLanes>{}, first, even), odd = take(Constant<kLanes>{}, first + kLanes, odd);
  }
  if (first + kLanes <= count) even = take(Constant<kLanes>{}, first, even), first += kLanes;
  float joined = join_lanes<kLanes>(join(even, odd), join);
  for (; __builtin_expect(first < count, 0); ++first)
    keep_rolled(), joined = take(Constant<1>{}, first, Floats<1>{joined})[0];
  return joined;
}

}  // namespace rope
