// Picks a kernel for a job, and launches it.
#include "kernel.cuh"
#include "norm_backward.cuh"
#include "plan.h"

namespace rope {
namespace {

// The leanest variant that has all the code that the planned job needs.
Variant variant_for(const Job& job) {
  const bool quantizes = job.slots.data != nullptr && element_bytes(job.cache_dtype) == 1;
  bool fuses = quantizes || job.axis_count != 0;
  bool converts = job.table_dtype != Dtype::kFloat32 || (job.slots.data && job.cache_dtype != job.dtype && !quantizes);
  for (int i = 0; i < job.segment_count; ++i) {
    const Segment& segment = job.segments[i];
    if (segment.units > (segment.norm.weight != nullptr ? kShuffleLanes : kBlockThreads)) return Variant::kGeneral;
    converts |= segment.summed_heads != 0;
    fuses |= segment.norm.weight != nullptr;
  }
  if (!FUSED_AXES && job.axis_count) return Variant::kGeneral;
  return fuses && converts ? Variant::kGeneral : fuses ? Variant::kFused : converts ? Variant::kConverting : Variant::kUsual;
}

using Kernel = void (*)(Job);

constexpr uint32_t kMaxBlocksOfFewTokens = 128;
constexpr int kFewTokensChunk = FEW_CHUNK;

// `pick` maps a `Unit` type, given as a value, to a kernel.
template <Dtype kDtype, int kChunk, typename Picker>
Kernel for_style(const Job& job, Picker pick) {
  if (job.reads_interleaved) {
    return job.writes_interleaved ? pick(Unit<kDtype, kChunk, true, true>{}) : pick(Unit<kDtype, kChunk, true, false>{});
  }
  return job.writes_interleaved ? pick(Unit<kDtype, kChunk, false, true>{}) : pick(Unit<kDtype, kChunk, false, false>{});
}

template <Dtype kDtype, int kChunk, Variant kVariant, bool kFewTokens = false>
Kernel forward_kernel(const Job& job) {
  return for_style<kDtype, kChunk>(job, [](auto unit) -> Kernel { return rope_kernel<decltype(unit), kVariant, kFewTokens>; });
}

// Leaves the job planned for the kernel that it returns.
template <Dtype kDtype>
Kernel choose_kernel(Job& job, Grid& grid) {
  constexpr int kVector = kVectorBytes / element_bytes(kDtype);
  const bool backward = is_norm_backward(job);
  if (fits_chunks(job, kVector)) {
    grid = plan(job, kVector);
    const Variant variant = variant_for(job);
    if (backward && !takes_passes(job)) {
      return for_style<kDtype, kVector>(job, [](auto unit) -> Kernel { return norm_backward_kernel<decltype(unit)>; });
    }
    // fp32 is rarely served, and every kernel adds to the build.
    if constexpr (kDtype != Dtype::kFloat32) {
      const bool is_lean = !backward && (variant == Variant::kUsual || variant == Variant::kFused);
      // Narrower chunks give each thread less to do.
      if (is_lean && grid.blocks() <= kMaxBlocksOfFewTokens && fits_chunks(job, kFewTokensChunk)) {
        grid = plan(job, kFewTokensChunk);
        if (variant_for(job) == Variant::kUsual) return forward_kernel<kDtype, kFewTokensChunk, Variant::kUsual, true>(job);
        if (variant_for(job) == Variant::kFused) return forward_kernel<kDtype, kFewTokensChunk, Variant::kFused, true>(job);
        grid = plan(job, kVector);
      }
      if (is_lean && variant == Variant::kFused) return forward_kernel<kDtype, kVector, Variant::kFused>(job);
    }
    if (!backward) {
      if (variant == Variant::kUsual) return forward_kernel<kDtype, kVector, Variant::kUsual>(job);
      if (variant == Variant::kConverting) return forward_kernel<kDtype, kVector, Variant::kConverting>(job);
      return forward_kernel<kDtype, kVector, Variant::kGeneral>(job);
    }
  }
  using Scalars = Unit<kDtype, 1, false, false>;
  grid = plan(job, 1);
  return backward ? norm_backward_kernel<Scalars> : rope_kernel<Scalars, Variant::kGeneral, false>;
}

const char* describe(cudaError_t error) {
  if (error == cudaSuccess) return nullptr;
  static_cast<void>(cudaGetLastError());  // or PyTorch would report it again, against its next kernel
  return cudaGetErrorString(error);
}

}  // namespace

const char* launch(Job& job, int device, void* stream) {
  const auto choose = job.dtype == Dtype::kBFloat16  ? choose_kernel<Dtype::kBFloat16>
                      : job.dtype == Dtype::kFloat16 ? choose_kernel<Dtype::kFloat16>
                                                     : choose_kernel<Dtype::kFloat32>;
  Grid grid;
  const Kernel kernel = choose(job, grid);
  count_strides_in_chunks(job, grid.chunk);
  const dim3 blocks(grid.blocks_per_tile, grid.tiles);
  return describe(launch_kernel(kernel, blocks, dim3(kBlockThreads), job, device, static_cast<cudaStream_t>(stream)));
}

const char* allocate_faults(Faults** faults) {
  // The first call may come while a graph is being captured, which forbids allocation by default.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode));
  const cudaError_t error =
      cudaHostAlloc(reinterpret_cast<void**>(faults), sizeof(Faults), cudaHostAllocPortable | cudaHostAllocMapped);
  static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode));
  if (error == cudaSuccess) **faults = {};
  return describe(error);
}

}  // namespace rope
