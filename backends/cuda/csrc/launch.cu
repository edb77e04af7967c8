// Picks a kernel variant and a grid for a job, and launches it.
#include "kernel.cuh"
#include "norm_backward.cuh"

namespace rope {
namespace {

constexpr uint32_t kTokensPerTile = 16;
// A grid this small finishes sooner than the next kernel can be launched, so it asks for that launch
// before its own wait. For a larger one, the next kernel's waiting blocks would only get in the way.
constexpr uint32_t kMaxBlocksToReleaseEarly = 64;
constexpr uint32_t kMaxBlocksOfFewTokens = 256;
constexpr uint32_t kMaxGridY = 65535;

uint32_t ceil_div(uint32_t number, uint32_t divisor) { return (number + divisor - 1) / divisor; }
uint32_t smaller(uint32_t a, uint32_t b) { return a < b ? a : b; }
uint32_t larger(uint32_t a, uint32_t b) { return a > b ? a : b; }
uint64_t block_count(dim3 grid) { return uint64_t{grid.x} * grid.y; }

// `strides` is the bitwise or of the byte strides that lead to a run of channels.
bool holds_chunks(const char* data, int64_t strides, int64_t channel_bytes, Dtype dtype, uint32_t chunk) {
  if (data == nullptr) return true;
  const uint32_t alignment = smaller(chunk * element_bytes(dtype), kVectorBytes);
  return channel_bytes == element_bytes(dtype) && (reinterpret_cast<uintptr_t>(data) | strides) % alignment == 0;
}

bool is_norm_backward(const Job& job) { return job.norm_gradients[0].weight_sums != nullptr; }

bool fits_chunks(const Job& job, uint32_t chunk) {
  const auto plane_fits = [&](const TablePlane& plane, Dtype dtype) {
    return holds_chunks(plane.data, plane.batch_bytes | plane.position_bytes, plane.pair_bytes, dtype, chunk);
  };
  const auto fits = [&](const Operand& operand, Dtype dtype) {
    const int64_t strides = operand.outer_bytes | operand.inner_bytes | operand.head_bytes;
    return holds_chunks(operand.data, strides, operand.channel_bytes, dtype, chunk);
  };
  for (int i = 0; i < job.segment_count; ++i) {
    const Segment& segment = job.segments[i];
    const Fusion& fusion = job.fusions[i];
    if ((segment.width | segment.rotary_offset | segment.rotary_width / 2) % chunk != 0) return false;
    if (!fits(segment.source, job.dtype) || !fits(segment.output, job.dtype)) return false;
    if (!fits(segment.cache, job.cache_dtype)) return false;
    if (!holds_chunks(fusion.weight, 0, fusion.weight_channel_bytes, fusion.weight_dtype, chunk)) return false;
    if (is_norm_backward(job) && !fits(job.norm_gradients[i].input, job.dtype)) return false;
  }
  return plane_fits(job.cos, job.table_dtype) && plane_fits(job.sin, job.table_dtype) &&
         plane_fits(job.axis_masks, Dtype::kByte);
}

// Shares out each segment's heads among a block's threads. False if some head takes a block several passes.
bool plan_units(Job& job, uint32_t chunk) {
  bool single_pass = true;
  for (int i = 0; i < job.segment_count; ++i) {
    Segment& segment = job.segments[i];
    const bool has_norm = job.fusions[i].weight != nullptr;
    const bool rest_stays_put = segment.output.data == segment.source.data && !segment.cache.data && !has_norm;
    segment.rotating_units = segment.rotary_width / (2 * chunk);
    segment.passing_chunks = rest_stays_put ? 0 : (segment.width - segment.rotary_width) / chunk;
    segment.passing_units = ceil_div(segment.passing_chunks, 2);
    const uint32_t units = segment.rotating_units + segment.passing_units;
    segment.threads_per_head = make_divisor(smaller(units, kBlockThreads));
    // A head's threads add up their squares by shuffles, which need a power of two.
    if (has_norm) segment.threads_per_head = make_divisor(1u << segment.threads_per_head.shift);
    segment.heads_per_block = kBlockThreads / segment.threads_per_head.value;
    single_pass &= units <= kBlockThreads;
  }
  return single_pass;
}

dim3 plan_grid(Job& job) {
  const uint32_t tokens_per_tile = larger(smaller(job.tokens, kTokensPerTile), ceil_div(job.tokens, kMaxGridY));
  dim3 grid(0, is_norm_backward(job) ? 1 : ceil_div(job.tokens, tokens_per_tile), 1);
  for (int i = 0; i < job.segment_count; ++i) {
    Segment& segment = job.segments[i];
    job.first_block[i] = grid.x;
    if (is_norm_backward(job)) {
      segment.tokens_per_tile = ceil_div(job.tokens, job.norm_gradients[i].groups);
      grid.x += job.norm_gradients[i].groups;
    } else {
      // A sum's blocks run long. With larger tiles they all start early, and none is left as a tail.
      segment.tokens_per_tile = segment.summed_heads != 0 ? 2 * tokens_per_tile : tokens_per_tile;
      grid.x += ceil_div(segment.tokens_per_tile * segment.heads.value, segment.heads_per_block);
    }
  }
  for (int i = job.segment_count; i < kMaxSegments; ++i) job.first_block[i] = grid.x;
  job.releases_early = block_count(grid) <= kMaxBlocksToReleaseEarly;
  return grid;
}

// The leanest variant that has all the code that a job of single passes needs.
Variant variant_for(const Job& job) {
  const bool quantizes = job.slots.data != nullptr && element_bytes(job.cache_dtype) == 1;
  bool fuses = quantizes || job.axis_count != 0;
  bool converts = job.table_dtype != Dtype::kFloat32 || (job.slots.data && job.cache_dtype != job.dtype && !quantizes);
  for (int i = 0; i < job.segment_count; ++i) {
    converts |= job.segments[i].summed_heads != 0;
    if (job.fusions[i].weight == nullptr) continue;
    if (job.segments[i].threads_per_head.value > kShuffleLanes) return Variant::kGeneral;
    fuses = true;
  }
  if ((!FUSED_AXES && job.axis_count) || (fuses && converts)) return Variant::kGeneral;
  return fuses ? Variant::kFused : converts ? Variant::kConverting : Variant::kUsual;
}

using Kernel = void (*)(Job);

// `pick` maps a `Unit` type, given as a value, to a kernel.
template <Dtype kDtype, typename Picker>
Kernel for_style(const Job& job, Picker pick) {
  constexpr int kChunk = kVectorBytes / element_bytes(kDtype);
  if (job.reads_interleaved) {
    return job.writes_interleaved ? pick(Unit<kDtype, kChunk, true, true>{}) : pick(Unit<kDtype, kChunk, true, false>{});
  }
  return job.writes_interleaved ? pick(Unit<kDtype, kChunk, false, true>{}) : pick(Unit<kDtype, kChunk, false, false>{});
}

template <Dtype kDtype, Variant kVariant, bool kFewTokens = false>
Kernel vector_kernel(const Job& job) {
  return for_style<kDtype>(job, [](auto unit) -> Kernel { return rope_kernel<decltype(unit), kVariant, kFewTokens>; });
}

template <Dtype kDtype>
Kernel forward_kernel(const Job& job, Variant variant, bool few_tokens) {
  if (variant == Variant::kUsual) {
    return few_tokens ? vector_kernel<kDtype, Variant::kUsual, true>(job) : vector_kernel<kDtype, Variant::kUsual>(job);
  }
  if constexpr (kDtype != Dtype::kFloat32) {  // fp32 is rarely served, and every kernel adds to the build
    if (variant == Variant::kFused) {
      return few_tokens ? vector_kernel<kDtype, Variant::kFused, true>(job) : vector_kernel<kDtype, Variant::kFused>(job);
    }
  }
  return variant == Variant::kConverting ? vector_kernel<kDtype, Variant::kConverting>(job)
                                         : vector_kernel<kDtype, Variant::kGeneral>(job);
}

template <Dtype kDtype>
cudaError_t launch_as(Job& job, int device, cudaStream_t stream) {
  using Scalars = Unit<kDtype, 1, false, false>;
  constexpr int kVector = kVectorBytes / element_bytes(kDtype);
  const bool backward = is_norm_backward(job);
  bool vectors = fits_chunks(job, kVector);
  const bool single_pass = plan_units(job, vectors ? kVector : 1);
  if (backward && vectors && !single_pass) {
    vectors = false;
    plan_units(job, 1);
  }
  const dim3 grid = plan_grid(job);
  Kernel kernel;
  if (!vectors) {
    kernel = backward ? norm_backward_kernel<Scalars> : rope_kernel<Scalars, Variant::kGeneral, false>;
  } else if (backward) {
    kernel = for_style<kDtype>(job, [](auto unit) -> Kernel { return norm_backward_kernel<decltype(unit)>; });
  } else {
    const Variant variant = single_pass ? variant_for(job) : Variant::kGeneral;
    kernel = forward_kernel<kDtype>(job, variant, block_count(grid) <= kMaxBlocksOfFewTokens);
  }
  return launch_kernel(kernel, grid, dim3(kBlockThreads), job, device, stream);
}

const char* describe(cudaError_t error) {
  if (error == cudaSuccess) return nullptr;
  static_cast<void>(cudaGetLastError());  // or PyTorch would report it again, against its next kernel
  return cudaGetErrorString(error);
}

}  // namespace

const char* launch(Job& job, int device, void* stream) {
  const auto launcher = job.dtype == Dtype::kBFloat16  ? launch_as<Dtype::kBFloat16>
                        : job.dtype == Dtype::kFloat16 ? launch_as<Dtype::kFloat16>
                                                       : launch_as<Dtype::kFloat32>;
  return describe(launcher(job, device, static_cast<cudaStream_t>(stream)));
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
