// The backward pass of a norm and a rotation.
//
// With x the norm's input less its mean, g its result's gradient, w the weight, r = rsqrt(mean(x^2) + eps) and n = x r:
//   dx = r (g w - mean(g w) - n mean(g w n)),   dw = the sum of g n,   d(bias) = the sum of g.
// Only a centered norm has the first two of those means. If the rotation came after the norm, g is rotated back
// first. If it came before, x is rotated as in the forward pass, and dx is rotated back.
// A Hadamard transform is its own transpose: it applies to g if it came last, and to x and dx if it came first.
//
// A block serves one group of tokens (grid x) of one segment (grid y), and writes its share of the sums to a row
// of its own. No atomic is used, so every run adds in the same order.
#pragma once

#include "angles.cuh"
#include "hadamard.cuh"
#include "norm.cuh"
#include "parameter_sums.cuh"
#include "scales.h"

namespace rope {

template <int kChunk, int kMostThreads>
struct NormBackward {
  static constexpr int kChannels = 2 * kChunk;
  const Kind& kind;
  const Job& job;
  const SegmentKind& shape;
  const Segment& segment;

  // One item, in the order of channels that the norm saw.
  struct Loaded {
    float input[kChannels], gradient[kChannels], weighted[kChannels];
    Places places;
    Angles<kChunk> angles;
    bool is_bad;
  };

  struct Sums {
    float of_weight[kChannels] = {}, of_bias[kChannels] = {};
  };

  ROPE_DEVICE Places norm_places(uint32_t unit) const {
    return places_of(kind, shape, unit, shape.norm.after_rotation ? kind.reads_interleaved : kind.writes_interleaved);
  }

  ROPE_DEVICE void load(Token token, Item item, Loaded& loaded) const {
    const Operand &source = segment.source, &input = segment.second_input;
    const NormKind& norm = shape.norm;
    const Places from = places_of(kind, shape, item.unit, kind.reads_interleaved);
    const Places to = places_of(kind, shape, item.unit, kind.writes_interleaved);
    const bool rotates = item.unit < shape.rotating_units;
    loaded.places = norm_places(item.unit);
    const int64_t position = load_position(kind, job, token, 0);
    using Bits = Unit<kChunk>;
    const Bits gradient_bits = Bits::load(head_address(source, token, item.head), source.channel, from, kind.dtype);
    const Bits input_bits = Bits::load(head_address(input, token, item.head), input.channel, to, kind.dtype);
    Bits weight;
    if (norm.has_weight)
      weight = load_parameter<kChunk>(norm, segment.weight, norm.weight_dtype, item.head, loaded.places);
    if (rotates) loaded.angles.find(kind, job, token, item, position);
    loaded.is_bad = has_bad_position(kind, job, token, position);

    gradient_bits.to_floats(kind.dtype, loaded.gradient);
    input_bits.to_floats(kind.dtype, loaded.input);
    weight.to_floats(norm.weight_dtype, loaded.weighted);
    if (shape.has_factor) multiply<kChunk>(load_factor(shape, job, token), loaded.gradient);
  }

  ROPE_DEVICE void rotate_and_weigh(Item item, Loaded& loaded) const {
    const NormKind& norm = shape.norm;
    const bool rotates = item.unit < shape.rotating_units;
    if (rotates && norm.after_rotation) loaded.angles.rotate(kind, loaded.is_bad, loaded.input, true);
    if (rotates && !norm.after_rotation) loaded.angles.rotate(kind, loaded.is_bad, loaded.gradient);
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      loaded.weighted[i] = (norm.has_weight ? loaded.weighted[i] + segment.weight_offset : 1.0f) * loaded.gradient[i];
    }
  }

  ROPE_DEVICE void prefetch_item(Token token, Item item) const {
    const int64_t offset = Unit<kChunk>::offset(2 * item.unit, 0, kind.dtype);
    prefetch(head_address(segment.source, token, item.head) + offset);
    prefetch(head_address(segment.second_input, token, item.head) + offset);
  }

