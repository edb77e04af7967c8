// One thread's share of a head: two chunks of channels, which either rotate together or pass through.
#pragma once

#include <type_traits>

#include "chunk.cuh"
#include "work.cuh"

namespace rope {

// One value for each of a unit's two chunks.
template <typename Value>
struct Both {
  Value first, second;
};

// With chunks of one channel, the style changes only addresses, so it is the job's and not the template's.
template <Dtype kActivations, int kChannelsPerChunk, bool kReadsInterleaved, bool kWritesInterleaved>
struct Unit {
  static constexpr Dtype kDtype = kActivations;
  static constexpr int kChunk = kChannelsPerChunk, kChannels = 2 * kChunk;
  static constexpr bool kMayReorder = kChunk == 1 || kReadsInterleaved != kWritesInterleaved;
  // An interleaved chunk holds whole pairs. A thread then takes chunks half a head apart, as in the
  // half style, so that neighbouring threads touch neighbouring bytes in each access.
  static constexpr bool kPairsWithinChunk = kReadsInterleaved && kWritesInterleaved;
  static constexpr int kTableLoads = kPairsWithinChunk ? 2 : 1, kPairsPerLoad = kChunk / kTableLoads;
  using Bits = Chunk<kDtype, kChunk>;
  using Channels = Both<uint32_t>;

  struct Angles {
    float cos[kChunk], sin[kChunk];
  };

  ROPE_DEVICE static Channels read_channels(const Job& job, const Segment& segment, uint32_t unit) {
    return channels(segment, unit, kChunk == 1 ? job.reads_interleaved : kReadsInterleaved && !kPairsWithinChunk);
  }

  ROPE_DEVICE static Channels written_channels(const Job& job, const Segment& segment, uint32_t unit) {
    return channels(segment, unit, kChunk == 1 ? job.writes_interleaved : kWritesInterleaved && !kPairsWithinChunk);
  }

  // Passing chunks are numbered as if the rotating channels were cut out of the head. With an odd
  // count of them, the last unit has the same chunk twice.
  ROPE_DEVICE static Channels channels(const Segment& segment, uint32_t unit, bool side_by_side) {
    const auto passing_channel = [&](uint32_t chunk) {
      return chunk * kChunk + (chunk * kChunk < segment.rotary_offset ? 0 : segment.rotary_width);
    };
    const uint32_t first = unit - segment.rotating_units, second = first + segment.passing_units;
    const Channels passing{passing_channel(first), passing_channel(second < segment.passing_chunks ? second : first)};
    const uint32_t start = segment.rotary_offset + (side_by_side ? 2 : 1) * kChunk * unit;
    const Channels rotating{start, start + (side_by_side ? kChunk : segment.rotary_width / 2)};
    return unit < segment.rotating_units ? rotating : passing;
  }

  template <typename Byte>
  ROPE_DEVICE static Both<Byte*> addresses(Byte* head, int64_t channel_bytes, Channels channels) {
    // Chunks of several channels are only used on adjacent channels, so their stride is small.
    using Stride = typename std::conditional<kChunk == 1, int64_t, uint32_t>::type;
    const Stride stride = static_cast<Stride>(channel_bytes);
    return {computed_now(head + uint64_t{channels.first} * stride),
            computed_now(head + uint64_t{channels.second} * stride)};
  }

  ROPE_DEVICE static Both<char*> addresses(const Operand& operand, const Work& work, Channels channels) {
    return addresses(head_address(operand, work.batch, work.sequence, work.head), operand.channel_bytes, channels);
  }

  ROPE_DEVICE static Both<Bits> load(Both<char*> from, int64_t offset_bytes = 0) {
    return {Bits::load(from.first + offset_bytes), Bits::load(from.second + offset_bytes)};
  }

  template <typename Stored>
  ROPE_DEVICE static void store(Both<char*> to, int64_t offset_bytes, const Both<Stored>& bits) {
    bits.first.store(to.first + offset_bytes);
    bits.second.store(to.second + offset_bytes);
  }

  ROPE_DEVICE static void unpack(const Both<Bits>& bits, float* values) {
    bits.first.to_floats(values);
    bits.second.to_floats(values + kChunk);
  }

  template <Dtype kStored = kDtype>
  ROPE_DEVICE static Both<Chunk<kStored, kChunk>> pack(const float* values) {
    return {Chunk<kStored, kChunk>::from_floats(values), Chunk<kStored, kChunk>::from_floats(values + kChunk)};
  }

  // Counts a chunk once, even if the unit has it twice.
  ROPE_DEVICE static float dot(const float* a, const float* b, Channels channels) {
    float first = 0.0f, second = 0.0f;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      first += a[i] * b[i];
      second += a[kChunk + i] * b[kChunk + i];
    }
    return channels.first == channels.second ? first : first + second;
  }

