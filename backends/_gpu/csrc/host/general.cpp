// `load_inline` must make a Python module. The general form's functions are those of device/general.cu.
#include <Python.h>

#define ROPE_PASTE(a, b) a##b
#define ROPE_INIT(name) ROPE_PASTE(PyInit_, name)

PyMODINIT_FUNC ROPE_INIT(TORCH_EXTENSION_NAME)() {
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "rope_dispatch_general"};
  return PyModule_Create(&module);
}
