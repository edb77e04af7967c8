// One launch on a GPU. structs.py reads these structs too.
#pragma once

#include "unbound_job.h"

namespace rope {

// The addresses of the vendor's functions, so that the launcher builds without the vendor's headers.
struct Functions {
  void* current_stream;   // aoti_torch_get_current_cuda_stream
  void* launch;           // cuLaunchKernel, or one with its signature
  void* launch_with_pdl;  // cuLaunchKernelEx, or null if the kernel does not use PDL
  void* get_context;      // cuCtxGetCurrent, or null where threads need no context
  void* set_context;      // cuCtxSetCurrent
  void* context;          // the device's primary context
};

struct Kernel {
  void* function;
  Kind kind;
};

struct Range {
  uint32_t begin, end;
};

struct Launch {
  UnboundJob unbound;
  Functions functions;
  Kernel for_few_tokens, for_many_tokens;
  uint32_t most_few_tokens;
  Range tokens_without_pdl;
};

}  // namespace rope
