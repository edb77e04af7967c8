// The kernels as a run-time compiler builds them. forms.py appends one ROPE_KERNEL for each width of chunk.
#pragma once

#include "kernel.cuh"
#include "norm_backward.cuh"

// The last arguments are the initializer of a `Kind`.
#define ROPE_KERNEL(name, function, ...)                                                                           \
  extern "C" __global__ void __launch_bounds__(rope::kBlockThreads) name(const ROPE_GRID_CONSTANT rope::Job job) { \
    using namespace rope;                                                                                          \
    constexpr Kind kind = __VA_ARGS__;                                                                             \
    function<kind.chunk>(kind, uncopied(job));                                                                     \
  }
