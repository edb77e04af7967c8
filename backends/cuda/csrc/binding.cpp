// The Python module: launches a recipe on tensors, and replays calls that were validated before.
// All state here is guarded by the GIL.
#include <c10/core/DeviceGuard.h>

#include <cstring>

#include "module.h"
#include "recipe.h"
#include "replay.h"

// From PyTorch's stable C interface, on CUDA and ROCm alike.
extern "C" int32_t aoti_torch_get_current_cuda_stream(int32_t device_index, void** stream);

namespace rope {
namespace {

volatile Faults* faults = nullptr;
bool faults_reported = false;

// The bits are those of faults.Fault.
long fault_bits() { return faults == nullptr ? 0 : (faults->bad_position ? 1 : 0) | (faults->bad_slot ? 2 : 0); }

void check(const char* error, const char* action) {
  TORCH_CHECK(error == nullptr, "rope_dispatch could not ", action, ": ", error);
}

Recipe read_recipe(PyObject* bytes) {
  Recipe recipe{};
  TORCH_CHECK(PyBytes_Check(bytes) && PyBytes_GET_SIZE(bytes) <= Py_ssize_t{sizeof(Recipe)}, "malformed recipe");
  std::memcpy(&recipe, PyBytes_AS_STRING(bytes), PyBytes_GET_SIZE(bytes));
  return recipe;
}

void run(const Recipe& recipe, const Arguments& arguments, int64_t first_position) {
  const c10::Device device = arguments[recipe.segments[0].source.tensor]->device();
  const c10::DeviceGuard guard(device);
  if (faults == nullptr) {
    Faults* allocated = nullptr;
    check(allocate_faults(&allocated), "allocate pinned memory");
    faults = allocated;
  }
  Job job = bind(recipe, arguments.data(), first_position);
  job.faults = const_cast<Faults*>(faults);
  for (int i = 0; i < recipe.segment_count; ++i) {
    for (const int64_t written : {recipe.segments[i].output.tensor, recipe.segments[i].cache.tensor}) {
      if (written != kAbsent && !arguments[written]->is_inference()) arguments[written]->bump_version();
    }
  }
  void* stream = nullptr;
  TORCH_CHECK(aoti_torch_get_current_cuda_stream(device.index(), &stream) == 0, "no current stream on ", device);
  const char* error;
  Py_BEGIN_ALLOW_THREADS  // a launch blocks when the device's queue is full
      error = launch(job, device.index(), stream);
  Py_END_ALLOW_THREADS check(error, "launch its kernel");
}

// launch(recipe, tensors, first_position)
PyObject* launch_recipe(PyObject* const* args) {
  Arguments arguments;
  append_tuple(arguments, args[1]);
  run(read_recipe(args[0]), arguments, PyLong_AsLongLong(args[2]));
  Py_RETURN_NONE;
}

// launch_failure(device index) -> why the current device, which has that index, launches nothing; or None
PyObject* launch_failure(PyObject* const* args) {
  const char* error = prove_launch(PyLong_AsLong(args[0]));
  return error == nullptr ? Py_NewRef(Py_None) : PyUnicode_FromString(error);
}

// Made from a recipe's bytes.
struct RecipeLaunch {
  Recipe recipe;

  RecipeLaunch(PyObject* bytes, const Arguments&) : recipe(read_recipe(bytes)) {}

  bool run(const Signature& signature) const {
    if (!faults_reported && fault_bits() != 0) return false;  // the validated path warns of them
    rope::run(recipe, signature.arguments, signature.first_position);
    return true;
  }
};

using RecipeReplays = Replays<RecipeLaunch>;

// unreported_faults() -> the faults seen so far, once; does not wait for the device
PyObject* unreported_faults(PyObject* const*) {
  const long bits = faults_reported ? 0 : fault_bits();
  faults_reported |= bits != 0;
  return PyLong_FromLong(bits);
}

// take_faults() -> the faults seen so far, which it clears
PyObject* take_faults(PyObject* const*) {
  const long bits = fault_bits();
  if (bits & 1) faults->bad_position = 0;
  if (bits & 2) faults->bad_slot = 0;
  faults_reported = false;
  return PyLong_FromLong(bits);
}

PyMethodDef methods[] = {
    method<initialize, 2>("initialize"),
    method<launch_recipe, 3>("launch"),
    method<launch_failure, 1>("launch_failure"),
    method<RecipeReplays::remember, RecipeReplays::kRememberArity>("remember"),
    method<RecipeReplays::replay, kCallFields>("replay"),
    method<unreported_faults, 0>("unreported_faults"),
    method<take_faults, 0>("take_faults"),
    {},
};

}  // namespace
}  // namespace rope

ROPE_MODULE(rope::methods)
