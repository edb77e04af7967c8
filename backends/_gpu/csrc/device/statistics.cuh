// A norm's mean and variance, with the same bits for every width of chunk and every count of threads.
//
// Each sum is one binary tree. Its leaves are the units that chunks of one channel would make, in their order, so a
// wider unit, a warp and a pass each hold a whole subtree. tiling.py avoids the tilings in which they would not.
#pragma once

#include "norm.cuh"

namespace rope {

struct Statistics {
  float mean, inverse_std;
};

// The sums of the first and of the second half of a unit's leaves. `leaf` takes the two channels of one.
template <int kChunk, typename Leaf>
ROPE_DEVICE ByChunk<float> sum_leaves(const float* values, float mean, bool has_adjacent_pairs, Places places,
                                      Leaf leaf) {
  float leaves[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const float first = choose(has_adjacent_pairs, values[2 * i], values[i]) - mean;
    const float second = choose(has_adjacent_pairs, values[2 * i + 1], values[kChunk + i]) - mean;
    leaves[i] = leaf(first, kChunk == 1 && places.first == places.second ? kNoTerm : second);
  }
  if constexpr (kChunk == 1) return {leaves[0], kNoTerm};
  return {sum_as_tree<(kChunk + 1) / 2>(leaves), sum_as_tree<(kChunk + 1) / 2>(leaves + kChunk / 2)};
}

// Gives each thread of a team the sum of one pass. The whole block must call it.
template <int kUse>
ROPE_DEVICE float sum_pass(const Kind& kind, const Work& work, bool rotates, ByChunk<float> halves) {
  const uint32_t threads = work.shape.threads_per_team;
  uint32_t joined = 1;
  if (kind.has_pairs_within_chunks) {  // a head's first chunks come before all its second ones
    joined = kind.pairs / kind.chunk;
    if (!rotates) halves = {halves.first + halves.second, kNoTerm};
    halves = {sum_over_threads(halves.first, threads, joined), sum_over_threads(halves.second, threads, joined)};
  }
  float sum[] = {sum_over_threads(halves.first + halves.second, threads, kind.norm_threads, joined)};
  sum_over_warps<kUse>(kind, work.shape, work.exists, work.item, sum);
  return sum[0];
}

// Adds the passes' sums up as a tree. Each lane of the warp keeps the finished subtree of one level.
class PassTree {
 public:
  ROPE_DEVICE explicit PassTree(float first) : kept_(first) {}

  // Returns the subtree that this pass ends. That of the last of a power of two of passes is the whole.
  ROPE_DEVICE float add(uint32_t pass, float sum) {
    const uint32_t lane = threadIdx.x % kWarpLanes;
    uint32_t level = 0;
    for (; pass >> level & 1; ++level) sum += shuffled(kept_, lane ^ level);
    if (lane == level) kept_ = sum;
    return sum;
  }

 private:
  float kept_;
};

// `first` holds the thread's first item as the norm sees it. In a wide team it has more, which `load` reads again.
// The variance is taken about the mean, in a second round, since a sum of plain squares would cancel.
template <int kChunk, typename Load>
ROPE_DEVICE Statistics find_statistics(const Kind& kind, const Segment& segment, const Work& work, const float* first,
                                       Load load) {
  const SegmentKind& shape = work.shape;
  const bool is_interleaved = shape.norm.after_rotation ? kind.writes_interleaved : kind.reads_interleaved;
  const auto sum_of = [&](auto sum_team, float mean, auto leaf) {
    const auto of_item = [&](bool exists, Item item, const float* values) {
      const bool rotates = item.unit < shape.rotating_units;
      const Places places = places_of(kind, shape, item.unit, is_interleaved);
      const ByChunk<float> halves = sum_leaves<kChunk>(values, mean, rotates && is_interleaved, places, leaf);
      return sum_team(rotates, exists ? halves : ByChunk<float>{kNoTerm, kNoTerm});
    };
    float total = of_item(work.exists, item_at(shape, work.team, work.item), first);
    PassTree tree(total);
    for (uint32_t pass = 1; pass < kind.passes; ++pass) {
      const uint32_t number = work.item + pass * shape.threads_per_team;
      const bool exists = work.exists && shape.norm.exists && number < shape.items;
      const Item item = item_at(shape, work.team, number);
      float values[2 * kChunk] = {};
      if (exists) load(item, values);
      if (kind.norm_threads > kWarpLanes) __syncthreads();  // the last pass's sums may still be read
      const float subtree = tree.add(pass, of_item(exists, item, values));
      if (shape.items > shape.threads_per_team) total = subtree;  // a smaller team may not have the warp to itself
    }
    return total;
  };

  float mean = 0.0f;
  if (kind.centers) {
    const auto sum_team = [&](bool rotates, ByChunk<float> halves) { return sum_pass<0>(kind, work, rotates, halves); };
    const float sum = sum_of(sum_team, 0.0f, [](float a, float b) { return a + b; });
    if (shape.norm.centered) mean = mean_of(shape, sum);
  }
  const auto sum_team = [&](bool rotates, ByChunk<float> halves) { return sum_pass<1>(kind, work, rotates, halves); };
  const float squares = sum_of(sum_team, mean, [](float a, float b) { return fmaf(b, b, a * a); });
  return {mean, inverse_std_of(shape, segment, squares)};
}

}  // namespace rope