  ROPE_DEVICE static void multiply_by_weights(const Fusion& fusion, Channels channels, float* values) {
    const Both<const char*> from = addresses(fusion.weight, fusion.weight_channel_bytes, channels);
    visit_dtype(fusion.weight_dtype, [&](auto dtype) {
      using Weights = Chunk<decltype(dtype)::kValue, kChunk>;
      const Both<Weights> bits{Weights::load(from.first), Weights::load(from.second)};
      float weights[kChannels];
      bits.first.to_floats(weights);
      bits.second.to_floats(weights + kChunk);
#pragma unroll
      for (int i = 0; i < kChannels; ++i) values[i] *= weights[i] + fusion.weight_offset;
    });
  }

  ROPE_DEVICE static const char* table_column(const TablePlane& plane, const Work& work) {
    return computed_now(plane.data + work.batch * plane.batch_bytes +
                        uint64_t{work.unit * kPairsPerLoad} * plane.pair_bytes);
  }

  ROPE_DEVICE static Both<const char*> table_columns(const Job& job, const Work& work) {
    return {table_column(job.cos, work), table_column(job.sin, work)};
  }

  template <Dtype kTable>
  ROPE_DEVICE static void load_pairs(const char* address, const Segment& segment, float* values) {
    using Pairs = Chunk<kTable, kPairsPerLoad>;
#pragma unroll
    for (uint32_t i = 0; i < kTableLoads; ++i) {
      Pairs::load(address + i * segment.rotating_units * Pairs::kBytes).to_floats(values + i * kPairsPerLoad);
    }
  }

  ROPE_DEVICE static void load_angles(const Job& job, const Segment& segment, Both<const char*> columns,
                                      uint32_t position, Dtype table_dtype, Angles& angles) {
    const uint64_t row = table_row(job, position);
    visit_dtype(table_dtype, [&](auto dtype) {
      constexpr Dtype kTable = decltype(dtype)::kValue;
      load_pairs<kTable>(computed_now(columns.first + row * job.cos.position_bytes), segment, angles.cos);
      load_pairs<kTable>(computed_now(columns.second + row * job.sin.position_bytes), segment, angles.sin);
    });
  }

  ROPE_DEVICE static void prefetch_angles(const Job& job, Both<const char*> columns, uint32_t position) {
    const uint64_t row = table_row(job, position);
    prefetch(columns.first + row * job.cos.position_bytes);
    prefetch(columns.second + row * job.sin.position_bytes);
  }

  // M-RoPE: replaces the first axis's angles for the pairs that read another. It loads them one by
  // one, since whole chunks to choose from would take registers from every job.
  ROPE_DEVICE static void load_later_axes(const Job& job, const Segment& segment, const Work& work, Dtype table_dtype,
                                          Angles& angles) {
    using Masks = Chunk<Dtype::kByte, kPairsPerLoad>;
#pragma unroll 1
    for (uint32_t axis = 1; axis < job.axis_count; ++axis) {
      const uint64_t row = table_row(job, axis_position(job, work, axis).low);
      const char* cos = table_column(job.cos, work) + row * job.cos.position_bytes;
      const char* sin = table_column(job.sin, work) + row * job.sin.position_bytes;
      const char* mask = table_column(job.axis_masks, work) + uint64_t{axis} * job.axis_masks.position_bytes;
      visit_dtype(table_dtype, [&](auto dtype) {
        using Entry = Chunk<decltype(dtype)::kValue, 1>;
#pragma unroll
        for (uint32_t load = 0; load < kTableLoads; ++load) {
          const uint32_t first_pair = load * segment.rotating_units * kPairsPerLoad;
          const Masks masks = Masks::load(mask + first_pair);
#pragma unroll
          for (int i = 0; i < kPairsPerLoad; ++i) {
            if (!masks.is_set(i)) continue;
            Entry::load(cos + first_pair * Entry::kBytes + i * Entry::kBytes).to_floats(angles.cos + load * kPairsPerLoad + i);
            Entry::load(sin + first_pair * Entry::kBytes + i * Entry::kBytes).to_floats(angles.sin + load * kPairsPerLoad + i);
          }
        }
      });
    }
  }

  ROPE_DEVICE static void rotate(const Job& job, const Angles& angles, bool bad_position, float* values) {
    const float sin_factor = bad_position ? __uint_as_float(0x7fffffffu) : job.sin_sign;
    float rotated[kChannels];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const float x = values[kReadsInterleaved ? 2 * i : i];
      const float y = values[kReadsInterleaved ? 2 * i + 1 : i + kChunk];
      const float signed_sin = angles.sin[i] * sin_factor;
      rotated[kWritesInterleaved ? 2 * i : i] = x * angles.cos[i] - y * signed_sin;
      rotated[kWritesInterleaved ? 2 * i + 1 : i + kChunk] = x * signed_sin + y * angles.cos[i];
    }
#pragma unroll
    for (int i = 0; i < kChannels; ++i) values[i] = rotated[i];
  }
};

}  // namespace rope
