// A stand-in for libcuda. An image is the length of a shared library, and then its bytes.
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

namespace {

constexpr int kOldDriver = 2, kInvalidImage = 200, kInvalidContext = 201;
thread_local void* current_context;
thread_local void* pushed_over;

struct Function {
  const void* kernel;
  int (*launch)(const void* kernel, unsigned x, unsigned y, unsigned threads, void** parameters);
};

struct LaunchConfig {
  unsigned grid[3], block[3];
};

}  // namespace

extern "C" {

int aoti_torch_get_current_cuda_stream(int, void** stream) { return *stream = nullptr, 0; }
int cuInit(unsigned) { return 0; }
int cuDeviceGet(int*, int) { return 0; }
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = malloc(1), 0; }
int cuCtxGetCurrent(void** context) { return *context = current_context, 0; }
int cuCtxSetCurrent(void* context) { return current_context = context, 0; }
int cuCtxPushCurrent_v2(void* context) { return pushed_over = current_context, current_context = context, 0; }
int cuCtxPopCurrent_v2(void**) { return current_context = pushed_over, 0; }
int cuThreadExchangeStreamCaptureMode(int*) { return 0; }
int cuStreamCreate(void**, unsigned) { return 0; }
int cuStreamDestroy_v2(void*) { return 0; }
int cuMemHostAlloc(void** memory, size_t bytes, unsigned) { return *memory = malloc(bytes), 0; }

int cuGetErrorString(int error, const char** text) {
  return *text = error == kOldDriver ? "CUDA driver version is insufficient" : nullptr, 0;
}

int cuModuleLoadData(void** module, const char* image) {
  if (current_context == nullptr) return kInvalidContext;
  int64_t length;
  memcpy(&length, image, sizeof length);
  char path[] = "/tmp/emulated-image-XXXXXX";
  const int file = mkstemp(path);
  *module = write(file, image + sizeof length, length) == length ? dlopen(path, RTLD_NOW) : nullptr;
  close(file);
  unlink(path);
  return *module == nullptr ? kInvalidImage : 0;
}

int cuModuleGetFunction(Function** function, void* module, const char* name) {
  *function = static_cast<Function*>(malloc(sizeof(Function)));
  **function = {dlsym(module, name), reinterpret_cast<decltype(Function::launch)>(dlsym(module, "emulated_launch"))};
  return (*function)->kernel == nullptr ? kInvalidImage : 0;
}

int cuLaunchKernel(Function* function, unsigned x, unsigned y, unsigned, unsigned threads, unsigned, unsigned, unsigned,
                   void*, void** parameters, void**) {
  return current_context == nullptr ? kInvalidContext : function->launch(function->kernel, x, y, threads, parameters);
}

int cuLaunchKernelEx(const LaunchConfig* config, Function* function, void** parameters, void**) {
  return cuLaunchKernel(function, config->grid[0], config->grid[1], 1, config->block[0], 1, 1, 0, 0, parameters, 0);
}

}  // extern "C"
