// Just enough of CUDA to run the kernels' portable code path on the CPU, under a host compiler.
// Each thread of a block is a fiber that runs to its next barrier, so a missing barrier gives a
// wrong result every time.
#pragma once

#undef _FORTIFY_SOURCE  // its `_longjmp` refuses to change stacks

#include <math.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "job.h"

#define __host__
#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorInsufficientDriver };
using cudaStream_t = struct Stream*;

static inline cudaError_t cudaGetLastError() { return cudaSuccess; }
static inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInsufficientDriver ? "CUDA driver version is insufficient" : "invalid configuration";
}

static inline unsigned __umulhi(unsigned a, unsigned b) { return rope::uint64_t{a} * b >> 32; }
static inline float __fdividef(float a, float b) { return a / b; }
static inline float rsqrtf(float value) { return 1.0f / sqrtf(value); }
static inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

// Only one thread runs at a time.
template <typename Word>
static Word replaced(Word* word, Word value) {
  const Word old = *word;
  return *word = value, old;
}
template <typename Word>
static Word atomicCAS(Word* word, Word old, Word value) {
  return replaced(word, *word == old ? value : *word);
}
template <typename Word>
static Word atomicMax(Word* word, Word value) {
  return replaced(word, *word < value ? value : *word);
}
template <typename Word>
static Word atomicAdd(Word* word, Word value) {
  return replaced(word, *word + value);
}
template <typename Word>
static Word atomicOr(Word* word, Word value) {
  return replaced(word, *word | value);
}

static dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr unsigned kMaxThreads = 1024;

enum Stop { kWarpBarrier, kBlockBarrier, kEnd };

// A fiber is made once, and then serves every block. They switch by jumps, since `swapcontext` makes a system call.
struct Fiber {
  jmp_buf place;
  bool is_made;
  Stop stop;
  char stack[1 << 16];
};

static pthread_mutex_t one_launch_at_a_time = PTHREAD_MUTEX_INITIALIZER;
static jmp_buf scheduler;
static Fiber fibers[kMaxThreads];
static const void* kernel;
static void** parameters;

static void stop_at(Stop stop) {
  fibers[threadIdx.x].stop = stop;
  if (!_setjmp(fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
}

// The kernel of an index job has one parameter, which is smaller than this.
struct IndexJob {
  char bytes[512];
};

static void call_kernel() {
  if (parameters[1] != nullptr) {
    const auto serve = reinterpret_cast<void (*)(rope::Job, rope::Kind)>(kernel);
    return serve(*static_cast<rope::Job*>(parameters[0]), *static_cast<rope::Kind*>(parameters[1]));
  }
  IndexJob job;  // python_launch.py puts the list of parameters right after the job
  memcpy(&job, parameters[0], reinterpret_cast<char*>(parameters) - static_cast<char*>(parameters[0]));
  reinterpret_cast<void (*)(IndexJob)>(kernel)(job);
}

static void run_threads() {
  for (;;) {
    call_kernel();
    stop_at(kEnd);
  }
}

static void resume(Fiber& fiber) {
  if (_setjmp(scheduler)) return;
  if (fiber.is_made) _longjmp(fiber.place, 1);
  fiber.is_made = true;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
  makecontext(&start, run_threads, 0);
  setcontext(&start);
}

// Runs a warp to the block's next barrier, or to its end.
static Stop run_warp(unsigned first) {
  do {
    for (threadIdx.x = first; threadIdx.x < first + rope::kWarpLanes; ++threadIdx.x) {
      resume(fibers[threadIdx.x]);
      if (fibers[threadIdx.x].stop != fibers[first].stop) abort();  // some threads missed a barrier
    }
  } while (fibers[first].stop == kWarpBarrier);
  return fibers[first].stop;
}

static void run_block(unsigned threads) {
  do {
    for (unsigned first = 0; first < threads; first += rope::kWarpLanes) {
      if (run_warp(first) != fibers[0].stop) abort();
    }
  } while (fibers[0].stop != kEnd);
}

}  // namespace emulator

static inline void __syncthreads() { emulator::stop_at(emulator::kBlockBarrier); }
static inline void __syncwarp() { emulator::stop_at(emulator::kWarpBarrier); }

static inline float __shfl_xor_sync(unsigned, float value, unsigned distance) {
  static float values[rope::kMaxBlockThreads];
  if (distance >= rope::kWarpLanes) abort();
  values[threadIdx.x] = value;
  __syncwarp();
  value = values[threadIdx.x ^ distance];
  __syncwarp();
  return value;
}

// The stand-in driver finds this in each image that it loads.
extern "C" cudaError_t emulated_launch(const void* kernel, unsigned x, unsigned y, unsigned threads, void** values) {
  if (getenv("EMULATE_OLD_DRIVER")) return cudaErrorInsufficientDriver;
  if (x - 1 >= 0x7fffffff || y - 1 >= 65535) return cudaErrorInvalidConfiguration;
  const unsigned most_threads = values[1] == nullptr ? emulator::kMaxThreads : rope::kMaxBlockThreads;
  if (threads - 1 >= most_threads || threads % rope::kWarpLanes) return cudaErrorInvalidConfiguration;
  pthread_mutex_lock(&emulator::one_launch_at_a_time);
  emulator::kernel = kernel, emulator::parameters = values;
  blockDim = threads, gridDim = {x, y};
  for (blockIdx.y = 0; blockIdx.y < y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < x; ++blockIdx.x) emulator::run_block(threads);
  }
  pthread_mutex_unlock(&emulator::one_launch_at_a_time);
  return cudaSuccess;
}

static inline cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** parameters, size_t,
                                           cudaStream_t) {
  return emulated_launch(kernel, grid.x, grid.y, block.x, parameters);
}
