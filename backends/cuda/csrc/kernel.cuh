// The kernel behind every op and gradient but a norm's.
//
// Tokens are cut into tiles (grid y), so that a token's table row is still cached when its other
// tensors need it. Within a tile each block (grid x) serves whole heads of one segment, and a thread
// takes one unit of a head. A head with more units than a block has threads takes several passes.
#pragma once

#include "fp8.cuh"
#include "inputs.cuh"
#include "lookahead.cuh"

namespace rope {

// Each has only the code that its jobs need, since registers and instructions cost bandwidth.
enum class Variant {
  kUsual,       // the table is fp32, and the cache has the activations' dtype
  kConverting,  // adds any dtype of table and of cache
  kSumming,     // adds to kUsual sums over heads, and has no cache
  kNormed,      // adds to kUsual fp8 caches, and norms whose head fits a warp and whose weight has its dtype
  kFused,       // adds to kNormed any dtype of weight, and M-RoPE
  kGeneral,     // all of these, and heads of any width
};

// `kFewTokens` is for a grid so small that one thread's chain of loads and instructions decides its time.
template <typename Unit, Variant kVariant, bool kFewTokens>
struct Pass {
  using Bits = typename Unit::Bits;
  using Chunks = typename Unit::Chunks;
  using Offsets = Both<typename Unit::Offset>;
  static constexpr int kChunk = Unit::kChunk, kChannels = Unit::kChannels;
  static constexpr bool kGeneral = kVariant == Variant::kGeneral;
  static constexpr bool kFuses = kGeneral || kVariant == Variant::kFused;
  static constexpr bool kNormalizes = kFuses || kVariant == Variant::kNormed;
  static constexpr bool kConverts = kGeneral || kVariant == Variant::kConverting;
  static constexpr bool kSums = kGeneral || kVariant == Variant::kSumming;

  // One thread adds the heads in order, so the sum is the same on every run.
  ROPE_DEVICE static void add_later_heads(const Segment& segment, Both<Bits*> source, float* sums) {
#pragma unroll 1
    for (uint32_t head = 1; head < segment.summed_heads; ++head) {
      source = {source.first + segment.source.head, source.second + segment.source.head};
      float values[kChannels];
      Unit::unpack(Unit::load(source), values);
#pragma unroll
      for (int i = 0; i < kChannels; ++i) sums[i] += values[i];
    }
  }

  ROPE_DEVICE static float find_inverse_rms(const Job& job, const Segment& segment, const Work& work, float squares) {
#pragma unroll 1
    for (uint32_t unit = work.unit + kBlockThreads; kGeneral && work.exists && unit < segment.units;
         unit += kBlockThreads) {
      const Chunks chunks = Unit::read_chunks(job, segment, unit);
      float values[kChannels];
      Unit::unpack(Unit::load(Unit::addresses(segment.source, work, chunks)), values);
      squares += Unit::dot(values, values, chunks);
    }
    return rsqrtf(sum_over_head<kGeneral>(squares, segment) * segment.norm.inverse_width + segment.norm.eps);
  }

  ROPE_DEVICE static void store_by_slot(const Job& job, const Operand& cache, Offsets within_row, uint32_t slot,
                                        const Both<Bits>& bits, const float* unrounded, float scale) {
    const Division page = divide(slot, job.page_size);
    const int64_t offset = page.quotient * cache.outer + page.remainder * cache.inner;  // a pool may pass 32 bits
    const auto store = [&](auto stored) {
      using Stored = decltype(stored.first);
      Stored* row = reinterpret_cast<Stored*>(cache.data) + offset;
      Unit::store(Unit::template at<Stored>(row, within_row), stored);
    };
    if (kVariant == Variant::kUsual || job.cache_dtype == Unit::kDtype) {
      store(bits);
    } else if (!kConverts || job.cache_dtype > Dtype::kByte) {
      Both<Chunk<Dtype::kByte, kChunk>> codes;
      quantize(unrounded, scale, job.cache_dtype, codes.first, codes.second);
      store(codes);
    } else {
      visit_dtype(job.cache_dtype, [&](auto dtype) { store(Unit::template pack<decltype(dtype)::kValue>(unrounded)); });
    }
  }

