// The kernel behind every op and gradient but a norm's.
//
// Tokens are cut into tiles (grid y), so that a token's table row is still cached when its other
// tensors need it. Within a tile each block (grid x) serves whole heads of one segment, and a thread
// takes one unit of a head. A head with more units than a block has threads takes several passes.
#pragma once

#include "fp8.cuh"
#include "unit.cuh"

namespace rope {

// Each has only the code that its jobs need, since registers cost bandwidth.
enum class Variant {
  kUsual,       // the table is fp32, and the cache has the activations' dtype
  kFused,       // adds fp8 caches, M-RoPE, and norms whose head fits a warp
  kConverting,  // adds other dtypes of table and cache to kUsual, and sums over heads
  kGeneral,     // all of these, and heads of any width
};

// `kFewTokens` is for a grid so small that the chain of dependent loads decides its time.
template <typename Unit, Variant kVariant, bool kFewTokens>
struct Pass {
  using Bits = Both<typename Unit::Bits>;
  using Channels = typename Unit::Channels;
  static constexpr int kChunk = Unit::kChunk, kChannels = Unit::kChannels;
  static constexpr bool kGeneral = kVariant == Variant::kGeneral;
  static constexpr bool kFuses = kGeneral || kVariant == Variant::kFused;
  static constexpr bool kConverts = kGeneral || kVariant == Variant::kConverting;

  // Addresses found before the wait cost no time, but hold registers that a large fused grid cannot spare.
  template <typename Finder>
  ROPE_DEVICE static auto now_or_later(bool is_needed, Finder find) {
    if constexpr (kFuses && !kFewTokens) {
      return find;
    } else {
      return [found = is_needed ? find() : decltype(find()){}] { return found; };
    }
  }

  // One thread adds the heads in order, so the sum is the same on every run.
  ROPE_DEVICE static void add_later_heads(const Segment& segment, Both<char*> source, float* sums) {
#pragma unroll 1
    for (uint32_t head = 1; head < segment.summed_heads; ++head) {
      float values[kChannels];
      Unit::unpack(Unit::load(source, head * segment.source.head_bytes), values);
#pragma unroll
      for (int i = 0; i < kChannels; ++i) sums[i] += values[i];
    }
  }

  ROPE_DEVICE static float squares_of_later_passes(const Job& job, const Segment& segment, const Work& work) {
    float sum = 0.0f;
#pragma unroll 1
    for (uint32_t unit = work.unit + kBlockThreads; work.exists && unit < unit_count(segment); unit += kBlockThreads) {
      const Channels channels = Unit::read_channels(job, segment, unit);
      float values[kChannels];
      Unit::unpack(Unit::load(Unit::addresses(segment.source, work, channels)), values);
      sum += Unit::dot(values, values, channels);
    }
    return sum;
  }

