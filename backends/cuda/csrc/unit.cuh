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

// Chunks of one channel serve whatever the wider ones cannot. There the style changes only
// addresses, so it is the job's and not the template's.
template <Dtype kActivations, int kChannelsPerChunk, bool kReadsInterleaved, bool kWritesInterleaved>
struct Unit {
  static constexpr Dtype kDtype = kActivations;
  static constexpr int kChunk = kChannelsPerChunk, kChannels = 2 * kChunk;
  static constexpr bool kScalar = kChunk == 1, kMayReorder = kScalar || kReadsInterleaved != kWritesInterleaved;
  // An interleaved chunk holds whole pairs. A thread then takes chunks half a head apart, as in the
  // half style, so that neighbouring threads touch neighbouring bytes in each access. Narrow chunks
  // stay side by side, which halves the table's loads.
  static constexpr bool kWholeVectors = kChunk * element_bytes(kDtype) == kVectorBytes;
  static constexpr bool kPairsWithinChunk = kReadsInterleaved && kWritesInterleaved && kWholeVectors;
  static constexpr int kTableLoads = kPairsWithinChunk ? 2 : 1, kPairsPerLoad = kChunk / kTableLoads;
  using Bits = Chunk<kDtype, kChunk>;
  using Chunks = Both<uint32_t>;  // their places in the head
  // Addresses take most of a thread's instructions, and half as many in 32 bits.
  using Offset = typename std::conditional<kScalar, uint64_t, uint32_t>::type;

  struct Angles {
    float cos[kChunk], sin[kChunk];
  };

  ROPE_DEVICE static Offset times(uint32_t count, int64_t stride) { return count * static_cast<Offset>(stride); }

  // Wider chunks are only used on adjacent channels.
  ROPE_DEVICE static Offset along_channels(uint32_t count, int64_t stride) {
    return times(count, kScalar ? stride : 1);
  }

  ROPE_DEVICE static Chunks read_chunks(const Job& job, const Segment& segment, uint32_t unit) {
    return chunks_of(segment, unit, kScalar ? job.reads_interleaved : kReadsInterleaved && !kPairsWithinChunk);
  }

  ROPE_DEVICE static Chunks written_chunks(const Job& job, const Segment& segment, uint32_t unit) {
    return chunks_of(segment, unit, kScalar ? job.writes_interleaved : kWritesInterleaved && !kPairsWithinChunk);
  }

  // Passing chunks are numbered as if the rotating ones were cut out of the head. With an odd count
  // of them, the last unit has the same chunk twice.
  ROPE_DEVICE static Chunks chunks_of(const Segment& segment, uint32_t unit, bool side_by_side) {
    const auto place = [&](uint32_t chunk) {
      return chunk + (chunk < segment.first_rotating_chunk ? 0 : 2 * segment.rotating_units);
    };
    const uint32_t first = unit - segment.rotating_units, second = first + segment.units - segment.rotating_units;
    const Chunks passing{place(first), place(second < segment.passing_chunks ? second : first)};
    const uint32_t start = segment.first_rotating_chunk + (side_by_side ? 2 * unit : unit);
    const Chunks rotating{start, start + (side_by_side ? 1 : segment.rotating_units)};
    const bool rotates = unit < segment.rotating_units;
    return {rotates ? rotating.first : passing.first, rotates ? rotating.second : passing.second};
  }

  ROPE_DEVICE static Both<Offset> offsets(Offset head, int64_t channel_stride, Chunks chunks) {
    return {head + along_channels(chunks.first, channel_stride), head + along_channels(chunks.second, channel_stride)};
  }

  ROPE_DEVICE static Both<Offset> offsets(const Operand& operand, const Work& work, Chunks chunks) {
    const Offset token = times(work.batch, operand.outer) + times(work.sequence, operand.inner);
    return offsets(token + times(work.head, operand.head), operand.channel, chunks);
  }

