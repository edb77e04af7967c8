// Everything that differs between NVIDIA and AMD. ROPE_PORTABLE selects the branch that HIP takes;
// defining it under nvcc runs that branch on an NVIDIA GPU.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <stdint.h>

#if defined(__HIP_PLATFORM_AMD__) && !defined(ROPE_PORTABLE)
#define ROPE_PORTABLE
#endif

#ifdef __AMDGCN__
// Lambdas must be inlined early too, or what they capture goes to scratch memory.
#define ROPE_DEVICE __device__ __forceinline__ __attribute__((flatten))
#else
#define ROPE_DEVICE __device__ __forceinline__
#endif

#ifdef ROPE_PORTABLE
#define ROPE_GRID_CONSTANT
#define ROPE_DEVICE_ARCH 0
#else
// Lets the kernel index its parameter at run time without copying it to local memory.
#define ROPE_GRID_CONSTANT __grid_constant__
#ifdef __CUDA_ARCH__
#define ROPE_DEVICE_ARCH __CUDA_ARCH__
#else
#define ROPE_DEVICE_ARCH 0
#endif
#endif

namespace rope {

// A kernel's one parameter, where it lies. Clang copies one with many uses to scratch memory.
template <typename Parameter>
ROPE_DEVICE const Parameter& uncopied([[maybe_unused]] const Parameter& parameter) {
#ifdef __AMDGCN__
  return *(const Parameter*)__builtin_amdgcn_kernarg_segment_ptr();
#else
  return parameter;
#endif
}

// With programmatic dependent launch a kernel starts while the one before it still runs. It must
// rely on no tensor before this call.
ROPE_DEVICE void wait_for_previous_kernel() {
#if ROPE_DEVICE_ARCH >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start its preamble. Its own wait still lasts until this kernel has finished.
// Call this only after our wait: the next kernel may read what earlier kernels wrote before it waits.
ROPE_DEVICE void release_next_kernel() {
#if ROPE_DEVICE_ARCH >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Keeps the compiler from putting off an address computation until after the wait, where it would
// add to the latency instead of overlapping the previous kernel.
template <typename Address>
ROPE_DEVICE Address computed_now(Address address) {
#if ROPE_DEVICE_ARCH >= 900
  if constexpr (sizeof(Address) == 8) {
    asm volatile("" : "+l"(address));
  } else {
    asm volatile("" : "+r"(address));
  }
#endif
  return address;
}

// Puts off every use of `value` until here, by a loop that never runs but might change it. Otherwise
// the assembler waits for its load before it has issued the others.
ROPE_DEVICE void use_from_here([[maybe_unused]] uint32_t& value, [[maybe_unused]] uint32_t never_zero) {
#if ROPE_DEVICE_ARCH >= 900
  asm volatile(
      "{ .reg .pred p; again: setp.ne.u32 p, %1, 0; @p bra done; nanosleep.u32 0; not.b32 %0, %0; bra again; done: }"
      : "+r"(value)
      : "r"(never_zero)
      : "memory");
#endif
}

// Tells the compiler what `computed_now` hid from it, so that it does not use a generic access.
template <typename Value, typename Byte>
ROPE_DEVICE Value& in_global_memory(Byte* address) {
#if ROPE_DEVICE_ARCH >= 900
  __builtin_assume(__isGlobal(address));
#endif
  return *reinterpret_cast<Value*>(address);
}

// The one read that may come before the wait: its value may be out of date, and it stays out of L1.
ROPE_DEVICE uint32_t peek(const char* address) {
#if ROPE_DEVICE_ARCH >= 900
  uint32_t value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(address));
  return value;
#else
  return in_global_memory<const uint32_t>(address);
#endif
}

#ifdef ROPE_PORTABLE
constexpr bool kCanPrefetch = false;
#else
constexpr bool kCanPrefetch = true;
#endif

ROPE_DEVICE void prefetch([[maybe_unused]] const char* address) {
#if ROPE_DEVICE_ARCH > 0
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// Two floats rounded to nearest even; `low` lands in the low 16 bits.
ROPE_DEVICE uint32_t pack_bfloat16(float low, float high) {
#if ROPE_DEVICE_ARCH >= 800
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

ROPE_DEVICE uint32_t pack_float16(float low, float high) {
#if ROPE_DEVICE_ARCH >= 800
  uint32_t packed;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  return packed;
#else
  const uint32_t low_bits = __half_as_ushort(__float2half_rn(low));
  const uint32_t high_bits = __half_as_ushort(__float2half_rn(high));
  return low_bits | high_bits << 16;
#endif
}

// Two floats as e4m3fn or e5m2, saturating; `low` lands in the low 8 bits.
#if ROPE_DEVICE_ARCH >= 890
#define ROPE_HAS_FP8_CONVERSIONS
template <bool kE5M2>
ROPE_DEVICE uint32_t pack_fp8(float low, float high) {
  uint16_t packed;
  if constexpr (kE5M2) {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(packed) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(packed) : "f"(high), "f"(low));
  }
  return packed;
}
#endif

// Every GPU's warp has at least this many lanes.
constexpr uint32_t kShuffleLanes = 32;

// The value of the thread whose index differs by the bits of `distance`. The whole block must call it.
ROPE_DEVICE float shuffled(float value, uint32_t distance) {
#ifdef __HIP_PLATFORM_AMD__
  return __shfl_xor(value, distance);
#else
  return __shfl_xor_sync(0xffffffffu, value, distance);
#endif
}

template <typename Parameter>
cudaError_t launch_kernel(void (*kernel)(Parameter), dim3 grid, dim3 block, Parameter& parameter,
                          [[maybe_unused]] int device, cudaStream_t stream) {
  void* arguments[] = {&parameter};
#ifdef ROPE_PORTABLE
  return cudaLaunchKernel(reinterpret_cast<const void*>(kernel), grid, block, arguments, 0, stream);
#else
  int major = 0;
  const cudaError_t error = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  if (error != cudaSuccess) return error;
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid, block, 0, stream, &overlap, major >= 9 ? 1u : 0u};
  return cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), arguments);
#endif
}

}  // namespace rope
