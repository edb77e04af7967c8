// Picks a kernel for a job, and launches it.
#include "kernel.cuh"
#include "norm_backward.cuh"
#include "plan.h"

namespace rope {
namespace {

using Kernel = void (*)(Job);

// What a planned job needs beyond `Variant::kUsual`.
struct Needs {
  bool cache, axes, fp8, other_dtypes;
  bool norm = false, other_weights = false, sum = false, wide_heads = false;

  explicit Needs(const Job& job) : cache(job.slots.data != nullptr), axes(job.axis_count != 0) {
    const bool casts = cache && job.cache_dtype != job.dtype;
    fp8 = casts && element_bytes(job.cache_dtype) == 1;
    other_dtypes = job.table_dtype != Dtype::kFloat32 || (casts && !fp8);
    for (int i = 0; i < job.segment_count; ++i) {
      const Segment& segment = job.segments[i];
      const bool has_norm = segment.norm.weight != nullptr;
      norm |= has_norm;
      other_weights |= has_norm && segment.norm.weight_dtype != job.dtype;
      sum |= segment.summed_heads != 0;
      wide_heads |= segment.units > (has_norm ? kShuffleLanes : kBlockThreads);
    }
  }

  Variant leanest_variant() const {
    if (wide_heads) return Variant::kGeneral;
    if (sum) return norm || axes || other_dtypes || cache ? Variant::kGeneral : Variant::kSumming;
    if (axes || other_weights) return other_dtypes ? Variant::kGeneral : Variant::kFused;
    if (norm) return other_dtypes ? Variant::kGeneral : Variant::kNormed;
    return fp8 || other_dtypes ? Variant::kConverting : Variant::kUsual;
  }

  // Grids up to this size, counted with whole vectors, are better served by narrower chunks and more threads.
  uint32_t max_blocks_of_few_tokens() const { return norm || axes ? 400 : fp8 ? 64 : 790; }
};

// `pick` maps a `Unit` type, given as a value, to a kernel.
template <Dtype kDtype, int kChunk, typename Picker>
Kernel for_style(const Job& job, Picker pick) {
  if (job.reads_interleaved) {
    return job.writes_interleaved ? pick(Unit<kDtype, kChunk, true, true>{})
                                  : pick(Unit<kDtype, kChunk, true, false>{});
  }
  return job.writes_interleaved ? pick(Unit<kDtype, kChunk, false, true>{})
                                : pick(Unit<kDtype, kChunk, false, false>{});
}

template <Dtype kDtype, int kChunk, Variant kVariant, bool kFewTokens = false>
Kernel forward_kernel(const Job& job) {
  return for_style<kDtype, kChunk>(
      job, [](auto unit) -> Kernel { return rope_kernel<decltype(unit), kVariant, kFewTokens>; });
}

// These two return null if they have no kernel for the job, and otherwise leave it planned for theirs.
template <Dtype kDtype>
Kernel few_tokens_kernel(Job& job, Grid& grid) {
  const Needs needs(job);
  if (grid.blocks() > needs.max_blocks_of_few_tokens() || needs.other_dtypes || needs.sum) return nullptr;
  const uint32_t vector_chunk = grid.chunk;
  grid = plan(job, kNarrowChunk);
  if (Needs(job).wide_heads) {
    grid = plan(job, vector_chunk);
    return nullptr;
  }
  const bool fuses = needs.fp8 || needs.norm || needs.axes;
  return fuses ? forward_kernel<kDtype, kNarrowChunk, Variant::kFused, true>(job)
               : forward_kernel<kDtype, kNarrowChunk, Variant::kUsual, true>(job);
}

template <Dtype kDtype>
Kernel vector_kernel(Job& job, Grid& grid) {
  constexpr int kChunk = kVectorBytes / element_bytes(kDtype);
  if (!fits_chunks(job, kChunk)) return nullptr;
  grid = plan(job, kChunk);
  if (is_norm_backward(job)) {
    if (takes_passes(job)) return nullptr;
    return for_style<kDtype, kChunk>(job, [](auto unit) -> Kernel { return norm_backward_kernel<decltype(unit)>; });
  }
  const Variant variant = Needs(job).leanest_variant();
  if constexpr (kDtype != Dtype::kFloat32) {  // fp32 is rarely served, and every kernel adds to the build
    if (const Kernel kernel = few_tokens_kernel<kDtype>(job, grid)) return kernel;
    if (variant == Variant::kConverting) return forward_kernel<kDtype, kChunk, Variant::kConverting>(job);
    if (variant == Variant::kSumming) return forward_kernel<kDtype, kChunk, Variant::kSumming>(job);
    if (variant == Variant::kNormed) return forward_kernel<kDtype, kChunk, Variant::kNormed>(job);
    if (variant == Variant::kFused) return forward_kernel<kDtype, kChunk, Variant::kFused>(job);
  }
  return variant == Variant::kUsual ? forward_kernel<kDtype, kChunk, Variant::kUsual>(job)
                                    : forward_kernel<kDtype, kChunk, Variant::kGeneral>(job);
}

template <Dtype kDtype>
Kernel choose_kernel(Job& job, Grid& grid) {
  if (const Kernel kernel = vector_kernel<kDtype>(job, grid)) return kernel;
  using Scalars = Unit<kDtype, 1, false, false>;
  grid = plan(job, 1);
  return is_norm_backward(job) ? norm_backward_kernel<Scalars> : rope_kernel<Scalars, Variant::kGeneral, false>;
}

const char* describe(cudaError_t error) {
  if (error == cudaSuccess) return nullptr;
  static_cast<void>(cudaGetLastError());  // or PyTorch would report it again, against its next kernel
  return cudaGetErrorString(error);
}

// The first call may come while a graph is being captured, which by default forbids allocation and the like.
class RelaxedCapture {
 public:
  RelaxedCapture() { static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode_)); }
  ~RelaxedCapture() { static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode_)); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

__global__ void do_nothing(Job) {}

}  // namespace

const char* launch(Job& job, int device, void* stream) {
  const auto choose = job.dtype == Dtype::kBFloat16  ? choose_kernel<Dtype::kBFloat16>
                      : job.dtype == Dtype::kFloat16 ? choose_kernel<Dtype::kFloat16>
                                                     : choose_kernel<Dtype::kFloat32>;
  Grid grid;
  const Kernel kernel = choose(job, grid);
  if (kCanPrefetch) plan_lookahead(job, grid);
  count_strides_in_chunks(job, grid.chunk);
  const dim3 blocks(grid.blocks_per_tile, grid.tiles);
  return describe(launch_kernel(kernel, blocks, dim3(kBlockThreads), job, device, static_cast<cudaStream_t>(stream)));
}

const char* allocate_faults(Faults** faults) {
  const RelaxedCapture relaxed;
  const cudaError_t error =
      cudaHostAlloc(reinterpret_cast<void**>(faults), sizeof(Faults), cudaHostAllocPortable | cudaHostAllocMapped);
  if (error == cudaSuccess) **faults = {};
  return describe(error);
}

// A driver that is older than the compiler, or a GPU that the code was not built for, fails here.
// The stream is a new one, so that the launch stays out of any graph that is being captured.
const char* prove_launch(int device) {
  const RelaxedCapture relaxed;
  cudaStream_t stream;
  cudaError_t error = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  if (error != cudaSuccess) return describe(error);
  Job job{};
  error = launch_kernel(do_nothing, dim3(1), dim3(1), job, device, stream);
  static_cast<void>(cudaStreamDestroy(stream));
  return describe(error);
}

}  // namespace rope
