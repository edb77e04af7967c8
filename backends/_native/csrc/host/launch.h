// One launch, described without its tensors so that it serves many calls. structs.py reads these structs too.
#pragma once

#include "job.h"

namespace rope {

constexpr int kMaxRelocations = 48;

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

// The pointer at byte `offset` of the job is relative to the call's tensor at `place`.
struct Relocation {
  uint32_t offset, place;
};

struct Range {
  uint32_t begin, end;
};

struct Launch {
  Job job;
  Functions functions;
  Kernel for_few_tokens, for_many_tokens;
  uint32_t most_few_tokens;
  Range tokens_without_pdl;
  uint32_t relocation_count;
  Relocation relocations[kMaxRelocations];
  uint32_t pages_place, starts_place;  // of a page table's lists, whose lengths each call brings
};

}  // namespace rope
