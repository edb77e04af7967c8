// The kernel behind every op and gradient but a norm's.
//
// Tokens are cut into tiles (grid y), so that a token's table row is still cached when its other
// tensors need it. Within a tile each block (grid x) serves whole heads of one segment, and a thread
// takes one unit of a head. A head with more units than a block has threads takes several passes.
#pragma once

#include "fp8.cuh"
#include "unit.cuh"

namespace rope {

// Each has only the code that its jobs need, since registers and instructions cost bandwidth.
enum class Variant {
  kUsual,       // the table is fp32, and the cache has the activations' dtype
  kConverting,  // adds any dtype of table and of cache
  kFused,       // adds to kUsual fp8 caches, M-RoPE, sums over heads, and norms whose head fits a warp
  kGeneral,     // all of these, and heads of any width
};

// `kFewTokens` is for a grid so small that one thread's chain of loads and instructions decides its time.
template <typename Unit, Variant kVariant, bool kFewTokens>
struct Pass {
  using Bits = typename Unit::Bits;
  using Chunks = typename Unit::Chunks;
  using Offsets = Both<typename Unit::Offset>;
  static constexpr int kChunk = Unit::kChunk, kChannels = Unit::kChannels;
  static constexpr uint32_t kNoSlot = ~0u;
  static constexpr bool kGeneral = kVariant == Variant::kGeneral;
  static constexpr bool kFuses = kGeneral || kVariant == Variant::kFused;
  static constexpr bool kConverts = kGeneral || kVariant == Variant::kConverting;

  template <typename Address>
  ROPE_DEVICE static Both<Address> now(Both<Address> addresses) {
    return {computed_now(addresses.first), computed_now(addresses.second)};
  }

  ROPE_DEVICE static bool streams(const Job& job) { return !kFewTokens && !Unit::kScalar && job.streams; }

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
    for (uint32_t unit = work.unit + kBlockThreads; kGeneral && work.exists && unit < segment.units; unit += kBlockThreads) {
      const Chunks chunks = Unit::read_chunks(job, segment, unit);
      float values[kChannels];
      Unit::unpack(Unit::load(Unit::addresses(segment.source, work, chunks)), values);
      squares += Unit::dot(values, values, chunks);
    }
    return rsqrtf(sum_over_head<kGeneral>(squares, segment) * segment.norm.inverse_width + segment.norm.eps);
  }

