// Shares a range out among torch's own threads.
#pragma once

#include <c10/util/Exception.h>
#include <pthread.h>

// torch 2.9 has no C function for this. Its template is built with OpenMP, and links to the runtime that torch loaded.
#ifdef _OPENMP
#include <ATen/Parallel.h>
#else
#include <torch/csrc/stable/c/shim.h>
#endif

#include <atomic>
#include <cfenv>

#include "job.h"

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
#ifdef _OPENMP
  at::parallel_for(0, count, grain, serve_run);
#else
  const auto call = [](int64_t begin, int64_t end, void* it) { (*static_cast<decltype(serve_run)*>(it))(begin, end); };
  TORCH_CHECK(torch_parallel_for(0, count, grain, call, &serve_run) == 0, "rope_dispatch ran out of memory");
#endif
}

}  // namespace rope
