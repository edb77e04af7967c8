// Picks a kernel variant and a grid for a job, and launches it.
#include "kernel.cuh"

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
uint64_t block_count(dim3 grid) { return uint64_t{grid.x} * grid.y * grid.z; }

// `strides` is the bitwise or of the byte strides that lead to a run of channels.
bool holds_chunks(const char* data, int64_t strides, int64_t channel_bytes, Dtype dtype, uint32_t chunk) {
  if (data == nullptr) return true;
  const uint32_t alignment = smaller(chunk * element_bytes(dtype), kVectorBytes);
  return channel_bytes == element_bytes(dtype) && (reinterpret_cast<uintptr_t>(data) | strides) % alignment == 0;
}

bool fits_chunks(const Job& job, uint32_t chunk) {
  const auto table_fits = [&](const TablePlane& plane) {
    return holds_chunks(plane.data, plane.batch_bytes | plane.position_bytes, plane.pair_bytes, job.table_dtype, chunk);
  };
  const auto fits = [&](const Operand& operand, Dtype dtype) {
    const int64_t strides = operand.outer_bytes | operand.inner_bytes | operand.head_bytes;
    return holds_chunks(operand.data, strides, operand.channel_bytes, dtype, chunk);
  };
  for (int i = 0; i < job.segment_count; ++i) {
    const Segment& segment = job.segments[i];
    if ((segment.width | segment.rotary_offset | segment.rotary_width / 2) % chunk != 0) return false;
    if (!fits(segment.source, job.dtype) || !fits(segment.output, job.dtype)) return false;
    if (!fits(segment.cache, job.cache_dtype)) return false;
  }
  return table_fits(job.cos) && table_fits(job.sin);
}

dim3 plan_grid(Job& job, uint32_t chunk) {
  const uint32_t tokens_per_tile = larger(smaller(job.tokens, kTokensPerTile), ceil_div(job.tokens, kMaxGridY));
  dim3 grid(0, ceil_div(job.tokens, tokens_per_tile), 1);
  for (int i = 0; i < job.segment_count; ++i) {
    Segment& segment = job.segments[i];
    const bool rest_stays_put = segment.output.data == segment.source.data && segment.cache.data == nullptr;
    segment.rotating_units = segment.rotary_width / (2 * chunk);
    segment.passing_chunks = rest_stays_put ? 0 : (segment.width - segment.rotary_width) / chunk;
    segment.passing_units = ceil_div(segment.passing_chunks, 2);
    const uint32_t units = segment.rotating_units + segment.passing_units;
    segment.threads_per_head = make_divisor(smaller(units, kBlockThreads));
    segment.heads_per_block = kBlockThreads / segment.threads_per_head.value;
    // A sum's blocks run long. With larger tiles they all start early, and none is left as a tail.
    segment.tokens_per_tile = segment.summed_heads != 0 ? 2 * tokens_per_tile : tokens_per_tile;
    job.first_block[i] = grid.x;
    grid.x += ceil_div(segment.tokens_per_tile * segment.heads.value, segment.heads_per_block);
    grid.z = larger(grid.z, ceil_div(units, kBlockThreads));
  }
  for (int i = job.segment_count; i < kMaxSegments; ++i) job.first_block[i] = grid.x;
  job.releases_early = block_count(grid) <= kMaxBlocksToReleaseEarly;
  return grid;
}

bool is_usual(const Job& job) {
  for (int i = 0; i < job.segment_count; ++i) {
    if (job.segments[i].summed_heads != 0) return false;
  }
  return job.table_dtype == Dtype::kFloat32 && (!job.slots.data || job.cache_dtype == job.dtype);
}

using Kernel = void (*)(Job);

template <Dtype kDtype, int kChunk, Variant kVariant>
Kernel kernel_for_style(const Job& job) {
  constexpr Kernel kernels[2][2] = {
      {rope_kernel<kDtype, kChunk, kVariant, false, false>, rope_kernel<kDtype, kChunk, kVariant, false, true>},
      {rope_kernel<kDtype, kChunk, kVariant, true, false>, rope_kernel<kDtype, kChunk, kVariant, true, true>}};
  return kernels[job.reads_interleaved][job.writes_interleaved];
}

template <Dtype kDtype>
cudaError_t launch_as(Job& job, int device, cudaStream_t stream) {
  constexpr int kVector = kVectorBytes / element_bytes(kDtype);
  const bool vectors = fits_chunks(job, kVector);
  const dim3 grid = plan_grid(job, vectors ? kVector : 1);
  const bool few_tokens = block_count(grid) <= kMaxBlocksOfFewTokens;
  const Kernel kernel = !vectors         ? kernel_for_style<kDtype, 1, Variant::kGeneral>(job)
                        : !is_usual(job) ? kernel_for_style<kDtype, kVector, Variant::kGeneral>(job)
                        : few_tokens     ? kernel_for_style<kDtype, kVector, Variant::kFewTokens>(job)
                                         : kernel_for_style<kDtype, kVector, Variant::kUsual>(job);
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
