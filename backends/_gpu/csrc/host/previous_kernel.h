// Whether the kernel ahead of ours releases it early, which decides if PDL gains or loses. Results never depend on it.
#pragma once

#include <optional>
#include <string_view>

#include "launch.h"

namespace rope {

// All of the vendor's functions return a status, which is 0 for success.
template <typename... Parameters>
int call(void* function, Parameters... parameters) {
  return reinterpret_cast<int (*)(Parameters...)>(function)(parameters...);
}

// Empty unless the stream is being captured, and its next node follows just one kernel.
inline std::string_view name_of_previous_kernel(const GraphFunctions& functions, void* stream) {
  constexpr int kCaptureIsActive = 1, kKernelNode = 0;
  int capture = 0, type = -1;
  void** nodes = nullptr;
  size_t count = 0;
  void* parameters[9] = {};  // a CUDA_KERNEL_NODE_PARAMS_v2, which starts with the function
  const char* name = nullptr;
  const bool is_known = functions.capture_info &&
                        call(functions.capture_info, stream, &capture, nullptr, nullptr, &nodes, &count) == 0 &&
                        capture == kCaptureIsActive && count == 1 && call(functions.node_type, *nodes, &type) == 0 &&
                        type == kKernelNode && call(functions.kernel_parameters, *nodes, +parameters) == 0 &&
                        parameters[0] && call(functions.function_name, &name, parameters[0]) == 0 && name;
  return is_known ? name : "";
}

// Of cuBLAS's kernels, the sum that ends a split matmul does, and a whole matmul does not. Others are not known.
inline std::optional<bool> is_released_early(const GraphFunctions& functions, void* stream) {
  const std::string_view name = name_of_previous_kernel(functions, stream);
  if (name.find("splitKreduce") != name.npos) return true;
  if (name.find("nvjet") == 0) return false;
  return std::nullopt;
}

}  // namespace rope