  // The first pass finds `inverse_rms`, before any of the head is overwritten.
  ROPE_DEVICE static void run(const Job& job, const Segment& segment, Work work, bool is_first_pass,
                              float& inverse_rms) {
    const bool normalizes = kNormalizes && segment.norm.weight != nullptr;
    // A thread without work stays for the block's barriers and shuffles.
    if (!Unit::kMayReorder && !normalizes && !work.exists) return;
    if constexpr (!Unit::kMayReorder && !kNormalizes) work.exists = true;
    const bool exists = work.exists, rotates = exists && work.unit < segment.rotating_units;
    const Chunks from = Unit::read_chunks(job, segment, work.unit), to = Unit::written_chunks(job, segment, work.unit);
    const Offsets output = both_computed_now(Unit::offsets(segment.output, work, to));
    const Offsets cached =
        both_computed_now(Unit::offsets(Unit::times(work.head, segment.cache.head), segment.cache.channel, to));
    Inputs<Unit> inputs;
    if constexpr (kFewTokens && kFuses) {
      inputs.load_everything(job, segment, work, from);
    } else if constexpr (kFewTokens) {
      inputs.load_with_angles(job, segment, work, from);
    } else {
      inputs.template load<kNormalizes || kConverts>(job, segment, work, from);
    }
    Both<Bits>& bits = inputs.bits;
    const Index position = inputs.position, slot = inputs.slot;
    // In place, a reordering style overwrites channels that other threads of the head read.
    if constexpr (Unit::kMayReorder) __syncthreads();

    const bool bad_position =
        is_bad_position(job, position) | (kFuses && exists && Unit::has_bad_later_axis(job, work));
    const int64_t slot_index = slot.value(segment.slot_bytes);
    const uint32_t stored_slot =
        computed_now(static_cast<uint64_t>(slot_index) < job.slot_count && !bad_position ? slot.low : kNoSlot);
    const auto report_faults = [&] {
      if (exists && bad_position) job.faults->bad_position = 1;
      if (slot_index >= job.slot_count) job.faults->bad_slot = 1;
    };
    // Reporting first frees registers for a large grid; reporting last shortens a small one's chain.
    if constexpr (!kFewTokens) report_faults();

    float values[kChannels];
    if (rotates || normalizes) {
      if constexpr (kNormalizes || kSums) Unit::unpack(bits, values);
      if (kSums && segment.summed_heads != 0)
        add_later_heads(segment, Unit::addresses(segment.source, work, from), values);
      if (normalizes) {
        const float squares = exists ? Unit::dot(values, values, from) : 0.0f;
        if (is_first_pass) inverse_rms = find_inverse_rms(job, segment, work, squares);
        if (!exists) return;
        float weights[kChannels];
        if constexpr (kFewTokens) {
          Unit::unpack_weights(inputs.weights, segment.norm.weight_dtype, weights);
        } else {
          Unit::load_weights(segment.norm, kFuses ? segment.norm.weight_dtype : Unit::kDtype, from, weights);
        }
        const float offset = segment.norm.weight_offset * inverse_rms;
#pragma unroll
        for (int i = 0; i < kChannels; ++i) values[i] *= fmaf(weights[i], inverse_rms, offset);
      }
      if (!kNormalizes || rotates) {
        const Dtype table_dtype = kConverts ? job.table_dtype : Dtype::kFloat32;
        if constexpr (!kFewTokens) {
          Unit::load_angles(segment, Unit::angle_addresses(job, work, position.low, table_dtype), table_dtype,
                            inputs.angles);
        }
        if constexpr (kFuses) Unit::load_later_axes(job, segment, work, table_dtype, inputs.angles);
        if constexpr (!kNormalizes && !kSums) Unit::unpack(bits, values);  // after the table's loads are under way
        Unit::rotate(job, inputs.angles, bad_position, values);
      }
      bits = Unit::pack(values);
    } else {
      if (!exists) return;
      Unit::unpack(bits, values);
    }

    if (work.unit < segment.output_units) Unit::store(Unit::at(segment.output.data, output), bits);
    if (kVariant != Variant::kSumming && stored_slot != kNoSlot)
      store_by_slot(job, segment.cache, cached, stored_slot, bits, values, inputs.scale);
    if constexpr (kFewTokens) report_faults();
  }
};

// Blocks that must fit one of NVIDIA's multiprocessors: 10 leave a thread 48 registers, and 9 leave it 56.
constexpr int min_blocks(Variant variant) {
  return variant == Variant::kNormed ? 10 : variant == Variant::kFused ? 9 : 0;
}

template <typename Unit, Variant kVariant, bool kFewTokens>
__global__ void __launch_bounds__(kBlockThreads, ROPE_DEVICE_ARCH >= 800 && !kFewTokens ? min_blocks(kVariant) : 0)
    rope_kernel(const ROPE_GRID_CONSTANT Job parameter) {
  const Job& job = uncopied(parameter);
  if constexpr (kCanPrefetch && Unit::kWholeVectors) {
    if (blockIdx.x == job.lookahead_block) return prefetch_later_rows<Unit>(job);
  }
  const int index = segment_of_block(job);
  const Segment& segment = job.segments[index];
  const uint32_t first_head = (blockIdx.x - job.first_block[index]) * segment.heads_per_block;
  float inverse_rms = 0.0f;
  uint32_t first_unit = 0;
  do {
    const Work work = find_work(job, segment, blockIdx.y, first_head, first_unit);
    if (kVariant == Variant::kSumming && segment.summed_heads == 0) {
      Pass<Unit, Variant::kUsual, kFewTokens>::run(job, segment, work, true, inverse_rms);
    } else {
      Pass<Unit, kVariant, kFewTokens>::run(job, segment, work, first_unit == 0, inverse_rms);
    }
    first_unit += kBlockThreads;
  } while (kVariant == Variant::kGeneral && first_unit < segment.units);
}

}  // namespace rope
