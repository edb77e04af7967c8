// A token's heads: where they lie in a tensor, and their values in fp32.
#pragma once

#include <algorithm>
#include <array>
#include <memory>

#include "tokens.h"
#include "vectors.h"

namespace rope {

// A run of each head's channels.
struct Span {
  uint32_t begin, end;

  bool is_empty() const { return begin >= end; }
  uint32_t size() const { return end - begin; }
};

struct Heads {
  char* data;
  Dtype dtype;
  uint32_t count;
  int64_t head_stride, element_stride;
  int64_t token_stride = 0;   // only to prefetch
  uint32_t run_elements = 0;  // unless 0, a head lies in runs of this many, as in a 5-D cache
  int64_t run_stride = 0;

  // Spans of fp4 must be whole bytes.
  uint32_t elements(uint32_t channels) const { return dtype == Dtype::kE2M1 ? channels / 2 : channels; }
  bool is_dense() const { return run_elements == 0 && element_stride == element_bytes(dtype); }

  char* at(uint32_t head, uint32_t element) const {
    if (run_elements == 0) return data + head * head_stride + element * element_stride;
    return data + head * head_stride + element / run_elements * run_stride + element % run_elements * element_stride;
  }

  // How many elements, from this one up to `end`, lie side by side.
  uint32_t adjacent(uint32_t element, uint32_t end) const {
    if (element_stride != element_bytes(dtype)) return 1;
    return run_elements ? std::min(end - element, run_elements - element % run_elements) : end - element;
  }
};

inline Heads heads_of(const Operand& operand, Token token, Dtype dtype, uint32_t count) {
  return {head_address(operand, token, 0), dtype, count, operand.head, operand.channel, operand.inner};
}

inline float factor_of(const Job& job, Token token) {
  return load_unaligned<float>(head_address(job.factor, token, 0));
}

// Bit for bit, between heads of one dtype.
inline void copy(const Heads& from, const Heads& to, Span channels) {
  const uint32_t end = from.elements(channels.end), bytes = element_bytes(from.dtype);
  for (uint32_t element = from.elements(channels.begin), count; element < end; element += count) {
    count = std::min(from.adjacent(element, end), to.adjacent(element, end));
    const char* source = from.at(0, element);
    char* sink = to.at(0, element);
    for (uint32_t head = 0; head < from.count; ++head) {
      std::memcpy(sink + head * to.head_stride, source + head * from.head_stride, count * bytes);
    }
  }
}

template <typename Function>
ROPE_DEVICE void with_code_dtype(Dtype dtype, Function function) {
  with_constant<Dtype::kE4M3, Dtype::kE4M3Fnuz, Dtype::kE5M2, Dtype::kInt8, Dtype::kE2M1>(dtype, function);
}

// A table, because `value_of` multiplies denormals, which takes some processors a hundred cycles.
template <Dtype kDtype>
const float* values_of_codes() {
  static const auto table = [] {
    std::array<float, 256> values;
    for (uint32_t code = 0; code < values.size(); ++code) values[code] = value_of(code, kDtype);
    return values;
  }();
  return table.data();
}

// [heads, width] floats with no gaps.
class Values {
 public:
  const uint32_t count, width;

  Values(uint32_t count, uint32_t width)
      : count(count),
        width(width),
        vectors_(count && width ? new Floats<kLanes>[2 * (size_t{count} * width / kLanes + 1)] : nullptr) {}

  float* operator[](uint32_t head) const { return reinterpret_cast<float*>(vectors_.get()) + size_t{head} * width; }
  Heads heads() const { return dense(0, Dtype::kFloat32, count); }

  void multiply(float factor) {
    for (float *value = (*this)[0], *end = (*this)[count]; value != end; ++value) *value *= factor;
  }

  // Codes become their own values, without a scale.
  void read(const Heads& from, Span channels) {
    if (!from.is_dense()) return copy(from, staging_for(from), channels), read(staging_for(from), channels);
    const auto read_floats = [&](auto dtype) {
      for_each_head(from, channels, [](const char* elements, float* values, size_t count) ROPE_INLINED {
        for_each_vector(count, [&](auto lanes, size_t i) ROPE_INLINED {
          store<lanes>(values, i, load<lanes, decltype(dtype)::value>(elements, i));
        });
      });
    };
    if (with_float_dtype(from.dtype, read_floats)) return;
    with_code_dtype(from.dtype, [&](auto dtype) {
      const float* table = values_of_codes<dtype>();
      const bool is_fp4 = dtype == Dtype::kE2M1;
      for_each_head(from, channels, [=](const char* bytes, float* values, size_t count) ROPE_INLINED {
        for (size_t i = 0; i < count; ++i) values[i] = table[is_fp4 ? bytes[i / 2] >> i % 2 * 4 & 15 : bytes[i] & 255];
      });
    });
  }

  void write(const Heads& to, Span channels) {
    if (!to.is_dense()) return write(staging_for(to), channels), copy(staging_for(to), to, channels);
    const auto write_floats = [&](auto dtype) {
      for_each_head(to, channels, [](char* elements, const float* values, size_t count) ROPE_INLINED {
        for_each_vector(count, [&](auto lanes, size_t i) ROPE_INLINED {
          store<lanes, decltype(dtype)::value>(elements, i, load<lanes>(values, i));
        });
      });
    };
    const auto write_codes = [&](auto dtype) {
      for_each_head(to, channels, [](char* __restrict bytes, const float* values, size_t count) ROPE_INLINED {
        constexpr Dtype kDtype = decltype(dtype)::value;
        if constexpr (kDtype == Dtype::kE2M1) {
          for (size_t i = 0; i < count / 2; ++i) bytes[i] = pack_codes(values[2 * i], values[2 * i + 1], kDtype);
        } else {
          for (size_t i = 0; i < count; ++i) bytes[i] = code_of(values[i], kDtype);
        }
      });
    };
    if (!with_float_dtype(to.dtype, write_floats)) with_code_dtype(to.dtype, write_codes);
  }

 private:
  Heads dense(uint32_t first_head, Dtype dtype, uint32_t heads) const {
    const int64_t bytes = element_bytes(dtype);
    return {reinterpret_cast<char*>((*this)[first_head]), dtype, heads, width * bytes, bytes};
  }

  // The second half of the memory holds a dense copy of a tensor that is not dense.
  Heads staging_for(const Heads& tensor) const { return dense(count, tensor.dtype, tensor.count); }

  template <typename Function>
  ROPE_DEVICE void for_each_head(const Heads& tensor, Span channels, Function function) const {
    char* elements = tensor.data + tensor.elements(channels.begin) * tensor.element_stride;
    float* values = (*this)[0] + channels.begin;
    const int64_t elements_stride = tensor.head_stride, values_stride = width;
    for (int64_t head = 0, heads = tensor.count; head < heads; ++head) {
      function(elements + head * elements_stride, values + head * values_stride, channels.size());
    }
  }

  std::unique_ptr<Floats<kLanes>[]> vectors_;
};

}  // namespace rope
