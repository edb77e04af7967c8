// Makes the results of a replayed call.
#pragma once

#include <vector>

#include "arguments.h"

namespace rope {

class Outputs {
 public:
  // `allocate(*activations)` gave `outputs` for the call that was validated.
  Outputs(PyObject* allocate, PyObject* activations, PyObject* outputs) : allocate_(owned(Py_NewRef(allocate))) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(outputs); ++i) {
      PyObject* output = PyTuple_GET_ITEM(outputs, i);
      places_.push_back(output == Py_None ? kNone : only_place(output, activations));
      allocates_ |= places_.back() == kUnknown;
    }
  }

  // Appends newly allocated tensors to `arguments`. Null if a mode made an allocation return a subclass.
  Owned make(PyObject* activations, Arguments& arguments) const {
    if (!allocates_) return picked(activations);
    Owned outputs = owned(PyObject_CallObject(allocate_.get(), activations));
    if (!append_tensors(arguments, outputs.get())) outputs.reset();
    return outputs;
  }

 private:
  static constexpr Py_ssize_t kNone = -1, kUnknown = -2;

  // A tensor that was passed twice may be two objects next time.
  static Py_ssize_t only_place(PyObject* output, PyObject* activations) {
    Py_ssize_t place = kUnknown;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(activations); ++i) {
      if (PyTuple_GET_ITEM(activations, i) != output) continue;
      if (place != kUnknown) return kUnknown;
      place = i;
    }
    return place;
  }

  // A call in place returns its own arguments, and needs no Python for that.
  Owned picked(PyObject* activations) const {
    Owned outputs = owned(PyTuple_New(places_.size()));
    for (size_t i = 0; i < places_.size(); ++i) {
      PyObject* output = places_[i] == kNone ? Py_None : PyTuple_GET_ITEM(activations, places_[i]);
      PyTuple_SET_ITEM(outputs.get(), i, Py_NewRef(output));
    }
    return outputs;
  }

  Owned allocate_;
  std::vector<Py_ssize_t> places_;  // of each output among the activations
  bool allocates_ = false;
};

}  // namespace rope
