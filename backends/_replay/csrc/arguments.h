// Reaches the tensors behind Python objects. It uses c10's headers alone: those of ATen and
// pybind11 would multiply the build time.
#pragma once

#include <Python.h>
#include <c10/core/TensorImpl.h>
#include <c10/util/SmallVector.h>

#include <cstring>
#include <memory>

namespace rope {

// Thrown when the Python error indicator is already set.
struct PythonError {};

using Owned = std::unique_ptr<PyObject, void (*)(PyObject*)>;

// Takes over the result of a call into Python.
inline Owned owned(PyObject* object) {
  if (object == nullptr) throw PythonError{};
  return Owned(object, Py_DecRef);
}

inline Owned item(PyObject* sequence, Py_ssize_t index) { return owned(PySequence_GetItem(sequence, index)); }

template <typename Struct>
Struct from_bytes(PyObject* bytes) {
  Struct value;
  TORCH_CHECK(PyBytes_Check(bytes) && PyBytes_GET_SIZE(bytes) == sizeof value, "not the bytes of the struct");
  std::memcpy(&value, PyBytes_AS_STRING(bytes), sizeof value);
  return value;
}

struct TensorTypes {
  PyObject* tensor;
  PyObject* parameter;
  PyObject* dtype;
  PyObject* pointer_attribute;  // the name "_cdata"
};

inline TensorTypes tensor_types;

// Null for anything but a plain tensor.
inline c10::TensorImpl* plain_tensor(PyObject* object) {
  PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  if (type != tensor_types.tensor && type != tensor_types.parameter) return nullptr;
  const Owned pointer = owned(PyObject_GetAttr(object, tensor_types.pointer_attribute));
  return static_cast<c10::TensorImpl*>(PyLong_AsVoidPtr(pointer.get()));
}

// A call's tensors, in the order in which its nested tuples hold them.
using Arguments = c10::SmallVector<c10::TensorImpl*, 32>;

// Skips None. Returns false at anything else that is no plain tensor.
inline bool append_tensors(Arguments& arguments, PyObject* tuple) {
  TORCH_CHECK(PyTuple_Check(tuple), "expected a tuple");
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple); ++i) {
    if (PyTuple_GET_ITEM(tuple, i) == Py_None) continue;
    arguments.push_back(plain_tensor(PyTuple_GET_ITEM(tuple, i)));
    if (arguments.back() == nullptr) return false;
  }
  return true;
}

}  // namespace rope
