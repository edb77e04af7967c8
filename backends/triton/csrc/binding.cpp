// Replays validated calls through Triton's own launcher. It needs no GPU toolkit to build.
#include <c10/core/DeviceGuard.h>

#include <vector>

#include "module.h"
#include "replay.h"

namespace rope {
namespace {

// Made from (launch, pattern, written), as replay.py describes them.
class TritonLaunch {
 public:
  TritonLaunch(PyObject* parts, const Arguments& arguments)
      : launch_(owned(PySequence_GetItem(parts, 0))), pattern_(owned(PySequence_GetItem(parts, 1))) {
    const Owned written = owned(PySequence_GetItem(parts, 2));
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(written.get()); ++i) {
      const size_t place = PyLong_AsSize_t(PyTuple_GET_ITEM(written.get(), i));
      written_.push_back({place, arguments[place]->strides().vec()});
    }
  }

  bool run(const Signature& signature) const {
    const Arguments& arguments = signature.arguments;
    for (const Written& written : written_) {
      if (!written.has_strides_of(*arguments[written.place])) return false;
    }
    for (const Written& written : written_) {
      arguments[written.place]->mutable_data();  // moves a copy-on-write tensor, before any address is taken
      if (!arguments[written.place]->is_inference()) arguments[written.place]->bump_version();
    }
    const c10::DeviceGuard guard(arguments[0]->device());
    const Owned tensors = filled(pattern_.get(), arguments),
                tokens = owned(PyLong_FromLongLong(signature.packed_tokens));
    const Owned first_position = owned(PyLong_FromLongLong(signature.first_position));
    PyObject* args[] = {tensors.get(), tokens.get(), first_position.get()};
    return owned(PyObject_Vectorcall(launch_.get(), args, 3, nullptr)).get() == Py_True;
  }

 private:
  // The pattern holds strides, and those of a new output may follow the token count.
  struct Written {
    size_t place;
    std::vector<int64_t> strides;

    bool has_strides_of(const c10::TensorImpl& tensor) const {
      for (size_t dim = 0; dim < strides.size(); ++dim) {
        if (tensor.sizes()[dim] != 1 && tensor.strides()[dim] != strides[dim]) return false;
      }
      return true;
    }
  };

  // A copy of the nested tuples, with an address for each slice(place, byte offset).
  static Owned filled(PyObject* pattern, const Arguments& arguments) {
    if (PySlice_Check(pattern)) {
      const auto* blank = reinterpret_cast<PySliceObject*>(pattern);
      const uintptr_t start = reinterpret_cast<uintptr_t>(arguments[PyLong_AsSize_t(blank->start)]->data());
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
  std::vector<Written> written_;
};

using TritonReplays = Replays<TritonLaunch>;

PyMethodDef methods[] = {
    method<initialize, 2>("initialize"),
    method<TritonReplays::remember, TritonReplays::kRememberArity>("remember"),
    method<TritonReplays::replay, kCallFields>("replay"),
    {},
};

}  // namespace
}  // namespace rope

ROPE_MODULE(rope::methods)
