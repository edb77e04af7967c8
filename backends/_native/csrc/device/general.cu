// The kernels' general form, for nvcc or hipcc. They take the `Kind` as a parameter, and so serve any job.
#include <cuda_runtime.h>

#include "kernel.cuh"
#include "norm_backward.cuh"

namespace rope {

template <int kChunk>
__global__ void __launch_bounds__(kBlockThreads)
    general_rope_kernel(const ROPE_GRID_CONSTANT Job job, const ROPE_GRID_CONSTANT Kind kind) {
  serve<kChunk>(kind, uncopied(job));
}

template <int kChunk>
__global__ void __launch_bounds__(kBlockThreads)
    general_norm_backward_kernel(const ROPE_GRID_CONSTANT Job job, const ROPE_GRID_CONSTANT Kind kind) {
  serve_norm_backward<kChunk>(kind, uncopied(job));
}

template <int kChunk>
const void* kernel_for(bool is_norm_backward) {
  return reinterpret_cast<const void*>(is_norm_backward ? general_norm_backward_kernel<kChunk>
                                                        : general_rope_kernel<kChunk>);
}

}  // namespace rope

// forms.py calls these through ctypes.

extern "C" const void* rope_general_kernel(int chunk, int is_norm_backward) {
  if (chunk == 8) return rope::kernel_for<8>(is_norm_backward);
  if (chunk == 4) return rope::kernel_for<4>(is_norm_backward);
  return chunk == 2 ? rope::kernel_for<2>(is_norm_backward) : rope::kernel_for<1>(is_norm_backward);
}

// Has the signature of cuLaunchKernel.
extern "C" int rope_general_launch(const void* kernel, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned,
                                   unsigned, unsigned, void* stream, void** parameters, void**) {
  const cudaError_t error =
      cudaLaunchKernel(kernel, dim3(x, y, z), dim3(threads), parameters, 0, static_cast<cudaStream_t>(stream));
  if (error != cudaSuccess) static_cast<void>(cudaGetLastError());  // or PyTorch would blame its next kernel
  return error;
}

extern "C" const char* rope_general_error(int error) { return cudaGetErrorString(static_cast<cudaError_t>(error)); }