  // The first pass finds `inverse_rms`, before any of the head is overwritten.
  ROPE_DEVICE static void run(const Job& job, const Segment& segment, const Fusion& fusion, const Work& work,
                              bool is_first_pass, float& inverse_rms) {
    const bool rotates = work.unit < segment.rotating_units, normalizes = kFuses && fusion.weight != nullptr;
    const Channels from = Unit::read_channels(job, segment, work.unit);
    const Channels to = Unit::written_channels(job, segment, work.unit);
    const Both<char*> source = Unit::addresses(segment.source, work, from);
    const auto output = now_or_later(true, [&] { return Unit::addresses(segment.output, work, to); });
    const char* position_address = computed_now(index_address(job.positions, work));
    const auto columns = now_or_later(true, [&] { return Unit::table_columns(job, work); });
    const bool has_cache = segment.cache.data != nullptr;
    const char* slot_address = has_cache ? computed_now(index_address(job.slots, work)) : nullptr;
    const auto first_slot = now_or_later(has_cache, [&] {
      return Unit::addresses(head_address(segment.cache, 0, 0, work.head), segment.cache.channel_bytes, to);
    });
    const bool writes_output =
        segment.output.data != nullptr && (rotates || normalizes || segment.output.data != segment.source.data);
    Index position{job.first_position + work.sequence, 0}, slot{};

    // A thread without work stays for the block's barriers and shuffles.
    if (!Unit::kMayReorder && !normalizes && !work.exists) return;
    if (job.releases_early) release_next_kernel();
    // With a guess at the position, the table's row can be loaded beside the position, not after it.
    const bool guesses = kFewTokens && job.releases_early && rotates && work.exists && job.positions.data != nullptr;
    const uint32_t guess = guesses ? peek(position_address) : 0;
    wait_for_previous_kernel();
    release_next_kernel();

    Bits bits{};
    float scale = 1.0f;
    if (work.exists) {
      if (job.positions.data != nullptr) position.load(position_address, job.positions.is_int64);
      bits = Unit::load(source);
      if (has_cache) slot.load(slot_address, job.slots.is_int64);
      if (kFuses && fusion.scale) scale = in_global_memory<const float>(fusion.scale + work.head * fusion.scale_head_bytes);
    }
    typename Unit::Angles angles;
    const Dtype table_dtype = kConverts ? job.table_dtype : Dtype::kFloat32;
    const auto load_angles = [&](uint32_t row) { Unit::load_angles(job, segment, columns(), row, table_dtype, angles); };
    if (guesses) load_angles(guess);
    // A small grid gains from having all its loads under way at once, and a large one from free registers.
    float weights[kChannels];
#pragma unroll
    for (float& weight : weights) weight = 1.0f;
    if (kFewTokens && normalizes && work.exists) Unit::multiply_by_weights(fusion, from, weights);
    // In place, a reordering style overwrites channels that other threads of the head read.
    if constexpr (Unit::kMayReorder) __syncthreads();
    if (!normalizes && !work.exists) return;

    // A norm comes between the position and the table's row, which meanwhile need not wait.
    if (PREFETCH && !kFewTokens && normalizes && rotates && work.exists) Unit::prefetch_angles(job, columns(), position.low);
    const bool bad_position = is_bad_position(job, position) | ((FUSED_AXES ? kFuses : kGeneral) && work.exists && has_bad_later_axis(job, work));
    const int64_t slot_index = slot.value(job.slots.is_int64);
    const bool is_stored = has_cache && static_cast<uint64_t>(slot_index) < job.slot_count && !bad_position;
    const auto report_faults = [&] {
      if (bad_position) job.faults->bad_position = 1;
      if (has_cache && slot_index >= job.slot_count) job.faults->bad_slot = 1;
    };
    // Reporting first frees registers for a large grid; reporting last shortens a small one's chain.
    if (!kFewTokens && (!normalizes || work.exists)) report_faults();

    const auto write = [&](const Bits& result, const float* unrounded) {
      if (writes_output) Unit::store(output(), 0, result);
      if (!is_stored) return;
      const Division page = divide(slot.low, job.page_size);
      const int64_t slot_bytes = page.quotient * segment.cache.outer_bytes + page.remainder * segment.cache.inner_bytes;
      if (kVariant == Variant::kUsual || job.cache_dtype == Unit::kDtype) {
        Unit::store(first_slot(), slot_bytes, result);
      } else if (kFuses && (!kConverts || job.cache_dtype > Dtype::kByte)) {
        const float reciprocal = 1.0f / scale;
        const auto codes = [&](const float* chunk) { return quantize<kChunk>(chunk, job.cache_dtype, scale, reciprocal); };
        Unit::store(first_slot(), slot_bytes, Both<Chunk<Dtype::kByte, kChunk>>{codes(unrounded), codes(unrounded + kChunk)});
      } else {
        visit_dtype(job.cache_dtype, [&](auto dtype) {
          Unit::store(first_slot(), slot_bytes, Unit::template pack<decltype(dtype)::kValue>(unrounded));
        });
      }
    };

    float values[kChannels];
    if (rotates || normalizes) {
      const bool needs_angles = rotates && work.exists && (!guesses || guess != position.low);
      if constexpr (kFuses || kConverts) Unit::unpack(bits, values);
      if constexpr (kConverts) add_later_heads(segment, source, values);
      if (normalizes) {
        if (kFewTokens && needs_angles) load_angles(position.low);
        const float squares = Unit::dot(values, values, from);
        if (!kFewTokens && work.exists) Unit::multiply_by_weights(fusion, from, values);
        if (is_first_pass) {
          const float later_squares = kGeneral ? squares_of_later_passes(job, segment, work) : 0.0f;
          inverse_rms = rsqrtf(sum_over_head<kGeneral>(squares + later_squares, segment) * fusion.inverse_width + fusion.eps);
        }
        if (!work.exists) return;
#pragma unroll
        for (int i = 0; i < kChannels; ++i) values[i] *= weights[i] * inverse_rms;
      }
      if (!kFuses || rotates) {
        if (!(kFewTokens && normalizes) && (!guesses || guess != position.low)) load_angles(position.low);
        if constexpr (FUSED_AXES ? kFuses : kGeneral) Unit::load_later_axes(job, segment, work, table_dtype, angles);
        if constexpr (!kFuses && !kConverts) Unit::unpack(bits, values);  // after the table's loads are under way
        Unit::rotate(job, angles, bad_position, values);
      }
      write(Unit::pack(values), values);
    } else {
      Unit::unpack(bits, values);
      write(bits, values);
    }
    if constexpr (kFewTokens) report_faults();
  }
};

template <typename Unit, Variant kVariant, bool kFewTokens>
__global__ void __launch_bounds__(kBlockThreads, kVariant == Variant::kFused && !kFewTokens ? FUSED_BLOCKS : 0) rope_kernel(const ROPE_GRID_CONSTANT Job job) {
  const int index = segment_of_block(job);
  const Segment& segment = job.segments[index];
  const uint32_t first_head = (blockIdx.x - job.first_block[index]) * segment.heads_per_block;
  float inverse_rms = 0.0f;
  uint32_t first_unit = 0;
  do {
    const Work work = find_work(job, segment, blockIdx.y, first_head, first_unit);
    Pass<Unit, kVariant, kFewTokens>::run(job, segment, job.fusions[index], work, first_unit == 0, inverse_rms);
    first_unit += kBlockThreads;
  } while (kVariant == Variant::kGeneral && first_unit < unit_count(segment));
}

}  // namespace rope
