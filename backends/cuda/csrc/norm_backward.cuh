// The backward pass of a norm and the rotation after it.
//
// With g the gradient rotated back, w the weight, r = rsqrt(mean(x^2) + eps) and n = x r:
//   dx = r (g w - n mean(g w n)),   dw = the sum of g n over all heads.
// A block serves one group of tokens, and writes its share of dw to a row of its own. No atomic is
// used, so every run adds in the same order.
#pragma once

#include "unit.cuh"

namespace rope {

template <typename Unit>
struct NormBackward {
  using Chunks = typename Unit::Chunks;
  static constexpr int kChunk = Unit::kChunk, kChannels = Unit::kChannels;
  static constexpr bool kTakesPasses = Unit::kScalar;  // the launcher gives it the widest heads

  struct Loaded {
    float input[kChannels], gradient[kChannels], weighted[kChannels];
    float squares, products;  // the unit's share of sum(x^2) and of sum(g w x)
  };

  ROPE_DEVICE static void load(const Job& job, int index, const Work& work, Loaded& unit) {
    const Segment& segment = job.segments[index];
    const Chunks chunks = Unit::written_chunks(job, segment, work.unit);
    Index position{job.first_position + work.sequence, 0};
    position.load(Unit::address(job.positions, work), job.positions.bytes);
    const auto gradient = Unit::load(Unit::addresses(segment.source, work, Unit::read_chunks(job, segment, work.unit)));
    const auto input = Unit::load(Unit::addresses(job.norm_gradients[index].input, work, chunks));

    const bool bad_position = is_bad_position(job, position) | Unit::has_bad_later_axis(job, work);
    if (bad_position) job.faults->bad_position = 1;
    if (work.unit < segment.rotating_units) {
      typename Unit::Angles angles;
      Unit::load_angles(segment, Unit::angle_addresses(job, work, position.low, job.table_dtype), job.table_dtype,
                        angles);
      Unit::load_later_axes(job, segment, work, job.table_dtype, angles);
      Unit::unpack(gradient, unit.gradient);
      Unit::rotate(job, angles, bad_position, unit.gradient);
    } else {
      Unit::unpack(gradient, unit.gradient);
    }
    Unit::load_weights(segment.norm, segment.norm.weight_dtype, chunks, unit.weighted);
#pragma unroll
    for (int i = 0; i < kChannels; ++i)
      unit.weighted[i] = (unit.weighted[i] + segment.norm.weight_offset) * unit.gradient[i];
    Unit::unpack(input, unit.input);
    unit.squares = Unit::dot(unit.input, unit.input, chunks);
    unit.products = Unit::dot(unit.weighted, unit.input, chunks);
  }

  ROPE_DEVICE static void serve_head(const Job& job, int index, const Work& work, float* weight_sums) {
    const Segment& segment = job.segments[index];
    const Norm& norm = segment.norm;
    Loaded unit;
    float squares = 0.0f, products = 0.0f;
    if constexpr (kTakesPasses) {
      // This thread's units of the other passes. It may have those and none in this pass.
      Work other = work;
#pragma unroll 1
      for (other.unit %= kBlockThreads; other.unit < segment.units; other.unit += kBlockThreads) {
        if (!work.has_head || other.unit == work.unit) continue;
        load(job, index, other, unit);
        squares += unit.squares;
        products += unit.products;
      }
    }
    if (work.exists) {
      load(job, index, work, unit);
      squares += unit.squares;
      products += unit.products;
    }
    const float inverse_rms = rsqrtf(sum_over_head<true>(squares, segment) * norm.inverse_width + norm.eps);
    const float along_unit = sum_over_head<true>(products, segment) * norm.inverse_width * inverse_rms;
    if (!work.exists) return;

    float result[kChannels];
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      const float normalized = unit.input[i] * inverse_rms;
      weight_sums[i] += unit.gradient[i] * normalized;
      result[i] = inverse_rms * (unit.weighted[i] - normalized * along_unit);
    }
    const Chunks chunks = Unit::written_chunks(job, segment, work.unit);
    Unit::store(Unit::addresses(segment.output, work, chunks), Unit::pack(result));
  }

  // Adds up the sums of the threads that have the same unit of different heads.
  ROPE_DEVICE static void write_sums(const Job& job, const Segment& segment, uint32_t first_unit, const float* sums,
                                     float* row) {
    __shared__ float all_sums[kChannels][kBlockThreads + 1];  // the spare column spreads them over the banks
    __syncthreads();                                          // the last pass may still be reading
#pragma unroll
    for (int i = 0; i < kChannels; ++i) all_sums[i][threadIdx.x] = sums[i];
    __syncthreads();
    const uint32_t threads = segment.threads_per_head.value;
    for (uint32_t place = threadIdx.x; place < threads * kChannels; place += kBlockThreads) {
      const uint32_t thread = place / kChannels, i = place % kChannels, unit = first_unit + thread;
      const Chunks chunks = Unit::written_chunks(job, segment, unit);
      if (unit >= segment.units || (i >= kChunk && chunks.first == chunks.second)) continue;
      float sum = 0.0f;
      for (uint32_t other = thread; other < kBlockThreads; other += threads) sum += all_sums[i][other];
      row[(i < kChunk ? chunks.first : chunks.second) * kChunk + i % kChunk] = sum;
    }
  }
};

template <typename Unit>
__global__ void __launch_bounds__(kBlockThreads) norm_backward_kernel(const ROPE_GRID_CONSTANT Job parameter) {
  const Job& job = uncopied(parameter);
  const int index = segment_of_block(job);
  const Segment& segment = job.segments[index];
  const uint32_t group = blockIdx.x - job.first_block[index], heads = segment.tokens_per_tile * segment.heads.value;
  float* row = job.norm_gradients[index].weight_sums + uint64_t{group} * segment.width;
  wait_for_previous_kernel();
  release_next_kernel();

  uint32_t first_unit = 0;
  do {
    float sums[Unit::kChannels] = {};
#pragma unroll 1
    for (uint32_t first_head = 0; first_head < heads; first_head += segment.heads_per_block) {
      NormBackward<Unit>::serve_head(job, index, find_work(job, segment, group, first_head, first_unit), sums);
    }
    NormBackward<Unit>::write_sums(job, segment, first_unit, sums, row);
    first_unit += kBlockThreads;
  } while (NormBackward<Unit>::kTakesPasses && first_unit < segment.units);
}

}  // namespace rope
