// Just enough of CUDA to run the kernel's portable branch on the CPU, under a host compiler.
// Each thread of a block is a fiber that runs to its next barrier, so a missing barrier gives a
// wrong result every time.
#pragma once

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <mutex>
#include <vector>

#include "job.h"

#define __device__
#define __global__
#define __shared__ static
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
  uint32_t x, y, z;
  dim3(uint32_t x = 1, uint32_t y = 1, uint32_t z = 1) : x(x), y(y), z(z) {}
};

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorInsufficientDriver };
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed };
enum { cudaHostAllocPortable = 1, cudaHostAllocMapped = 2, cudaStreamNonBlocking = 1 };
using cudaStream_t = struct Stream*;

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInsufficientDriver ? "CUDA driver version is insufficient" : "invalid configuration argument";
}
inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t*, unsigned) {
  return getenv("EMULATE_OLD_DRIVER") ? cudaErrorInsufficientDriver : cudaSuccess;
}
inline cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
inline cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  *memory = malloc(bytes);
  return cudaSuccess;
}

extern "C" __attribute__((visibility("hidden"))) int32_t aoti_torch_get_current_cuda_stream(int32_t, void** stream) {
  *stream = nullptr;
  return 0;
}

template <typename To, typename From>
To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float value) { return 1.0f / sqrtf(value); }
inline float __uint_as_float(uint32_t bits) { return same_bits<float>(bits); }
inline uint32_t __float_as_uint(float value) { return same_bits<uint32_t>(value); }

static dim3 threadIdx, blockIdx;

namespace emulator {

struct Fiber {
  ucontext_t context;
  bool finished;
  char stack[1 << 16];
};

static std::mutex one_launch_at_a_time;
static ucontext_t scheduler;
static std::vector<Fiber> fibers;
static void (*kernel)(rope::Job);
static rope::Job job;

static void run_thread() {
  kernel(job);
  fibers[threadIdx.x].finished = true;
}

static void run_block() {
  for (Fiber& fiber : fibers) {
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
    fiber.context.uc_link = &scheduler;
    fiber.finished = false;
    makecontext(&fiber.context, run_thread, 0);
  }
  for (size_t finished = 0; finished < fibers.size();) {
    for (threadIdx.x = 0; threadIdx.x < fibers.size(); ++threadIdx.x) {
      swapcontext(&scheduler, &fibers[threadIdx.x].context);
      finished += fibers[threadIdx.x].finished;
    }
    if (finished != 0 && finished != fibers.size()) abort();  // some threads missed a barrier
  }
}

}  // namespace emulator

static inline void __syncthreads() { swapcontext(&emulator::fibers[threadIdx.x].context, &emulator::scheduler); }

static inline float __shfl_xor_sync(uint32_t, float value, uint32_t distance) {
  static float values[rope::kBlockThreads];
  if (distance >= 32) abort();  // past the narrowest warp
  values[threadIdx.x] = value;
  __syncthreads();
  value = values[threadIdx.x ^ distance];
  __syncthreads();
  return value;
}

static inline cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t,
                                           cudaStream_t) {
  if (grid.x - 1 >= INT32_MAX || grid.y - 1 >= 65535 || grid.z - 1 >= 65535) return cudaErrorInvalidConfiguration;
  const std::lock_guard<std::mutex> lock(emulator::one_launch_at_a_time);
  emulator::kernel = reinterpret_cast<void (*)(rope::Job)>(kernel);
  emulator::job = *static_cast<rope::Job*>(arguments[0]);
  emulator::fibers.resize(block.x);
  for (blockIdx.z = 0; blockIdx.z < grid.z; ++blockIdx.z) {
    for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
      for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) emulator::run_block();
    }
  }
  return cudaSuccess;
}
