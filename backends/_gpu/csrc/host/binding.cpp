// The launcher: puts a call's addresses into a `Launch`, and hands it to the driver.
// It needs only a C++ compiler, and python_launch.py stands in without one. All state here is guarded by the GIL.
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <utility>

#include "launch.h"
#include "previous_kernel.h"
#include "replay.h"
#include "written.h"

namespace rope {
namespace {

uint32_t longest_gradient(const Job& job) {
  uint32_t longest = 0;
  for (const auto& [of_weight, of_bias] : job.gradients)
    longest = std::max({longest, of_weight.length, of_bias.length});
  return longest;
}

// An index kernel releases the next kernel early, so the launch after one gains by PDL at any token count.
bool follows_index_kernel = false;

bool gains_by_pdl(const Launch& launch, uint32_t tokens, void* stream) {
  const bool follows_ours = std::exchange(follows_index_kernel, false);
  const auto [begin, end] = launch.tokens_without_pdl;
  return tokens >= end || is_released_early(launch.functions.graph, stream).value_or(follows_ours || tokens < begin);
}

int launch_kernel(const Launch& launch, const Kernel& kernel, Job& job, void* stream, bool wants_pdl) {
  const Functions& functions = launch.functions;
  if (void* context = nullptr; functions.get_context && call(functions.get_context, &context) == 0 && !context) {
    call(functions.set_context, functions.context);  // a new thread has none until it calls the CUDA runtime
  }
  const Kind& kind = kernel.kind;
  const uint32_t threads = kind.block_threads;
  uint32_t x, y;
  if (job.adds_up) {
    x = (longest_gradient(job) + kSummedColumns - 1) / kSummedColumns, y = kind.segment_count;
  } else if (kind.is_norm_backward) {
    x = std::max(job.segments[0].groups, job.segments[1].groups), y = kind.segment_count;
  } else {
    const uint32_t tokens = std::max(job.tokens, 1u);  // the trial at start-up has none
    x = (std::min(tokens, kind.tokens_per_tile) * kind.threads_per_token + threads - 1) / threads;
    y = (tokens - 1) / kind.tokens_per_tile + 1;
  }
  const void* parameters[] = {&job, &kind};  // only the general form has the second
  // The sums' blocks would start at once, and hold their registers for the whole of the backward pass.
  if (functions.launch_with_pdl == nullptr || job.adds_up || !wants_pdl) {
    return call(functions.launch, kernel.function, x, y, 1u, threads, 1u, 1u, 0u, stream, +parameters, nullptr);
  }
  alignas(8) LaunchAttribute pdl{kPdlAttribute, 0, {1}};
  const LaunchConfig config{{x, y, 1}, {threads, 1, 1}, 0, stream, &pdl, 1};
  return call(functions.launch_with_pdl, &config, kernel.function, +parameters, nullptr);
}

// Made from the tuple (the bytes of a Launch, the places of the written tensors, a function that describes a status).
class NativeLaunch {
 public:
  NativeLaunch(PyObject* parts, const Arguments& arguments)
      : launch_(from_bytes<Launch>(item(parts, 0).get())),
        written_(item(parts, 1).get(), arguments),
        describe_status_(item(parts, 2)) {}

  void run_as_validated(const Arguments& arguments) const { run(arguments, 0, launch_.unbound.job.first_position); }

  bool run(const Signature& signature, bool is_first) const {
    const volatile Faults& faults = *launch_.unbound.job.faults;
    if (is_first && (faults.bad_position || faults.bad_slot)) return false;  // a validated call raises them
    // The partial sums were sized for the validated call's token count.
    if (launch_.for_many_tokens.kind.is_norm_backward && !has_same_tokens(launch_.unbound, signature.packed_tokens))
      return false;
    if (!written_.have_same_strides(signature.arguments)) return false;
    run(signature.arguments, signature.packed_tokens, signature.first_position);
    return true;
  }

 private:
  void run(const Arguments& arguments, uint32_t packed_tokens, uint32_t first_position) const {
    written_.begin_writing(arguments);
    Job job = bound(launch_.unbound, arguments, packed_tokens, first_position);
    const Kernel& kernel = job.tokens <= launch_.most_few_tokens ? launch_.for_few_tokens : launch_.for_many_tokens;
    const c10::Device device = arguments[0]->device();
    const c10::DeviceGuard guard(device);
    void* stream = nullptr;
    TORCH_CHECK(call(launch_.functions.current_stream, int32_t{device.index()}, &stream) == 0, "no stream on ", device);
    const bool wants_pdl = gains_by_pdl(launch_, job.tokens, stream);
    PyThreadState* const python = PyEval_SaveThread();  // a launch blocks while the device's queue is full
    int status = launch_kernel(launch_, kernel, job, stream, wants_pdl);
    job.adds_up = status == 0 && longest_gradient(job) > 0;
    if (job.adds_up) status = launch_kernel(launch_, kernel, job, stream, wants_pdl);
    PyEval_RestoreThread(python);
    if (status == 0) return;
    const Owned cause = owned(PyObject_CallFunction(describe_status_.get(), "i", status));
    PyErr_Format(PyExc_RuntimeError, "rope_dispatch could not launch its kernel: %S", cause.get());
    throw PythonError{};
  }

  Launch launch_;
  Written written_;
  Owned describe_status_;
};

// launch(the parts of a NativeLaunch, tensors)
PyObject* launch(PyObject* const* args) {
  Arguments arguments;
  TORCH_CHECK(append_tensors(arguments, args[1]), "expected plain tensors");
  NativeLaunch(args[0], arguments).run_as_validated(arguments);
  Py_RETURN_NONE;
}

// try_launch(the bytes of a Launch with no tokens, a stream's handle) -> status
PyObject* try_launch(PyObject* const* args) {
  Launch trial = from_bytes<Launch>(args[0]);
  void* const stream = PyLong_AsVoidPtr(args[1]);
  return PyLong_FromLong(launch_kernel(trial, trial.for_many_tokens, trial.unbound.job, stream, true));
}

PyObject* note_index_kernel(PyObject* const*) {
  follows_index_kernel = true;
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    method<launch, 2>("launch"),
    method<try_launch, 2>("try_launch"),
    method<note_index_kernel, 0>("note_index_kernel"),
    ROPE_REPLAY_METHODS(NativeLaunch),
    {},
};

}  // namespace
}  // namespace rope

ROPE_MODULE(rope::methods)
