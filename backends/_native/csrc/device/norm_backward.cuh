// The backward pass of a norm and the rotation after it.
//
// With g the gradient rotated back, w the weight, r = rsqrt(mean(x^2) + eps) and n = x r:
//   dx = r (g w - n mean(g w n)),   dw = the sum of g n over all heads.
// A block serves one group of tokens (grid x) of one segment (grid y), and writes its share of dw to a row
// of its own. No atomic is used, so every run adds in the same order.
#pragma once

#include "angles.cuh"

namespace rope {

template <int kChunk>
struct NormBackward {
  static constexpr int kChannels = 2 * kChunk;
  const Kind& kind;
  const Job& job;
  const SegmentKind& shape;
  const Segment& segment;

  struct Loaded {
    float input[kChannels], gradient[kChannels], weighted[kChannels];
    float squares, products;  // the unit's share of sum(x^2) and of sum(g w x)
  };

  ROPE_DEVICE void load(Token token, uint32_t head, uint32_t unit, Loaded& loaded) const {
    const Operand &source = segment.source, &input = segment.norm_input;
    const Places from = places_of(kind, shape, unit, kind.reads_interleaved);
    const Places to = places_of(kind, shape, unit, kind.writes_interleaved);
    const int64_t position = load_position(kind, job, token, 0);
    const auto gradient_bits = Unit<kChunk>::load(head_address(source, token, head), source.channel, from, kind.dtype);
    const auto input_bits = Unit<kChunk>::load(head_address(input, token, head), input.channel, to, kind.dtype);
    const auto weight_bits = Unit<kChunk>::load(segment.weight.data, segment.weight.stride, to, shape.weight_dtype);
    Angles<kChunk> angles;
    if (unit < shape.rotating_units) angles.load(kind, job, shape, token, unit, position);
    const bool is_bad = has_bad_position(kind, job, token, position);

    gradient_bits.to_floats(kind.dtype, loaded.gradient);
    if (unit < shape.rotating_units) angles.rotate(kind, is_bad, loaded.gradient);
    weight_bits.to_floats(shape.weight_dtype, loaded.weighted);
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      loaded.weighted[i] = (loaded.weighted[i] + segment.weight_offset) * loaded.gradient[i];
    }
    input_bits.to_floats(kind.dtype, loaded.input);
    loaded.squares = Unit<kChunk>::dot(loaded.input, loaded.input, to);
    loaded.products = Unit<kChunk>::dot(loaded.weighted, loaded.input, to);
    if (is_bad) job.faults->bad_position = 1;
  }

  // Writes one unit of dx, and adds to the thread's share of dw. The whole warp must call it.
  ROPE_DEVICE void serve_head(bool has_head, Token token, uint32_t head, uint32_t unit, float* weight_sums) const {
    const uint32_t threads = shape.threads_per_head;
    Loaded loaded;
    float squares = 0.0f, products = 0.0f;
    if (kind.takes_passes && has_head) {  // the means also need this thread's units of the other passes
      for (uint32_t other = unit % threads; other < shape.units; other += threads) {
        if (other == unit) continue;
        load(token, head, other, loaded);
        squares += loaded.squares;
        products += loaded.products;
      }
    }
    const bool exists = has_head && unit < shape.units;
    if (exists) {
      load(token, head, unit, loaded);
      squares += loaded.squares;
      products += loaded.products;
    }
    const float inverse_width = 1.0f / shape.width;
    const float inverse_rms = rsqrtf(sum_over_threads(squares, threads, threads) * inverse_width + segment.eps);
    const float along_unit = sum_over_threads(products, threads, threads) * inverse_width * inverse_rms;
    if (!exists) return;

    float result[kChannels];
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      const float normalized = loaded.input[i] * inverse_rms;
      weight_sums[i] += loaded.gradient[i] * normalized;
      result[i] = inverse_rms * (loaded.weighted[i] - normalized * along_unit);
    }
    const Operand& output = segment.output.operand;
    const Places to = places_of(kind, shape, unit, kind.writes_interleaved);
    Unit<kChunk>::from_floats(kind.dtype, result)
        .store(head_address(output, token, head), output.channel, to, kind.dtype);
  }

  // Adds up the sums of the threads that have the same unit of different heads.
  ROPE_DEVICE void write_sums(uint32_t first_unit, const float* sums) const {
    __shared__ float all_sums[kChannels][kBlockThreads + 1];  // the spare column spreads them over the banks
    __syncthreads();                                          // the last pass may still be reading
#pragma unroll
    for (int i = 0; i < kChannels; ++i) all_sums[i][threadIdx.x] = sums[i];
    __syncthreads();
    float* row = reinterpret_cast<float*>(segment.weight_sums.data + blockIdx.x * segment.weight_sums.stride);
    const uint32_t threads = shape.threads_per_head;
    for (uint32_t place = threadIdx.x; place < threads * kChannels; place += kBlockThreads) {
      const uint32_t thread = place / kChannels, i = place % kChannels, unit = first_unit + thread;
      const Places to = places_of(kind, shape, unit, kind.writes_interleaved);
      if (unit >= shape.units || (i >= kChunk && to.first == to.second)) continue;
      float sum = 0.0f;
      for (uint32_t other = thread; other < kBlockThreads; other += threads) sum += all_sums[i][other];
      row[(i < kChunk ? to.first : to.second) * kChunk + i % kChunk] = sum;
    }
  }

  ROPE_DEVICE void serve_group() const {
    const uint32_t threads = shape.threads_per_head, heads = segment.tokens_per_group * shape.heads;
    uint32_t first_unit = 0;
    do {
      float sums[kChannels] = {};
#pragma unroll 1
      for (uint32_t first_head = 0; first_head < heads; first_head += kBlockThreads / threads) {
        const uint32_t head = first_head + threadIdx.x / threads;  // counted across the group's tokens
        const uint32_t token = blockIdx.x * segment.tokens_per_group + head / shape.heads;
        const uint32_t unit = first_unit + threadIdx.x % threads;
        serve_head(head < heads && token < job.tokens, token_at(kind, job, token), head % shape.heads, unit, sums);
      }
      write_sums(first_unit, sums);
      first_unit += threads;
    } while (kind.takes_passes && first_unit < shape.units);
  }
};

// The job has q's segment, k's, or both.
template <int kChunk>
ROPE_DEVICE void serve_norm_backward(const Kind& kind, const Job& job) {
  SegmentKind shape = kind.segments[0];
  if (kind.segment_count > 1 && blockIdx.y == 1) shape = kind.segments[1];
  const Segment& segment = job.segments[blockIdx.y];
  if (blockIdx.x >= segment.groups) return;
  wait_for_previous_kernel(true);
  NormBackward<kChunk>{kind, job, shape, segment}.serve_group();
}

}  // namespace rope
