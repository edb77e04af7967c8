// Remembers validated calls by their signature, and runs later ones without validation.
// All state here is guarded by the GIL.
#pragma once

#include <memory>
#include <string>
#include <unordered_map>

#include "outputs.h"
#include "signature.h"

namespace rope {

constexpr Py_ssize_t kCallFields = 6;

// `Launch` is made from a Python object and the call's arguments, outputs included. Its `run` takes a
// `Signature` with the outputs appended, and returns false if it has done nothing.
template <typename Launch>
class Replays {
 public:
  // remember(*call, allocate, outputs, max_first_position, launch)
  static constexpr Py_ssize_t kRememberArity = kCallFields + 4;

  static PyObject* remember(PyObject* const* args) {
    Signature signature;
    if (!signature.read(args)) Py_RETURN_NONE;
    PyObject* const* rest = args + kCallFields;
    if (!append_tensors(signature.arguments, rest[1])) Py_RETURN_NONE;
    const auto plan = std::make_shared<const Plan>(
        Plan{std::string(signature.bytes()), Outputs(rest[0], args[2], rest[1]), signature.packed_tokens,
             PyLong_AsLongLong(rest[2]), Launch(rest[3], signature.arguments)});
    if (plans_.size() >= kMaxPlans) plans_.clear();
    plans_.erase(plan->signature);
    plans_.emplace(plan->signature, plan);
    Py_RETURN_NONE;
  }

  // replay(*call) -> outputs, or None if the call must be validated
  static PyObject* replay(PyObject* const* args) {
    Signature signature;
    if (!signature.read(args)) Py_RETURN_NONE;
    const auto found = plans_.find(signature.bytes());
    if (found == plans_.end()) Py_RETURN_NONE;
    const std::shared_ptr<const Plan> plan = found->second;  // another thread may drop it meanwhile
    if (signature.packed_tokens > plan->max_packed_tokens) Py_RETURN_NONE;
    if (signature.first_position < 0 || signature.first_position > plan->max_first_position) Py_RETURN_NONE;

    Owned outputs = plan->outputs.make(args[2], signature.arguments);
    if (outputs == nullptr || !plan->launch.run(signature)) Py_RETURN_NONE;
    return outputs.release();
  }

 private:
  static constexpr size_t kMaxPlans = 2048;

  struct Plan {
    std::string signature;
    Outputs outputs;
    int64_t max_packed_tokens, max_first_position;
    Launch launch;
  };

  // Never destroyed: plans hold Python objects, and the interpreter is gone by then.
  static inline auto& plans_ = *new std::unordered_map<std::string_view, std::shared_ptr<const Plan>>;
};

}  // namespace rope
