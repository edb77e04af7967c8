// The one kernel behind every op.
//
// Tokens are cut into tiles (grid y), so that a token's table row is still cached when its other
// tensors need it. Within a tile each block (grid x) serves whole heads of one segment. A thread
// takes one unit of a head: two chunks, which either rotate together or pass through. Heads with
// more units than a block has threads continue along grid z. Nothing depends on the warp size.
#pragma once

#include <type_traits>

#include "chunk.cuh"

namespace rope {

struct Division {
  uint32_t quotient, remainder;
};

ROPE_DEVICE Division divide(uint32_t number, const Divisor& divisor) {
  const uint32_t quotient = (__umulhi(number, divisor.multiplier) + number) >> divisor.shift;
  return {quotient, number - quotient * divisor.value};
}

struct Work {
  bool exists;
  uint32_t batch, sequence, head, unit;
};

ROPE_DEVICE Work find_work(const Job& job, const Segment& segment, uint32_t block) {
  const Division thread = divide(threadIdx.x, segment.threads_per_head);
  const Division head = divide(block * segment.heads_per_block + thread.quotient, segment.heads);
  const uint32_t token = blockIdx.y * segment.tokens_per_tile + head.quotient;
  const uint32_t unit = blockIdx.z * kBlockThreads + thread.remainder;
  const Division place = divide(token, job.sequence_length);
  const bool exists = thread.quotient < segment.heads_per_block && head.quotient < segment.tokens_per_tile &&
                      token < job.tokens && unit < segment.rotating_units + segment.passing_units;
  return {exists, place.quotient, place.remainder, head.remainder, unit};
}

ROPE_DEVICE char* head_address(const Operand& operand, uint32_t outer, uint32_t inner, uint32_t head) {
  return operand.data + outer * operand.outer_bytes + inner * operand.inner_bytes + head * operand.head_bytes;
}

ROPE_DEVICE const char* index_address(const Indices& indices, const Work& work) {
  return indices.data + work.batch * indices.batch_bytes + work.sequence * indices.sequence_bytes;
}

// An int32 or int64 as loaded. Widening it at once would stall the loads that follow.
struct alignas(8) Index {
  uint32_t low, high;

  ROPE_DEVICE void load(const char* address, bool is_int64) {
    if (is_int64) {
      *this = in_global_memory<const Index>(address);
    } else {
      low = in_global_memory<const uint32_t>(address);
    }
  }

  ROPE_DEVICE int64_t value(bool is_int64) const {
    const uint32_t extension = is_int64 ? high : static_cast<int32_t>(low) >> 31;
    return static_cast<int64_t>(uint64_t{extension} << 32 | low);
  }
};

// One value for each of a unit's two chunks.
template <typename Value>
struct Both {
  Value first, second;
};

// Each has only the code that its jobs need, since registers cost bandwidth.
enum class Variant {
  kUsual,      // the table is fp32, the cache has the activations' dtype, and nothing is summed
  kFewTokens,  // the same, for a grid so small that the chain of dependent loads decides its time
  kGeneral,
};

template <Dtype kDtype, int kChunk, Variant kVariant, bool kReadsInterleaved, bool kWritesInterleaved>
struct Unit {
  using Bits = Chunk<kDtype, kChunk>;
  using Channels = Both<uint32_t>;
  static constexpr bool kGeneral = kVariant == Variant::kGeneral, kFewTokens = kVariant == Variant::kFewTokens;
  // An interleaved chunk holds whole pairs. A thread then takes chunks half a head apart, as in the
  // half style, so that neighbouring threads touch neighbouring bytes in each access.
  static constexpr bool kPairsWithinChunk = kReadsInterleaved && kWritesInterleaved && kChunk > 1;
  static constexpr int kTableLoads = kPairsWithinChunk ? 2 : 1, kPairsPerLoad = kChunk / kTableLoads;

  template <bool kInterleaved>
  ROPE_DEVICE static Channels rotating_channels(const Segment& segment, uint32_t unit) {
    if constexpr (kInterleaved && !kPairsWithinChunk) {
      const uint32_t first = segment.rotary_offset + 2 * kChunk * unit;
      return {first, first + kChunk};
    } else {
      const uint32_t first = segment.rotary_offset + kChunk * unit;
      return {first, first + segment.rotary_width / 2};
    }
  }

