// One launch on a GPU. structs.py reads these structs too.
#pragma once

#include "unbound_job.h"

namespace rope {

// Those that find the kernel which a captured launch follows. All are null if the driver lacks one.
struct GraphFunctions {
  void* capture_info;       // cuStreamGetCaptureInfo_v2
  void* node_type;          // cuGraphNodeGetType
  void* kernel_parameters;  // cuGraphKernelNodeGetParams_v2
  void* function_name;      // cuFuncGetName
};

// The addresses of the vendor's functions, so that the launcher builds without the vendor's headers.
struct Functions {
  void* current_stream;   // aoti_torch_get_current_cuda_stream
  void* launch;           // cuLaunchKernel, or one with its signature
  void* launch_with_pdl;  // cuLaunchKernelEx, or null if the kernel does not use PDL
  void* get_context;      // cuCtxGetCurrent, or null where threads need no context
  void* set_context;      // cuCtxSetCurrent
  void* context;          // the device's primary context
  GraphFunctions graph;
};

constexpr int kPdlAttribute = 6;  // CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION

// CUlaunchAttribute and CUlaunchConfig, as the driver has had them since CUDA 11.8.
struct LaunchAttribute {
  int32_t id, padding, value[16];
};

struct LaunchConfig {
  uint32_t grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  uint32_t attribute_count;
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