  ROPE_DEVICE static void store_by_slot(const Job& job, const Operand& cache, Offsets within_row,
                                        uint32_t slot, const Both<Bits>& bits, const float* unrounded, float scale) {
    const Division page = divide(slot, job.page_size);
    const int64_t offset = page.quotient * cache.outer + page.remainder * cache.inner;  // a pool may pass 32 bits
    const auto store = [&](auto stored) {
      using Stored = decltype(stored.first);
      Stored* row = reinterpret_cast<Stored*>(cache.data) + offset;
      Unit::store(Unit::template at<Stored>(row, within_row), stored, streams(job));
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
  ROPE_DEVICE static void run(const Job& job, const Segment& segment, const Work& work, bool is_first_pass,
                              float& inverse_rms) {
    const bool normalizes = kFuses && segment.norm.weight != nullptr;
    // A thread without work stays for the block's barriers and shuffles.
    if (!Unit::kMayReorder && !normalizes && !work.exists) return;
    const bool exists = (!Unit::kMayReorder && !kFuses) || work.exists;
    const bool rotates = exists && work.unit < segment.rotating_units;
    const Chunks from = Unit::read_chunks(job, segment, work.unit), to = Unit::written_chunks(job, segment, work.unit);
    const Both<Bits*> source = now(Unit::addresses(segment.source, work, from));
    const Offsets output = now(Unit::offsets(segment.output, work, to));
    const Offsets cached = now(Unit::offsets(Unit::times(work.head, segment.cache.head), segment.cache.channel, to));
    const char* position_address = computed_now(Unit::address(job.positions, work));
    const char* slot_address = computed_now(Unit::address(job.slots, work));

    // With a guess at the position, the table's row can be loaded beside the position, not after it.
    const bool guesses = kFewTokens && job.releases_early && rotates && job.positions.bytes != 0;
    const uint32_t guess = guesses ? peek(position_address) : 0;
    if (job.releases_early && !(RELEASE_TOP && kFewTokens)) release_next_kernel();
    const Dtype table_dtype = kConverts ? job.table_dtype : Dtype::kFloat32;
    Both<const char*> guessed_row{}, weight_addresses = Unit::weight_addresses(segment.norm, from);
    if constexpr (kFewTokens) guessed_row = now(Unit::angle_addresses(job, work, guess, table_dtype));
    if constexpr (kFewTokens && kFuses) weight_addresses = now(weight_addresses);
    if (FENCE2 && kFewTokens && job.releases_early == 2) release_next_kernel();
    wait_for_previous_kernel();
    release_next_kernel();

    Index position{job.first_position + work.sequence, 0}, slot{kNoSlot, kNoSlot};
    Both<Bits> bits{};
    float scale = 1.0f, weights[kChannels];
    if (exists) {
      position.load(position_address, job.positions.bytes);
      bits = Unit::load(source);
      slot.load(slot_address, segment.slot_bytes);
      if (kVariant != Variant::kUsual && segment.scale) scale = in_global_memory<const float>(segment.scale + Unit::times(work.head, segment.scale_stride));
    }
    typename Unit::Angles angles;
    const auto load_angles = [&] {
      Unit::load_angles(segment, Unit::angle_addresses(job, work, position.low, table_dtype), table_dtype, angles);
    };
    if (guesses) Unit::load_angles(segment, guessed_row, table_dtype, angles);
    // A small grid gains from having all its loads under way at once, and a large one from free registers.
    if (kFewTokens && normalizes && exists) Unit::load_weights(segment.norm, weight_addresses, weights);
    // In place, a reordering style overwrites channels that other threads of the head read.
    if constexpr (Unit::kMayReorder) __syncthreads();
    constexpr bool kAnglesFirst = kFewTokens || (EARLY_TABLE && kVariant == Variant::kFused);
    if (kAnglesFirst && rotates && (!guesses || guess != position.low)) load_angles();
    const bool bad_position = is_bad_position(job, position) | (kFuses && exists && Unit::has_bad_later_axis(job, work));
    const int64_t slot_index = slot.value(segment.slot_bytes);
    const uint32_t stored_slot = computed_now(static_cast<uint64_t>(slot_index) < job.slot_count && !bad_position ? slot.low : kNoSlot);
    const auto report_faults = [&] {
      if (exists && bad_position) job.faults->bad_position = 1;
      if (slot_index >= job.slot_count) job.faults->bad_slot = 1;
    };
    // Reporting first frees registers for a large grid; reporting last shortens a small one's chain.
    if constexpr (!kFewTokens) report_faults();

    float values[kChannels];
    if (rotates || normalizes) {
      if constexpr (kFuses) {
        Unit::unpack(bits, values);
        if (!kFewTokens && segment.summed_heads != 0) add_later_heads(segment, source, values);
      }
      if (normalizes) {
        if (is_first_pass) inverse_rms = find_inverse_rms(job, segment, work, Unit::dot(values, values, from));
        if (!exists) return;
        if constexpr (!kFewTokens) Unit::load_weights(segment.norm, weight_addresses, weights);
        const float offset = segment.norm.weight_offset * inverse_rms;
#pragma unroll
        for (int i = 0; i < kChannels; ++i) values[i] *= fmaf(weights[i], inverse_rms, offset);
      }
      if (!kFuses || rotates) {
        if (!kAnglesFirst) load_angles();
        if constexpr (kFuses) Unit::load_later_axes(job, segment, work, table_dtype, angles);
        if constexpr (!kFuses) Unit::unpack(bits, values);  // after the table's loads are under way
        Unit::rotate(job, angles, bad_position, values);
      }
      bits = Unit::pack(values);
    } else {
      if (!exists) return;
      Unit::unpack(bits, values);
    }

    if (work.unit < segment.output_units) Unit::store(Unit::at(segment.output.data, output), bits, streams(job));
    if (stored_slot != kNoSlot) store_by_slot(job, segment.cache, cached, stored_slot, bits, values, scale);
    if constexpr (kFewTokens) report_faults();
  }
};

template <typename Unit, Variant kVariant, bool kFewTokens>
__global__ void __launch_bounds__(kBlockThreads, kFewTokens ? 0 : kVariant == Variant::kFused ? FUSED_BLOCKS : kVariant == Variant::kConverting ? CONV_BLOCKS : 0) rope_kernel(const ROPE_GRID_CONSTANT Job job) {
  if (RELEASE_TOP && kFewTokens && job.releases_early) release_next_kernel();
  const int index = segment_of_block(job);
  const Segment& segment = job.segments[index];
  const uint32_t first_head = (blockIdx.x - job.first_block[index]) * segment.heads_per_block;
  float inverse_rms = 0.0f;
  uint32_t first_unit = 0;
  do {
    const Work work = find_work(job, segment, blockIdx.y, first_head, first_unit);
    Pass<Unit, kVariant, kFewTokens>::run(job, segment, work, first_unit == 0, inverse_rms);
    first_unit += kBlockThreads;
  } while (kVariant == Variant::kGeneral && first_unit < segment.units);
}

}  // namespace rope