  // Passing chunks are numbered as if the rotating channels were cut out of the head. With an odd
  // count of them, the last unit moves its first chunk twice.
  ROPE_DEVICE static Channels passing_channels(const Segment& segment, uint32_t unit) {
    const auto channel = [&](uint32_t chunk) {
      return chunk * kChunk + (chunk * kChunk < segment.rotary_offset ? 0 : segment.rotary_width);
    };
    const uint32_t first = unit - segment.rotating_units, second = first + segment.passing_units;
    return {channel(first), channel(second < segment.passing_chunks ? second : first)};
  }

  ROPE_DEVICE static Both<char*> addresses(const Operand& operand, char* head, Channels channels) {
    // Chunks of several channels are only used on adjacent channels, so their stride is small.
    using Stride = typename std::conditional<kChunk == 1, int64_t, uint32_t>::type;
    const Stride stride = static_cast<Stride>(operand.channel_bytes);
    return {computed_now(head + uint64_t{channels.first} * stride),
            computed_now(head + uint64_t{channels.second} * stride)};
  }

  ROPE_DEVICE static const char* table_column(const TablePlane& plane, const Work& work) {
    return computed_now(plane.data + work.batch * plane.batch_bytes +
                        uint64_t{work.unit * kPairsPerLoad} * plane.pair_bytes);
  }

  template <Dtype kTable>
  ROPE_DEVICE static void load_table(const char* address, const Segment& segment, float* values) {
    using Pairs = Chunk<kTable, kPairsPerLoad>;
#pragma unroll
    for (uint32_t i = 0; i < kTableLoads; ++i) {
      Pairs::load(address + i * segment.rotating_units * Pairs::kBytes).to_floats(values + i * kPairsPerLoad);
    }
  }

  ROPE_DEVICE static void unpack(const Both<Bits>& bits, float* values) {
    bits.first.to_floats(values);
    bits.second.to_floats(values + kChunk);
  }

  template <Dtype kStored>
  ROPE_DEVICE static Both<Chunk<kStored, kChunk>> pack(const float* values) {
    return {Chunk<kStored, kChunk>::from_floats(values), Chunk<kStored, kChunk>::from_floats(values + kChunk)};
  }

  template <typename Stored>
  ROPE_DEVICE static void store(Both<char*> to, int64_t offset_bytes, const Both<Stored>& bits) {
    bits.first.store(to.first + offset_bytes);
    bits.second.store(to.second + offset_bytes);
  }

  // One thread adds the heads in order, so the sum is the same on every run.
  ROPE_DEVICE static void add_later_heads(const Segment& segment, Both<char*> source, float* sums) {
#pragma unroll 1
    for (uint32_t head = 1; head < segment.summed_heads; ++head) {
      const int64_t offset_bytes = head * segment.source.head_bytes;
      float values[2 * kChunk];
      unpack({Bits::load(source.first + offset_bytes), Bits::load(source.second + offset_bytes)}, values);
#pragma unroll
      for (int i = 0; i < 2 * kChunk; ++i) sums[i] += values[i];
    }
  }

