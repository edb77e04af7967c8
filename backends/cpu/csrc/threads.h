// Shares a range out among torch's own threads.
#pragma once

#include <c10/util/Exception.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cfenv>

#include "job.h"

#if __has_include(<torch/csrc/stable/c/shim.h>)
#include <torch/csrc/stable/c/shim.h>
#else
// torch 2.9 lacks this function, and its template needs a compiler with OpenMP. So this calls the OpenMP runtime that
// torch has loaded. LLVM's and Intel's have GNU's entry point too.
#include <ATen/Parallel.h>

extern "C" void GOMP_parallel(void (*)(void*), void*, unsigned threads, unsigned flags);
extern "C" int omp_get_thread_num(), omp_get_num_threads();

inline int torch_parallel_for(int64_t, int64_t count, int64_t grain, void (*serve)(int64_t, int64_t, void*),
                              void* data) {
  std::atomic<int> status = 0;
  auto serve_own_run = [&] {
    const int64_t runs = std::min<int64_t>(omp_get_num_threads(), (count + grain - 1) / grain),
                  own = omp_get_thread_num();
    try {
      if (own < runs) serve(count * own / runs, count * (own + 1) / runs, data);
    } catch (const std::bad_alloc&) {
      status = 1;
    }
  };
  GOMP_parallel([](void* it) { (*static_cast<decltype(serve_own_run)*>(it))(); }, &serve_own_run, at::get_num_threads(),
                0);
  return status;
}
#endif

namespace rope {

// `torch.set_flush_denormal` reaches only the thread that calls it, so results would follow the thread count.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() { std::fegetenv(&previous_), std::fesetenv(FE_DFL_ENV); }
  ~DefaultFloatEnvironment() { std::fesetenv(&previous_); }

 private:
  std::fenv_t previous_;
};

// In a child that was forked after they started, GNU OpenMP would wait forever for its parent's threads.
inline std::atomic<bool> has_lost_threads = false;

inline void note_started_threads() {
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { has_lost_threads = true; });
}

// Calls `serve(begin, end)` on runs that cover `count` items. Up to `grain` items stay on this thread.
template <typename Serve>
void share_out(int64_t count, int64_t grain, Serve serve) {
  auto serve_run = [&](int64_t begin, int64_t end) {
    if (begin > 0) note_started_threads();
    const DefaultFloatEnvironment environment;
    serve(begin, end);
  };
  if (count <= grain || has_lost_threads) return serve_run(0, count);
  const auto call = [](int64_t begin, int64_t end, void* it) { (*static_cast<decltype(serve_run)*>(it))(begin, end); };
  TORCH_CHECK(torch_parallel_for(0, count, grain, call, &serve_run) == 0, "rope_dispatch ran out of memory");
}

}  // namespace rope
