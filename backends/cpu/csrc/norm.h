// A segment's norm, and its backward pass. The formulas are those of the GPU's norm_backward.cuh.
#pragma once

#include <numeric>

#include "heads.h"

namespace rope {

// What a norm multiplies each channel by: the channel's weight, times the inverse of its head's deviation.
struct NormFactors {
  const float *weights, *inverse_stds;
  size_t head_stride;  // of the weights
};

class Norm {
 public:
  Norm(const SegmentKind& shape, const Segment& segment)
      : kind_(shape.norm),
        eps_(segment.eps),
        heads_(kind_.exists ? shape.heads : 0),
        width_(shape.width),
        is_across_heads_(shape.heads_per_team > 1),
        weight_(kind_.differs_by_head ? heads_ : kind_.exists, width_),
        bias_(kind_.has_bias ? weight_.count : 0, width_),
        means_(3, heads_) {
    if (kind_.has_weight) read(segment.weight, kind_.weight_dtype, weight_);
    if (kind_.has_bias) read(segment.bias, kind_.bias_dtype, bias_);
    for (float *it = weight_[0], *end = weight_[weight_.count]; it != end; ++it) {
      *it = kind_.has_weight ? *it + segment.weight_offset : 1.0f;
    }
  }

  // Of dense heads in a float dtype, which have lost their mean. The result holds until the next call.
  NormFactors factors_of(const Heads& heads) {
    float* inverse_stds = means_[0];
    with_float_dtype(heads.dtype, [&](auto dtype) {
      find_means(inverse_stds, [data = heads.data, stride = heads.head_stride](uint32_t head, auto lanes, size_t i,
                                                                               auto sum) ROPE_INLINED {
        const auto x = load<lanes, decltype(dtype)::value>(data + head * stride, i);
        return multiply_add(x, x, sum);
      });
    });
    const float eps = eps_;
    for (size_t head = 0; head < heads_; ++head) inverse_stds[head] = 1.0f / std::sqrt(inverse_stds[head] + eps);
    return {weight_[0], inverse_stds, kind_.differs_by_head ? width_ : 0};
  }

  void apply(Values& values) {
    center(values);
    const float* inverse_stds = factors_of(values.heads()).inverse_stds;
    for (uint32_t head = 0; head < heads_; ++head) {
      float* __restrict x = values[head];
      const float *weight = weight_[row_of(head)], inverse_std = inverse_stds[head];
      for (size_t i = 0; i < width_; ++i) x[i] *= weight[i] * inverse_std;
      if (kind_.has_bias) add(bias_[row_of(head)], values[head]);
    }
  }

  // The floats in a row of the parameters' sums.
  size_t sums_count() const { return (kind_.sums_weight + kind_.sums_bias) * summed_heads() * width_; }

  // Turns the result's gradient into the input's, and adds to the parameters' sums.
  void backward(Values& input, Values& gradient, float* sums) {
    center(input);
    const float* inverse_stds = factors_of(input.heads()).inverse_stds;
    for (uint32_t head = 0; head < heads_; ++head) {
      float* __restrict x = input[head];
      float* __restrict g = gradient[head];
      const float *weight = weight_[row_of(head)], inverse_std = inverse_stds[head];
      const size_t first_sum = head % summed_heads() * width_, width = width_;
      for (size_t i = 0; i < width; ++i) x[i] *= inverse_std;
      if (kind_.sums_bias) add(g, sums + kind_.sums_weight * summed_heads() * width + first_sum);
      if (kind_.sums_weight) {
        for (size_t i = 0; i < width; ++i)
          sums[first_sum + i] = multiply_add(g[i], x[i], sums[first_sum + i]), g[i] *= weight[i];
      } else if (kind_.has_weight) {
        for (size_t i = 0; i < width; ++i) g[i] *= weight[i];
      }
    }
    center(gradient);
    float* along_units = means_[2];
    find_means(along_units, [&](uint32_t head, auto lanes, size_t i, auto sum) ROPE_INLINED {
      return multiply_add(load<lanes>(gradient[head], i), load<lanes>(input[head], i), sum);
    });
    for (uint32_t head = 0; head < heads_; ++head) {
      float* __restrict g = gradient[head];
      const float *normalized = input[head], inverse_std = inverse_stds[head], along_unit = along_units[head];
      for (size_t i = 0; i < width_; ++i) g[i] = inverse_std * multiply_add(normalized[i], -along_unit, g[i]);
    }
  }

 private:
  static void read(const Parameter& parameter, Dtype dtype, Values& values) {
    values.read({parameter.data, dtype, values.count, parameter.head, parameter.channel}, {0, values.width});
  }

  uint32_t row_of(uint32_t head) const { return kind_.differs_by_head ? head : 0; }
  size_t summed_heads() const { return kind_.differs_by_head || is_across_heads_ ? heads_ : 1; }

  void add(const float* terms, float* __restrict sums) const {
    for (size_t i = 0; i < width_; ++i) sums[i] += terms[i];
  }

  // Gives each head the mean of the terms that `add_terms(head, lanes, first, sum)` adds. Long sums are joined in fp64,
  // which keeps their error small.
  template <typename AddTerms>
  void find_means(float* means, AddTerms add_terms) const {
    constexpr size_t kRun = 64 * kLanes;
    const size_t heads = heads_, width = width_;
    const auto sum_of = [&](uint32_t head, size_t first, size_t count) ROPE_INLINED {
      const auto of_run = [&](auto lanes, size_t i, auto sum)
                              ROPE_INLINED { return add_terms(head, lanes, first + i, sum); };
      return reduce(count, of_run, [](auto a, auto b) ROPE_INLINED { return a + b; });
    };
    const float inverse_width = 1.0f / width;
    for (uint32_t head = 0; head < heads; ++head) {
      float sum = sum_of(head, 0, std::min(kRun, width));
      if (width > kRun) {
        double total = sum;
        for (size_t first = kRun; first < width; first += kRun)
          total += sum_of(head, first, std::min(kRun, width - first));
        sum = total;
      }
      means[head] = sum * inverse_width;
    }
    if (is_across_heads_) std::fill_n(means, heads, std::accumulate(means, means + heads, 0.0) / heads);
  }

  void center(Values& values) {
    if (!kind_.centered) return;
    float* means = means_[1];
    find_means(means, [&](uint32_t head, auto lanes, size_t i, auto sum)
                          ROPE_INLINED { return sum + load<lanes>(values[head], i); });
    for (uint32_t head = 0; head < heads_; ++head) {
      float *x = values[head], mean = means[head];
      for (size_t i = 0; i < width_; ++i) x[i] -= mean;
    }
  }

  const NormKind kind_;
  const float eps_;
  const uint32_t heads_, width_;
  const bool is_across_heads_;
  Values weight_, bias_;  // the weight has its offset, and is 1 if there is none
  Values means_;          // three rows, with an entry for each head
};

}  // namespace rope