  template <typename Stored = Bits, typename Byte>
  ROPE_DEVICE static Both<Stored*> at(Byte* data, Both<Offset> offsets) {
    return {reinterpret_cast<Stored*>(data) + offsets.first, reinterpret_cast<Stored*>(data) + offsets.second};
  }

  ROPE_DEVICE static Both<Bits*> addresses(const Operand& operand, const Work& work, Chunks chunks) {
    return at(operand.data, offsets(operand, work, chunks));
  }

  ROPE_DEVICE static const char* address(const Indices& indices, const Work& work) {
    return indices.data + Offset{times(work.batch, indices.batch_bytes) + times(work.sequence, indices.sequence_bytes)};
  }

  ROPE_DEVICE static Both<Bits> load(Both<Bits*> from) { return {Bits::load(from.first), Bits::load(from.second)}; }

  template <typename Stored>
  ROPE_DEVICE static void store(Both<Stored*> to, const Both<Stored>& bits) {
    bits.first.store(to.first);
    bits.second.store(to.second);
  }

  template <typename Loaded>
  ROPE_DEVICE static void unpack(const Both<Loaded>& bits, float* values) {
    bits.first.to_floats(values);
    bits.second.to_floats(values + kChunk);
  }

  template <Dtype kStored = kDtype>
  ROPE_DEVICE static Both<Chunk<kStored, kChunk>> pack(const float* values) {
    return {Chunk<kStored, kChunk>::from_floats(values), Chunk<kStored, kChunk>::from_floats(values + kChunk)};
  }

