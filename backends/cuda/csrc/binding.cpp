// The Python module: launches a recipe on tensors, and replays calls that were validated before.
// All state here is guarded by the GIL.
#include <Python.h>
#include <c10/core/DeviceGuard.h>

#include <cstring>
#include <memory>
#include <string>
#include <unordered_map>

#include "recipe.h"
#include "signature.h"

// From PyTorch's stable C interface, on CUDA and ROCm alike.
extern "C" int32_t aoti_torch_get_current_cuda_stream(int32_t device_index, void** stream);

namespace rope {
namespace {

constexpr size_t kMaxPlans = 2048;
constexpr Py_ssize_t kCallFields = 6;

using Owned = std::unique_ptr<PyObject, void (*)(PyObject*)>;

struct Plan {
  std::string signature;
  Recipe recipe;
  Owned allocate;
  int64_t max_packed_tokens, max_first_position;
};

// Never destroyed: plans hold Python objects, and the interpreter is gone by then.
auto& plans = *new std::unordered_map<std::string_view, std::shared_ptr<const Plan>>;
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
  Py_END_ALLOW_THREADS
  check(error, "launch its kernel");
}

// initialize(Tensor, Parameter)
PyObject* initialize(PyObject* const* args) {
  tensor_types = {Py_NewRef(args[0]), Py_NewRef(args[1]), PyUnicode_InternFromString("_cdata")};
  Py_RETURN_NONE;
}

// launch(recipe, tensors, first_position)
PyObject* launch_recipe(PyObject* const* args) {
  Arguments arguments;
  append_tuple(arguments, args[1]);
  run(read_recipe(args[0]), arguments, PyLong_AsLongLong(args[2]));
  Py_RETURN_NONE;
}

// remember(*call, recipe, allocate)
PyObject* remember(PyObject* const* args) {
  Signature signature;
  if (!signature.read(args)) Py_RETURN_NONE;
  const Recipe recipe = read_recipe(args[kCallFields]);
  const Tensors tensors = signature.arguments.data();
  const int64_t rows = recipe.cos == kAbsent ? 0 : table_rows(*tensors[recipe.cos]);
  const int64_t spare_rows = rows - axis_size(recipe.segments[0].source, 1, tensors);
  const auto plan = std::make_shared<const Plan>(
      Plan{std::string(signature.bytes()), recipe, Owned(Py_NewRef(args[kCallFields + 1]), Py_DecRef),
           signature.packed_tokens, std::max<int64_t>(spare_rows, 0)});
  if (plans.size() >= kMaxPlans) plans.clear();
  plans.erase(plan->signature);
  plans.emplace(plan->signature, plan);
  Py_RETURN_NONE;
}

// replay(*call) -> outputs, or None if the call must be validated
PyObject* replay(PyObject* const* args) {
  Signature signature;
  if ((!faults_reported && fault_bits() != 0) || !signature.read(args)) Py_RETURN_NONE;
  const auto found = plans.find(signature.bytes());
  if (found == plans.end()) Py_RETURN_NONE;
  const std::shared_ptr<const Plan> plan = found->second;  // another thread may drop it meanwhile
  if (signature.packed_tokens > plan->max_packed_tokens) Py_RETURN_NONE;
  if (signature.first_position < 0 || signature.first_position > plan->max_first_position) Py_RETURN_NONE;

  Owned outputs(PyObject_CallObject(plan->allocate.get(), args[2]), Py_DecRef);
  if (outputs == nullptr) throw PythonError{};
  append_tuple(signature.arguments, outputs.get());
  for (int i = 0; i < plan->recipe.segment_count; ++i) {
    for (const int64_t output : {plan->recipe.segments[i].output.tensor, plan->recipe.segments[i].weight_sums}) {
      // A mode can make an allocation return a subclass.
      if (output != kAbsent && signature.arguments[output] == nullptr) Py_RETURN_NONE;
    }
  }
  run(plan->recipe, signature.arguments, signature.first_position);
  return outputs.release();
}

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

template <PyObject* (*kFunction)(PyObject* const*), Py_ssize_t kArity>
PyMethodDef method(const char* name) {
  const auto entry = +[](PyObject*, PyObject* const* args, Py_ssize_t count) -> PyObject* {
    try {
      TORCH_CHECK(count == kArity, "expected ", kArity, " arguments, got ", count);
      return kFunction(args);
    } catch (const PythonError&) {
    } catch (const c10::Error& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what_without_backtrace());
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(entry)), METH_FASTCALL, nullptr};
}

PyMethodDef methods[] = {
    method<initialize, 2>("initialize"),
    method<launch_recipe, 3>("launch"),
    method<remember, kCallFields + 2>("remember"),
    method<replay, kCallFields>("replay"),
    method<unreported_faults, 0>("unreported_faults"),
    method<take_faults, 0>("take_faults"),
    {},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, C10_STRINGIZE(TORCH_EXTENSION_NAME), nullptr, -1, methods};

}  // namespace
}  // namespace rope

PyMODINIT_FUNC C10_CONCATENATE(PyInit_, TORCH_EXTENSION_NAME)() { return PyModule_Create(&rope::module); }
