// Replays validated calls through Triton's own launcher. It needs no GPU toolkit to build.
#include <c10/core/DeviceGuard.h>

#include "replay.h"
#include "written.h"

namespace rope {
namespace {

// Made from (launch, pattern, written), as replay.py describes them.
class TritonLaunch {
 public:
  TritonLaunch(PyObject* parts, const Arguments& arguments)
      : launch_(item(parts, 0)), pattern_(item(parts, 1)), written_(item(parts, 2).get(), arguments) {}

  bool run(const Signature& signature, bool is_first) const {
    const Arguments& arguments = signature.arguments;
    if (!written_.have_same_strides(arguments)) return false;
    written_.begin_writing(arguments);
    const c10::DeviceGuard guard(arguments[0]->device());
    const Owned tensors = filled(pattern_.get(), arguments),
                tokens = owned(PyLong_FromLongLong(signature.packed_tokens));
    const Owned first_position = owned(PyLong_FromLongLong(signature.first_position));
    PyObject* args[] = {tensors.get(), tokens.get(), first_position.get(), is_first ? Py_True : Py_False};
    return owned(PyObject_Vectorcall(launch_.get(), args, 4, nullptr)).get() == Py_True;
  }

 private:
  // A copy of the nested tuples, with an address for each slice(place, byte offset), and a length for each
  // slice(place, None).
  static Owned filled(PyObject* pattern, const Arguments& arguments) {
    if (PySlice_Check(pattern)) {
      const auto* blank = reinterpret_cast<PySliceObject*>(pattern);
      const c10::TensorImpl& tensor = *arguments[PyLong_AsSize_t(blank->start)];
      if (blank->stop == Py_None) return owned(PyLong_FromLongLong(tensor.numel()));
      const uintptr_t start = reinterpret_cast<uintptr_t>(tensor.data());
      return owned(PyLong_FromUnsignedLongLong(start + PyLong_AsSize_t(blank->stop)));
    }
    if (!PyTuple_Check(pattern)) return owned(Py_NewRef(pattern));
    Owned copy = owned(PyTuple_New(PyTuple_GET_SIZE(pattern)));
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(pattern); ++i) {
      PyTuple_SET_ITEM(copy.get(), i, filled(PyTuple_GET_ITEM(pattern, i), arguments).release());
    }
    return copy;
  }

  Owned launch_, pattern_;
  Written written_;
};

PyMethodDef methods[] = {
    ROPE_REPLAY_METHODS(TritonLaunch),
    {},
};

}  // namespace
}  // namespace rope

ROPE_MODULE(rope::methods)
