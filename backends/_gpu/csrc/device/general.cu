// The kernels' general form, for nvcc or hipcc. They take the `Kind` as a parameter, and so serve any job.
#include <cuda_runtime.h>
#include <string.h>

#include "index_kernels.cuh"
#include "kernel.cuh"
#include "norm_backward.cuh"
#include "reading.cuh"

namespace rope {

// The options that few jobs use would take registers from all. So the wide chunks also have plain kernels, in which
// the compiler knows that those options are off.
__host__ ROPE_DEVICE void make_plain(Kind& kind) {
  kind.computes_angles = kind.has_float_positions = kind.has_angles_by_head = kind.centers = false;
  kind.shares_angles = kind.shares_angles_early = kind.prefetches_next_item = false;
  kind.block_threads = kBlockThreads, kind.scale_threads = kind.request_bytes = 0, kind.reserved_slot = -1;
  kind.hadamard = kind.hadamard_threads = 0, kind.hadamard_first = kind.hadamard_last = false;
  kind.norm_threads = kind.norm_threads < kWarpLanes ? kind.norm_threads : kWarpLanes;
#pragma unroll
  for (SegmentKind& shape : kind.segments) {
    shape.front_width = 0, shape.heads_per_team = 1;
    shape.output.heads_per_scale = shape.cache.heads_per_scale = 1;
    shape.output.has_group_scales = shape.cache.has_group_scales = shape.cache.has_runs = false;
    shape.output.has_one_group = shape.cache.has_one_group = true;
    shape.output.has_runs = shape.has_factor = shape.has_hadamard = false;
    shape.norm.has_bias = shape.norm.differs_by_head = shape.norm.centered = shape.norm.after_rotation = false;
  }
}

template <int kChunk, bool kIsPlain, int kThreads = kIsPlain ? kBlockThreads : kMaxBlockThreads>
__global__ void __launch_bounds__(kThreads) general_rope_kernel(const ROPE_GRID_CONSTANT Job job, Kind kind) {
  if (kIsPlain) make_plain(kind);
  serve<kChunk>(kind, uncopied(job));
}

template <int kChunk, bool kIsPlain, int kThreads = kIsPlain ? kBlockThreads : kMaxBlockThreads>
__global__ void __launch_bounds__(kThreads) general_norm_backward_kernel(const ROPE_GRID_CONSTANT Job job, Kind kind) {
  if (kIsPlain) make_plain(kind);
  serve_norm_backward<kChunk, kThreads>(kind, uncopied(job));
}

template <int kChunk>
__global__ void __launch_bounds__(kMaxBlockThreads)
    general_reading_kernel(const ROPE_GRID_CONSTANT Job job, Kind kind) {
  serve_reading<kChunk>(kind, uncopied(job));
}

template <int kChunk, bool kIsPlain = false>
const void* kernel_for(const Kind& kind) {
  if (kind.reads_cache) return reinterpret_cast<const void*>(general_reading_kernel<kChunk>);
  return reinterpret_cast<const void*>(kind.is_norm_backward ? general_norm_backward_kernel<kChunk, kIsPlain>
                                                             : general_rope_kernel<kChunk, kIsPlain>);
}

}  // namespace rope

// forms.py calls these through ctypes.
#ifdef _WIN32
#define ROPE_EXPORT extern "C" __declspec(dllexport)
#else
#define ROPE_EXPORT extern "C"
#endif

ROPE_EXPORT const void* rope_general_kernel(const rope::Kind* kind) {
  using namespace rope;
  Kind plain;
  memcpy(&plain, kind, sizeof plain);
  make_plain(plain);
  plain.shares_angles = kind->shares_angles;  // a plain kernel finds the same angles without sharing them
  const bool is_plain = memcmp(&plain, kind, sizeof plain) == 0;
  if (kind->chunk == 8) return is_plain ? kernel_for<8, true>(*kind) : kernel_for<8>(*kind);
  if (kind->chunk == 4) return is_plain ? kernel_for<4, true>(*kind) : kernel_for<4>(*kind);
  return kind->chunk == 2 ? kernel_for<2>(*kind) : kernel_for<1>(*kind);
}

// `kind` is a place among the KINDS of _abi/index_jobs.py.
ROPE_EXPORT const void* rope_general_index_kernel(int kind) {
  const void* kernels[] = {reinterpret_cast<const void*>(rope_packing_kernel),
                           reinterpret_cast<const void*>(rope_paging_kernel),
                           reinterpret_cast<const void*>(rope_repeats_kernel)};
  return kernels[kind];
}

// Has the signature of cuLaunchKernel.
ROPE_EXPORT int rope_general_launch(const void* kernel, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned,
                                    unsigned, unsigned, void* stream, void** parameters, void**) {
  const cudaError_t error =
      cudaLaunchKernel(kernel, dim3(x, y, z), dim3(threads), parameters, 0, static_cast<cudaStream_t>(stream));
  if (error != cudaSuccess) static_cast<void>(cudaGetLastError());  // or PyTorch would blame its next kernel
  return error;
}

ROPE_EXPORT const char* rope_general_error(int error) { return cudaGetErrorString(static_cast<cudaError_t>(error)); }
