// Remembers validated calls by their signature, and runs later ones without validation.
// All state here is guarded by the GIL.
#pragma once

#include <memory>
#include <string>
#include <unordered_map>
#include <variant>

#include "layer_table.h"
#include "module.h"
#include "outputs.h"
#include "signature.h"

namespace rope {

constexpr Py_ssize_t kCallFields = 6;

// `Launch` is made from a Python object and the call's arguments, outputs included. Its `run` takes a `Signature`
// with the outputs appended, and whether it is the call's first launch. It returns false if it has done nothing.
// A move's launches share their indices, so one of them refuses before any has written a cache, or none does.
template <typename Launch>
class Replays {
 public:
  // remember(*call, allocate, outputs, (packed tokens, least first position, greatest first position), steps)
  // Each step is (the parts of a Launch, the places of a move's layers, the function that makes their table).
  static PyObject* remember(PyObject* const* args) {
    Signature signature;
    if (!signature.read(args)) Py_RETURN_NONE;
    PyObject* const* rest = args + kCallFields;
    const auto bound = [&](Py_ssize_t index) { return PyLong_AsLongLong(item(rest[2], index).get()); };
    // The signature goes by the dimensions alone, so it may take another axis for that of packed tokens.
    if (signature.packed_tokens && signature.packed_tokens != bound(0)) Py_RETURN_NONE;
    if (!append_tensors(signature.arguments, rest[1])) Py_RETURN_NONE;
    Launches launches{Outputs(rest[0], args[2], rest[1]), signature.packed_tokens, bound(1), bound(2)};
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(rest[3]); ++i) {
      PyObject* step = PyTuple_GET_ITEM(rest[3], i);
      launches.steps.push_back({Launch(item(step, 0).get(), signature.arguments), LayerTable(step, 1)});
    }
    return keep(signature, std::move(launches));
  }

  // remember_route(*call, route): like calls return route(activations, positions, options)
  static PyObject* remember_route(PyObject* const* args) {
    Signature signature;
    if (!signature.read(args)) Py_RETURN_NONE;
    return keep(signature, owned(Py_NewRef(args[kCallFields])));
  }

  // replay(*call) -> outputs, or None if the call must be validated
  static PyObject* replay(PyObject* const* args) {
    Signature signature;
    if (!signature.read(args)) Py_RETURN_NONE;
    const auto found = plans_.find(signature.bytes());
    if (found == plans_.end()) Py_RETURN_NONE;
    const std::shared_ptr<const Plan> plan = found->second;  // another thread may drop it meanwhile
    if (const Owned* route = std::get_if<Owned>(&plan->action)) {
      PyObject* passed[] = {args[2], args[3], args[5]};
      return PyObject_Vectorcall(route->get(), passed, 3, nullptr);
    }
    return std::get_if<Launches>(&plan->action)->run(signature, args[2]);
  }

 private:
  static constexpr size_t kMaxPlans = 2048;

  struct Step {
    Launch launch;
    LayerTable layers;
  };

  struct Launches {
    Outputs outputs;
    int64_t max_packed_tokens, min_first_position, max_first_position;
    std::vector<Step> steps{};

    PyObject* run(Signature& signature, PyObject* activations) const {
      const int64_t first = signature.first_position;
      if (signature.packed_tokens > max_packed_tokens || first < min_first_position || first > max_first_position)
        Py_RETURN_NONE;
      Owned results = outputs.make(activations, signature.arguments);
      if (results == nullptr) Py_RETURN_NONE;
      const size_t argument_count = signature.arguments.size();
      for (const Step& step : steps) {
        const Owned table = step.layers.append_to(signature.arguments);
        if (!step.launch.run(signature, &step == &steps.front())) Py_RETURN_NONE;
        signature.arguments.resize(argument_count);
      }
      return results.release();
    }
  };

  struct Plan {
    std::string signature;
    std::variant<Launches, Owned> action;
  };

  static PyObject* keep(const Signature& signature, std::variant<Launches, Owned> action) {
    const auto plan = std::make_shared<const Plan>(Plan{std::string(signature.bytes()), std::move(action)});
    if (plans_.size() >= kMaxPlans) plans_.clear();
    plans_.erase(plan->signature);
    plans_.emplace(plan->signature, plan);
    Py_RETURN_NONE;
  }

  // Never destroyed: plans hold Python objects, and the interpreter is gone by then.
  static inline auto& plans_ = *new std::unordered_map<std::string_view, std::shared_ptr<const Plan>>;
};

}  // namespace rope

// The entries of a module's table of functions that `Replayer` in base.py describes.
#define ROPE_REPLAY_METHODS(Launch)                                                                    \
  method<initialize, 3>("initialize"), method<Replays<Launch>::remember, kCallFields + 4>("remember"), \
      method<Replays<Launch>::remember_route, kCallFields + 1>("remember_route"),                      \
      method<Replays<Launch>::replay, kCallFields>("replay")
