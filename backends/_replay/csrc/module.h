// Turns C++ functions into those of a Python module.
#pragma once

#include "arguments.h"

namespace rope {

// initialize(Tensor, Parameter, dtype)
inline PyObject* initialize(PyObject* const* args) {
  tensor_types = {Py_NewRef(args[0]), Py_NewRef(args[1]), Py_NewRef(args[2]), PyUnicode_InternFromString("_cdata")};
  Py_RETURN_NONE;
}

template <PyObject* (*kFunction)(PyObject* const*), Py_ssize_t kArity>
PyMethodDef method(const char* name) {
  using Entry = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t);  // MSVC offers one for each calling convention
  const Entry entry = [](PyObject*, PyObject* const* args, Py_ssize_t count) -> PyObject* {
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

}  // namespace rope

#define ROPE_MODULE(methods)                                                                                        \
  PyMODINIT_FUNC C10_CONCATENATE(PyInit_, TORCH_EXTENSION_NAME)() {                                                 \
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, C10_STRINGIZE(TORCH_EXTENSION_NAME), nullptr, -1, methods}; \
    return PyModule_Create(&module);                                                                                \
  }
