// Everything that differs between NVIDIA and AMD. ROPE_PORTABLE selects the code path that HIP takes,
// so that an NVIDIA GPU can test it.
//
// Every build turns off the fusing of products with sums, which would differ between kernels. The source says `fmaf`.
#pragma once

#include "job.h"

#if defined(__CUDA_ARCH__) && !defined(ROPE_PORTABLE)
#define ROPE_NVIDIA_ARCH __CUDA_ARCH__
#else
#define ROPE_NVIDIA_ARCH 0
#endif

// Lets a kernel index its parameter at run time without copying it to local memory.
#if ROPE_NVIDIA_ARCH >= 700
#define ROPE_GRID_CONSTANT __grid_constant__
#else
#define ROPE_GRID_CONSTANT
#endif

// torch's hipify renames the first of these macros to one that HIP defines.
#if defined(__CUDACC__) && !defined(__HIP__)
#define ROPE_HAS_PTX
#endif

// On Windows, NVIDIA's compilers take no GNU attribute.
#ifdef ROPE_HAS_PTX
#define ROPE_DEVICE __device__ __forceinline__
#else
#define ROPE_DEVICE __device__ inline __attribute__((always_inline))
#endif

namespace rope {

// A kernel's first parameter, where it lies. For AMD, clang would copy one that is indexed to scratch memory.
ROPE_DEVICE const Job& uncopied([[maybe_unused]] const Job& parameter) {
#ifdef __AMDGCN__
  return *(const Job*)__builtin_amdgcn_kernarg_segment_ptr();
#else
  return parameter;
#endif
}

// With programmatic dependent launch (PDL) a kernel starts while the one before it still runs, and must rely
// on no tensor before this call. The next kernel may be released only after the wait, because it may read what
// earlier kernels wrote before it waits for ours. Between matmuls, releasing it early pays only for a large grid.
ROPE_DEVICE void wait_for_previous_kernel([[maybe_unused]] bool releases_next) {
#if ROPE_NVIDIA_ARCH >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (releases_next) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Orders a thread's work: `needed` is found before this call, and `value` is first used after it. NVIDIA's compilers
// would put a use that waits for memory ahead of other loads, and leave addresses until just before their stores.
// They move nothing across a loop, and cannot know that this one never runs.
ROPE_DEVICE void keep_order([[maybe_unused]] uint64_t needed, [[maybe_unused]] uint32_t& value,
                            [[maybe_unused]] uint32_t not_zero) {
#if ROPE_NVIDIA_ARCH >= 700
  asm volatile(
      "{ .reg .pred p; .reg .b32 low, high; again: setp.ne.u32 p, %2, 0; @p bra done;"
      "  mov.b64 {low, high}, %1; xor.b32 low, low, high; nanosleep.u32 low; not.b32 %0, %0; bra again; done: }"
      : "+r"(value)
      : "l"(needed), "r"(not_zero)
      : "memory");
#endif
}

ROPE_DEVICE void prefetch([[maybe_unused]] const char* address) {
#if ROPE_NVIDIA_ARCH > 0
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// The value of the thread whose index differs by the bits of `distance`. The whole warp must call it.
ROPE_DEVICE float shuffled(float value, uint32_t distance) {
#ifdef __HIP__
  return __shfl_xor(value, distance);
#else
  return __shfl_xor_sync(0xffffffffu, value, distance);
#endif
}

// No thread of the warp writes memory until all have read it.
ROPE_DEVICE void warp_barrier() {
#if defined(__AMDGCN__)
  __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "wavefront");
  __builtin_amdgcn_wave_barrier();
#elif !defined(__HIP__)
  __syncwarp();
#endif
}

ROPE_DEVICE float unpack_float16(uint16_t bits) {
#ifdef ROPE_HAS_PTX
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#else
  return __builtin_bit_cast(_Float16, bits);
#endif
}

// Two floats rounded to nearest even; `low` lands in the low 16 bits.
ROPE_DEVICE uint32_t pack_float16(float low, float high) {
#ifdef ROPE_HAS_PTX
  uint32_t packed;
  asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
      : "=r"(packed)
      : "f"(low), "f"(high));
  return packed;
#else
  const uint32_t high_bits = __builtin_bit_cast(uint16_t, static_cast<_Float16>(high));
  return __builtin_bit_cast(uint16_t, static_cast<_Float16>(low)) | high_bits << 16;
#endif
}

ROPE_DEVICE uint32_t pack_bfloat16(float low, float high) {
#if ROPE_NVIDIA_ARCH >= 800
  uint32_t packed;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  return packed;
#else
  const auto round = [](float value) -> uint32_t {
    const uint32_t bits = __float_as_uint(value);
    return value != value ? 0x7fffu : (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
  };
  return round(low) | round(high) << 16;
#endif
}

// Two floats as int8, saturating, with 0 for NaN; `low` lands in the low 8 bits.
#if ROPE_NVIDIA_ARCH >= 750
#define ROPE_HAS_INT8_CONVERSION
ROPE_DEVICE uint32_t pack_int8_in_hardware(float low, float high) {
  uint32_t packed;
  asm("{ .reg .s32 l, h; cvt.rni.s32.f32 l, %1; cvt.rni.s32.f32 h, %2; cvt.pack.sat.s8.s32.b32 %0, h, l, 0; }"
      : "=r"(packed)
      : "f"(low), "f"(high));
  return packed;
}
#endif

// Two floats as e4m3fn or e5m2, saturating; `low` lands in the low 8 bits.
#if ROPE_NVIDIA_ARCH >= 890
#define ROPE_HAS_FP8_CONVERSIONS
ROPE_DEVICE uint32_t pack_fp8_in_hardware(float low, float high, Dtype dtype) {
  uint16_t packed;
  if (dtype == Dtype::kE5M2) {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(packed) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(packed) : "f"(high), "f"(low));
  }
  return packed;
}

ROPE_DEVICE uint32_t e4m3_as_halves(uint16_t codes) {
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
  return halves;
}

ROPE_DEVICE void unpack_e4m3_in_hardware(uint16_t codes, float& low, float& high) {
  const uint32_t halves = e4m3_as_halves(codes);
  low = unpack_float16(halves), high = unpack_float16(halves >> 16);
}

// Multiplies two fp16 numbers at once, and then widens them.
ROPE_DEVICE void unpack_multiplied(uint32_t halves, float factor, float& low, float& high) {
  asm("mul.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(pack_float16(factor, factor)));
  low = unpack_float16(halves), high = unpack_float16(halves >> 16);
}

// Each hex digit of `choices` takes one of the word's bytes, or with 8 added, fills a byte with that one's top bit.
ROPE_DEVICE uint32_t permuted_bytes(uint32_t word, uint32_t choices) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(choices));
  return word;
}
#endif

}  // namespace rope
