// The kernels as a run-time compiler builds them. forms.py appends the header of one, and a ROPE_KERNEL.
#pragma once

#include "platform.h"

// The last arguments are the initializer of a `Kind`.
#define ROPE_KERNEL(name, threads, function, ...)                                                      \
  extern "C" __global__ void __launch_bounds__(threads) name(const ROPE_GRID_CONSTANT rope::Job job) { \
    using namespace rope;                                                                              \
    static constexpr Kind kind = __VA_ARGS__;                                                          \
    function(kind, uncopied(job));                                                                     \
  }
