// The tensors that a launch writes.
#pragma once

#include <vector>

#include "arguments.h"

namespace rope {

class Written {
 public:
  // `places` is a tuple of indices into `arguments`.
  Written(PyObject* places, const Arguments& arguments) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(places); ++i) {
      const size_t place = PyLong_AsSize_t(PyTuple_GET_ITEM(places, i));
      tensors_.push_back({place, arguments[place]->strides().vec()});
    }
  }

  // A remembered launch holds strides, and those of a newly allocated output may follow the token count.
  bool have_same_strides(const Arguments& arguments) const {
    for (const auto& [place, strides] : tensors_) {
      const c10::TensorImpl& tensor = *arguments[place];
      for (size_t dim = 0; dim < strides.size(); ++dim) {
        if (tensor.sizes()[dim] != 1 && tensor.strides()[dim] != strides[dim]) return false;
      }
    }
    return true;
  }

  // Call this before taking any address, because it moves a copy-on-write tensor.
  void begin_writing(const Arguments& arguments) const {
    for (const auto& [place, strides] : tensors_) {
      arguments[place]->mutable_data();
      if (!arguments[place]->is_inference()) arguments[place]->bump_version();
    }
  }

 private:
  std::vector<std::pair<size_t, std::vector<int64_t>>> tensors_;
};

}  // namespace rope
