// Makes a replayed move's table of layers, from the addresses that its caches have now.
#pragma once

#include <vector>

#include "arguments.h"

namespace rope {

class LayerTable {
 public:
  // `parts[first]` has the places of the layers' tensors, or None for an absent one. It is empty but in a move.
  // `parts[first + 1]` makes the table from a tuple of their addresses.
  LayerTable(PyObject* parts, Py_ssize_t first) : make_(item(parts, first + 1)) {
    const Owned places = item(parts, first);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(places.get()); ++i) {
      PyObject* place = PyTuple_GET_ITEM(places.get(), i);
      places_.push_back(place == Py_None ? -1 : PyLong_AsSsize_t(place));
    }
  }

  // The result keeps the table alive.
  Owned append_to(Arguments& arguments) const {
    if (places_.empty()) return Owned(nullptr, Py_DecRef);
    const Owned addresses = owned(PyTuple_New(places_.size()));
    for (size_t i = 0; i < places_.size(); ++i) {
      // `mutable_data` moves a copy-on-write tensor now, and not after its address is in the table.
      void* address = places_[i] < 0 ? nullptr : arguments[places_[i]]->mutable_data();
      PyTuple_SET_ITEM(addresses.get(), i, owned(PyLong_FromVoidPtr(address)).release());
    }
    Owned table = owned(PyObject_CallOneArg(make_.get(), addresses.get()));
    arguments.push_back(plain_tensor(table.get()));
    TORCH_CHECK(arguments.back() != nullptr, "a mode made the table of layers a tensor subclass");
    return table;
  }

 private:
  Owned make_;
  std::vector<Py_ssize_t> places_;
};

}  // namespace rope