  ROPE_DEVICE static void rotate(const float* values, const float* cos, const float* sin, float sin_factor,
                                 float* rotated) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const float x = values[kReadsInterleaved ? 2 * i : i];
      const float y = values[kReadsInterleaved ? 2 * i + 1 : i + kChunk];
      const float signed_sin = sin[i] * sin_factor;
      rotated[kWritesInterleaved ? 2 * i : i] = x * cos[i] - y * signed_sin;
      rotated[kWritesInterleaved ? 2 * i + 1 : i + kChunk] = x * signed_sin + y * cos[i];
    }
  }

  ROPE_DEVICE static void run(const Job& job, const Segment& segment, const Work& work) {
    const bool rotates = work.unit < segment.rotating_units;
    const Channels passing = passing_channels(segment, work.unit);
    const Channels from = rotates ? rotating_channels<kReadsInterleaved>(segment, work.unit) : passing;
    const Channels to = rotates ? rotating_channels<kWritesInterleaved>(segment, work.unit) : passing;
    const auto dense = [&](const Operand& operand, Channels channels) {
      return addresses(operand, head_address(operand, work.batch, work.sequence, work.head), channels);
    };
    const Both<char*> source = dense(segment.source, from), output = dense(segment.output, to);
    const char* position_address = computed_now(index_address(job.positions, work));
    const char* cos_column = table_column(job.cos, work);
    const char* sin_column = table_column(job.sin, work);
    const bool has_cache = segment.cache.data != nullptr;
    const char* slot_address = nullptr;
    Both<char*> first_slot{};
    if (has_cache) {
      slot_address = computed_now(index_address(job.slots, work));
      first_slot = addresses(segment.cache, head_address(segment.cache, 0, 0, work.head), to);
    }
    const bool writes_output =
        segment.output.data != nullptr && (rotates || segment.output.data != segment.source.data);
    Index position{job.first_position + work.sequence, 0}, slot{};

    // In place, a reordering style overwrites channels that other threads of the head read.
    constexpr bool kNeedsBarrier = kReadsInterleaved != kWritesInterleaved;
    if (!kNeedsBarrier && !work.exists) return;
    if (job.releases_early) release_next_kernel();
    // With a guess at the position, the table's row can be loaded beside the position, not after it.
    const bool guesses = kFewTokens && job.releases_early && rotates && work.exists && job.positions.data != nullptr;
    const uint32_t guess = guesses ? peek(position_address) : 0;
    wait_for_previous_kernel();
    release_next_kernel();

    Both<Bits> bits{};
    if (work.exists) {
      if (job.positions.data != nullptr) position.load(position_address, job.positions.is_int64);
      bits = {Bits::load(source.first), Bits::load(source.second)};
      if (has_cache) slot.load(slot_address, job.slots.is_int64);
    }
    float cos[kChunk], sin[kChunk];
    const auto load_angles = [&](uint32_t position) {
      const uint64_t row = position < job.table_rows ? position : 0;  // padding and bad positions read row 0
      visit_dtype(kGeneral ? job.table_dtype : Dtype::kFloat32, [&](auto dtype) {
        load_table<decltype(dtype)::kValue>(computed_now(cos_column + row * job.cos.position_bytes), segment, cos);
        load_table<decltype(dtype)::kValue>(computed_now(sin_column + row * job.sin.position_bytes), segment, sin);
      });
    };
    if (guesses) load_angles(guess);
    if constexpr (kNeedsBarrier) __syncthreads();
    if (!work.exists) return;

    const bool bad_position = static_cast<uint64_t>(position.value(job.positions.is_int64)) + 1 > job.table_rows;

    const int64_t slot_index = slot.value(job.slots.is_int64);
    const bool is_stored = has_cache && static_cast<uint64_t>(slot_index) < job.slot_count && !bad_position;
    const auto report_faults = [&] {
      if (bad_position) job.faults->bad_position = 1;
      if (has_cache && slot_index >= job.slot_count) job.faults->bad_slot = 1;
    };
    // Reporting first frees registers for a large grid; reporting last shortens a small one's chain.
    if constexpr (!kFewTokens) report_faults();

    const auto write = [&](const Both<Bits>& result, const float* unrounded) {
      if (writes_output) store(output, 0, result);
      if (!is_stored) return;
      const Division page = divide(slot.low, job.page_size);
      const int64_t slot_bytes = page.quotient * segment.cache.outer_bytes + page.remainder * segment.cache.inner_bytes;
      if (!kGeneral || job.cache_dtype == kDtype) {
        store(first_slot, slot_bytes, result);
      } else {
        visit_dtype(job.cache_dtype,
                    [&](auto dtype) { store(first_slot, slot_bytes, pack<decltype(dtype)::kValue>(unrounded)); });
      }
    };

    float values[2 * kChunk];
    if (rotates) {
      float unrotated[2 * kChunk];
      if constexpr (kGeneral) {
        unpack(bits, unrotated);
        add_later_heads(segment, source, unrotated);
      }
      if (!guesses || guess != position.low) load_angles(position.low);
      if constexpr (!kGeneral) unpack(bits, unrotated);  // after the table's loads are under way
      rotate(unrotated, cos, sin, bad_position ? __uint_as_float(0x7fffffffu) : job.sin_sign, values);
      write(pack<kDtype>(values), values);
    } else {
      unpack(bits, values);
      write(bits, values);
    }
    if constexpr (kFewTokens) report_faults();
  }
};

template <Dtype kDtype, int kChunk, Variant kVariant, bool kReadsInterleaved, bool kWritesInterleaved>
__global__ void __launch_bounds__(kBlockThreads) rope_kernel(const ROPE_GRID_CONSTANT Job job) {
  int index = 0;
#pragma unroll
  for (int i = 1; i < kMaxSegments; ++i) index += blockIdx.x >= job.first_block[i];
  const Segment& segment = job.segments[index];
  const Work work = find_work(job, segment, blockIdx.x - job.first_block[index]);
  Unit<kDtype, kChunk, kVariant, kReadsInterleaved, kWritesInterleaved>::run(job, segment, work);
}

}  // namespace rope