  // Counts a chunk once, even if the unit has it twice.
  ROPE_DEVICE static float dot(const float* a, const float* b, Chunks chunks) {
    float first = 0.0f, second = 0.0f;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      first += a[i] * b[i];
      second += a[kChunk + i] * b[kChunk + i];
    }
    return chunks.first == chunks.second ? first : first + second;
  }

  ROPE_DEVICE static Both<const char*> weight_addresses(const Norm& norm, Dtype dtype, Chunks chunks) {
    const Both<Offset> at = offsets(0, norm.weight_stride, chunks);
    const uint32_t chunk_bytes = dtype == Dtype::kFloat32 ? 4 * kChunk : 2 * kChunk;
    return {norm.weight + uint64_t{at.first} * chunk_bytes, norm.weight + uint64_t{at.second} * chunk_bytes};
  }

  // Without the weight's offset.
  ROPE_DEVICE static void load_weights(const Norm& norm, Dtype dtype, Chunks chunks, float* weights) {
    const Both<const char*> from = weight_addresses(norm, dtype, chunks);
    visit_dtype(dtype, [&](auto tag) {
      using Weights = Chunk<decltype(tag)::kValue, kChunk>;
      unpack(Both<Weights>{Weights::load(from.first), Weights::load(from.second)}, weights);
    });
  }

  // The same in two steps, with the same loads for every dtype. Only fp32 weights need `later_halves`.
  using WeightHalf = Chunk<Dtype::kBFloat16, kChunk>;
  struct WeightBits {
    Both<WeightHalf> halves, later_halves;
  };

  ROPE_DEVICE static WeightBits load_weight_bits(Both<const char*> from, Both<const char*> later) {
    return {{WeightHalf::load(from.first), WeightHalf::load(from.second)},
            {WeightHalf::load(later.first), WeightHalf::load(later.second)}};
  }

  ROPE_DEVICE static void unpack_weights(const WeightBits& bits, Dtype dtype, float* weights) {
    visit_dtype(dtype, [&](auto tag) {
      const auto joined = [](const WeightHalf& half, const WeightHalf& later_half) {
        Chunk<decltype(tag)::kValue, kChunk> chunk;
        constexpr int kHalfWords = kChunk / 2;
#pragma unroll
        for (int i = 0; i < int{sizeof chunk.words / 4}; ++i)
          chunk.words[i] = (i < kHalfWords ? half : later_half).words[i % kHalfWords];
        return chunk;
      };
      joined(bits.halves.first, bits.later_halves.first).to_floats(weights);
      joined(bits.halves.second, bits.later_halves.second).to_floats(weights + kChunk);
    });
  }

  // The unit's first entry in a row of the plane.
  ROPE_DEVICE static const char* entry(const TablePlane& plane, const Work& work, uint32_t row, uint32_t entry_bytes) {
    const Offset offset =
        times(work.batch, plane.batch) + along_channels(work.unit * kPairsPerLoad, plane.pair) + times(row, plane.row);
    return plane.data + uint64_t{offset} * entry_bytes;
  }

  // Those of cos and of sin.
  ROPE_DEVICE static Both<const char*> angle_addresses(const Job& job, const Work& work, uint32_t position,
                                                       Dtype dtype) {
    const uint32_t row = table_row(job, position), entry_bytes = dtype == Dtype::kFloat32 ? 4 : 2;
    return {entry(job.cos, work, row, entry_bytes), entry(job.sin, work, row, entry_bytes)};
  }

  ROPE_DEVICE static void load_angles(const Segment& segment, Both<const char*> from, Dtype table_dtype,
                                      Angles& angles) {
    visit_dtype(table_dtype, [&](auto dtype) {
      using Pairs = Chunk<decltype(dtype)::kValue, kPairsPerLoad>;
#pragma unroll
      for (uint32_t i = 0; i < kTableLoads; ++i) {
        const uint32_t offset_bytes = i * segment.rotating_units * Pairs::kBytes;
        Pairs::load(from.first + offset_bytes).to_floats(angles.cos + i * kPairsPerLoad);
        Pairs::load(from.second + offset_bytes).to_floats(angles.sin + i * kPairsPerLoad);
      }
    });
  }

  ROPE_DEVICE static Index axis_position(const Job& job, const Work& work, uint32_t axis) {
    Index position{};
    position.load(address(job.positions, work) + axis * job.position_axis_bytes, job.positions.bytes);
    return position;
  }

  ROPE_DEVICE static bool has_bad_later_axis(const Job& job, const Work& work) {
    bool is_bad = false;
#pragma unroll 1
    for (uint32_t axis = 1; axis < job.axis_count; ++axis)
      is_bad |= is_bad_position(job, axis_position(job, work, axis));
    return is_bad;
  }

  // M-RoPE: replaces the first axis's angles for the pairs that read another. It loads them one by
  // one, since whole chunks to choose from would take registers from every job.
  ROPE_DEVICE static void load_later_axes(const Job& job, const Segment& segment, const Work& work, Dtype table_dtype,
                                          Angles& angles) {
    using Masks = Chunk<Dtype::kByte, kPairsPerLoad>;
#pragma unroll 1
    for (uint32_t axis = 1; axis < job.axis_count; ++axis) {
      const Both<const char*> row = angle_addresses(job, work, axis_position(job, work, axis).low, table_dtype);
      const char* mask_row = entry(job.axis_masks, work, axis, 1);
      visit_dtype(table_dtype, [&](auto dtype) {
        using Entry = Chunk<decltype(dtype)::kValue, 1>;
#pragma unroll
        for (uint32_t load = 0; load < kTableLoads; ++load) {
          const uint32_t first_pair = load * segment.rotating_units * kPairsPerLoad;
          const Masks masks = Masks::load(mask_row + first_pair);
          const Entry* cos = reinterpret_cast<const Entry*>(row.first) + first_pair;
          const Entry* sin = reinterpret_cast<const Entry*>(row.second) + first_pair;
#pragma unroll
          for (int i = 0; i < kPairsPerLoad; ++i) {
            if (!masks.is_set(i)) continue;
            Entry::load(cos + i).to_floats(angles.cos + load * kPairsPerLoad + i);
            Entry::load(sin + i).to_floats(angles.sin + load * kPairsPerLoad + i);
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