  // Writes one item of dx, and adds to the thread's sums. The whole block must call it.
  ROPE_DEVICE void serve_item(bool has_team, Token token, uint32_t team, uint32_t number, Sums& sums) const {
    const uint32_t threads = shape.threads_per_team, place = number % threads;
    const bool exists = has_team && number < shape.items, has_any = has_team && place < shape.items;
    const Item item = item_at(shape, team, number);
    Loaded own;
    const Places from = places_of(kind, shape, item.unit, kind.reads_interleaved);
    const Places to = places_of(kind, shape, item.unit, kind.writes_interleaved);
    if (exists) load(token, item, own);
    if (kind.hadamard) {
      if (!exists) own = {};
      if (kind.hadamard_first) hadamard_transform<kChunk>(kind, shape, exists, item.unit, from, own.gradient);
      if (kind.hadamard_last) hadamard_transform<kChunk>(kind, shape, exists, item.unit, to, own.input);
    }
    if (exists) rotate_and_weigh(item, own);
    // In a wide team, the means also need this thread's items of the other passes.
    const auto over_own_items = [&](auto add) {
      if (exists) add(own);
      if (kind.passes == 1 || !has_team) return;
      for (uint32_t other = place; other < shape.items; other += threads) {
        if (other == number) continue;
        Loaded loaded;
        load(token, item_at(shape, team, other), loaded);
        rotate_and_weigh(item_at(shape, team, other), loaded);
        add(loaded);
      }
    };

    float mean = 0.0f, weighted_mean = 0.0f;
    if (shape.norm.centered) {
      float totals[2] = {};
      over_own_items([&](const Loaded& loaded) {
        totals[0] += Unit<kChunk>::sum(loaded.input, loaded.places);
        totals[1] += Unit<kChunk>::sum(loaded.weighted, loaded.places);
      });
      sum_over_team<0>(kind, shape, has_any, place, totals);
      mean = mean_of(shape, totals[0]), weighted_mean = mean_of(shape, totals[1]);
    }
    float products[2] = {};
    over_own_items([&](Loaded& loaded) {
      subtract<kChunk>(mean, loaded.input);
      products[0] += Unit<kChunk>::dot(loaded.input, loaded.input, loaded.places);
      products[1] += Unit<kChunk>::dot(loaded.weighted, loaded.input, loaded.places);
    });
    sum_over_team<1>(kind, shape, has_any, place, products);
    if (kind.norm_threads > kWarpLanes && !shape.norm.centered) __syncthreads();  // before the next token's sums

    float result[kChannels] = {};
    if (exists) {
      const float inverse_std = inverse_std_of(shape, segment, products[0]);
      const float along_unit = mean_of(shape, products[1]) * inverse_std;
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        const float normalized = own.input[i] * inverse_std;
        sums.of_weight[i] = fmaf(own.gradient[i], normalized, sums.of_weight[i]);
        sums.of_bias[i] += own.gradient[i];
        result[i] = inverse_std * fmaf(-normalized, along_unit, own.weighted[i] - weighted_mean);
      }
      if (shape.norm.after_rotation && item.unit < shape.rotating_units) own.angles.rotate(kind, own.is_bad, result);
    }
    if (kind.hadamard_last) hadamard_transform<kChunk>(kind, shape, exists, item.unit, to, result);
    if (!exists) return;
    const Addresses output = Unit<kChunk>::addresses(segment.output.operand, token, item.head, to, kind.dtype);
    Unit<kChunk>::from_floats(kind.dtype, result).store(output, kind.dtype);
    if (own.is_bad) job.faults->bad_position = 1;
  }

  // Whether each of a token's teams has sums of its own. Otherwise the block's teams add theirs up.
  ROPE_DEVICE bool has_sums_by_team() const { return shape.norm.differs_by_head && shape.teams > 1; }

  ROPE_DEVICE uint32_t teams_per_block() const { return kind.block_threads / shape.threads_per_team; }

  ROPE_DEVICE void write_sums(uint32_t first_team, uint32_t first_item, const float* sums, float* row) const {
    __shared__ float all_sums[kChannels][kMostThreads + 1];  // the spare column spreads them over the banks
    __syncthreads();                                         // the last call may still be reading
#pragma unroll
    for (int i = 0; i < kChannels; ++i) all_sums[i][threadIdx.x] = sums[i];
    __syncthreads();
    const uint32_t threads = shape.threads_per_team, busy = teams_per_block() * threads;
    const uint32_t distinct = has_sums_by_team() ? busy : threads;
    for (uint32_t place = threadIdx.x; place < distinct * kChannels; place += kind.block_threads) {
      const uint32_t thread = place / kChannels, i = place % kChannels;
      const uint32_t team = first_team + thread / threads, number = first_item + thread % threads;
      const Item item = item_at(shape, team, number);
      const Places at = norm_places(item.unit);
      if (team >= shape.teams || number >= shape.items || (i >= kChunk && at.first == at.second)) continue;
      float sum = 0.0f;
      for (uint32_t other = thread; other < busy; other += distinct) sum += all_sums[i][other];
      row[item.head * shape.width + (i < kChunk ? at.first : at.second) * kChunk + i % kChunk] = sum;
    }
  }

  // A thread keeps to one item, and to one team if that has sums of its own, through all of the group's tokens.
  ROPE_DEVICE void serve_tokens(uint32_t first_team, uint32_t first_item) const {
    const uint32_t own_team = first_team + threadIdx.x / shape.threads_per_team;
    const uint32_t teams = segment.tokens_per_group * shape.teams;  // counted across the group's tokens
    const bool is_busy = own_team - first_team < teams_per_block() && (!has_sums_by_team() || own_team < shape.teams);
    const uint32_t step = has_sums_by_team() ? shape.teams : teams_per_block();
    const uint32_t number = first_item + threadIdx.x % shape.threads_per_team;
    const uint32_t first_token = blockIdx.x * segment.tokens_per_group;
    const auto exists = [&](uint32_t team) {
      return is_busy && team < teams && first_token + team / shape.teams < job.tokens;
    };
    const auto token_of = [&](uint32_t team) { return token_at(kind, job, first_token + team / shape.teams); };
    Sums sums;
#pragma unroll 1
    for (uint32_t start = 0; start < teams; start += step) {
      const uint32_t team = start + own_team, next = team + step;
      if (kind.prefetches_next_item && exists(next) && number < shape.items)
        prefetch_item(token_of(next), item_at(shape, next % shape.teams, number));
      serve_item(exists(team), token_of(team), team % shape.teams, number, sums);
    }
    float* row = reinterpret_cast<float*>(segment.partial_sums.data + blockIdx.x * segment.partial_sums.stride);
    if (shape.norm.sums_weight) {
      write_sums(first_team, first_item, sums.of_weight, row);
      row += (has_sums_by_team() ? shape.heads : shape.heads_per_team) * shape.width;
    }
    if (shape.norm.sums_bias) write_sums(first_team, first_item, sums.of_bias, row);
  }

  ROPE_DEVICE void serve_group() const {
    uint32_t first_team = 0;
    do {
      uint32_t first_item = 0;
      do {
        serve_tokens(first_team, first_item);
        first_item += shape.threads_per_team;
      } while (kind.passes > 1 && first_item < shape.items);
      first_team += teams_per_block();
    } while (has_sums_by_team() && first_team < shape.teams);
  }
};

// The job has q's segment, k's, or both. One kernel serves both launches, so that only one is compiled.
template <int kChunk, int kMostThreads>
ROPE_DEVICE void serve_norm_backward(const Kind& kind, const Job& job) {
  SegmentKind shape = kind.segments[0];
  if (kind.segment_count > 1 && blockIdx.y == 1) shape = kind.segments[1];
  const Segment& segment = job.segments[blockIdx.y];
  wait_for_previous_kernel(true);
  if (job.adds_up) {
    serve_parameter_sums<kMostThreads>(kind, shape.norm, segment, job.gradients[blockIdx.y]);
  } else if (blockIdx.x < segment.groups) {
    NormBackward<kChunk, kMostThreads>{kind, job, shape, segment}.serve_group();
  }
}

}  // namespace rope
