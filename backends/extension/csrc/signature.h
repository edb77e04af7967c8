// Everything about a call that validation in Python looks at.
//
// A call whose signature has passed validation once is launched without it. So this file holds no
// rule of its own, and there is one set of error messages. Two things change at every step and are
// left out: an int position, and the token count of packed ("thd") tensors. A call that is valid
// with some tokens is valid with fewer, so a bound stands in for each.
#pragma once

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <string_view>

#include "arguments.h"

namespace rope {

class Signature {
 public:
  Arguments arguments;         // activations, positions, slots, settings
  int64_t packed_tokens = 0;   // 0 unless the layout is "thd"
  int64_t first_position = 0;  // when the positions are an int

  // `call` holds the fields of base.Call. False if the call is of a kind that is never remembered.
  bool read(PyObject* const* call) {
    PyObject *op = call[0], *order = call[1], *activations = call[2];
    PyObject *positions = call[3], *slots = call[4], *settings = call[5];
    append_tuple(arguments, activations);
    const size_t activation_count = arguments.size();
    if (activation_count == 0 || arguments[0] == nullptr || !is_ordinary(*arguments[0])) return false;
    arguments.push_back(plain_tensor(positions));
    arguments.push_back(plain_tensor(slots));
    const bool is_packed = arguments.back() == nullptr ? arguments[0]->dim() == 3 : arguments.back()->dim() == 1;
    if (is_packed && arguments[0]->dim() > 0) packed_tokens = arguments[0]->sizes()[0];
    append_tuple(arguments, settings);

    // Tracers and function transforms show in the thread's dispatch keys.
    words_ = {reinterpret_cast<intptr_t>(op), c10::GradMode::is_enabled(), c10::InferenceMode::is_enabled(),
              static_cast<int64_t>(c10::impl::tls_local_dispatch_key_set().included_.raw_repr())};
    if (!add_scalar(order)) return false;
    size_t place = 0;
    for (; place < activation_count; ++place) {
      if (!add(place, PyTuple_GET_ITEM(activations, place), TokenAxis::kFirst)) return false;
    }
    if (PyLong_CheckExact(positions)) {
      if (!read_int(positions, first_position)) return false;
      words_.push_back(kFirstPosition);
    } else if (positions == Py_Ellipsis) {  // each token has its own cos and sin
      words_.push_back(kPerToken);
    } else if (!add(place, positions, TokenAxis::kLast)) {
      return false;
    }
    if (!add(++place, slots, TokenAxis::kLast)) return false;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(settings); ++i) {
      const bool has_tokens = positions == Py_Ellipsis && i < kAngleSettings;
      if (!add(++place, PyTuple_GET_ITEM(settings, i), has_tokens ? TokenAxis::kFirst : TokenAxis::kNone)) return false;
    }
    add_shared_memory();
    return true;
  }

  std::string_view bytes() const {
    return {reinterpret_cast<const char*>(words_.data()), words_.size() * sizeof(int64_t)};
  }

 private:
  static constexpr Py_ssize_t kAngleSettings = 2;  // the settings start with cos and sin
  enum Tag : int64_t { kNone, kFalse, kTrue, kInt, kFloat, kString, kTensor, kFirstPosition, kPerToken };
  enum class TokenAxis { kNone, kFirst, kLast };
  struct Span {
    int64_t place, begin, end;
  };

  static bool is_ordinary(const c10::TensorImpl& tensor) {
    return tensor.has_storage() && !tensor.is_nested() && !tensor.is_meta() &&
           !tensor.key_set().has(c10::DispatchKey::Functionalize) && tensor.numel() > 0 && tensor.storage_initialized();
  }

  static bool read_int(PyObject* object, int64_t& value) {
    int overflow = 0;
    value = PyLong_AsLongLongAndOverflow(object, &overflow);
    return overflow == 0;
  }

  bool add(size_t place, PyObject* object, TokenAxis token_axis) {
    const c10::TensorImpl* tensor = arguments[place];
    if (tensor == nullptr) return add_scalar(object);
    if (!is_ordinary(*tensor)) return false;
    const auto sizes = tensor->sizes(), strides = tensor->strides();
    const int64_t dims = sizes.size();
    const int64_t token_dim = token_axis == TokenAxis::kFirst ? 0 : token_axis == TokenAxis::kLast ? dims - 1 : -1;
    // The dispatch keys tell the kind of device, and inference tensors and lazy negation too.
    const int64_t scalar_type = static_cast<int64_t>(tensor->dtype().toScalarType());
    const int64_t device_index = static_cast<uint8_t>(tensor->device().index());
    const int64_t begin = reinterpret_cast<intptr_t>(tensor->data());
    // A kernel may have been compiled for the alignment.
    words_.push_back(kTensor | scalar_type << 8 | device_index << 16 | int64_t{tensor->requires_grad()} << 24 |
                     (begin & 15) << 28 | dims << 32);
    words_.push_back(static_cast<int64_t>(tensor->key_set().raw_repr()));
    int64_t extent = 1;
    for (int64_t dim = 0; dim < dims; ++dim) {
      words_.push_back(sizes[dim] - (dim == token_dim ? packed_tokens : 0));
      words_.push_back(strides[dim]);
      extent += (sizes[dim] - 1) * strides[dim];
    }
    const int64_t item_bytes = tensor->itemsize();
    // A storage can shrink under its tensors, and validation refuses those.
    const int64_t storage_bytes = tensor->unsafe_storage().nbytes();
    if ((tensor->storage_offset() + extent) * item_bytes > storage_bytes) return false;
    spans_.push_back({static_cast<int64_t>(place), begin, begin + extent * item_bytes});
    return true;
  }

  bool add_scalar(PyObject* object) {
    if (object == Py_None || object == Py_False || object == Py_True) {
      words_.push_back(object == Py_None ? kNone : object == Py_False ? kFalse : kTrue);
      return true;
    }
    if (int64_t value; PyLong_CheckExact(object) && read_int(object, value)) {
      words_.append({kInt, value});
      return true;
    }
    if (PyFloat_CheckExact(object)) {
      const double value = PyFloat_AS_DOUBLE(object);
      words_.append({kFloat, 0});
      memcpy(&words_.back(), &value, sizeof value);
      return true;
    }
    if (!PyUnicode_CheckExact(object) || !PyUnicode_IS_ASCII(object)) return false;
    const int64_t length = PyUnicode_GET_LENGTH(object);
    words_.append({kString, length});
    const size_t start = words_.size();
    words_.append((length + 7) / 8, int64_t{0});
    memcpy(words_.data() + start, PyUnicode_DATA(object), length);
    return true;
  }

  // Whether two tensors overlap depends on their addresses only where their byte ranges meet.
  void add_shared_memory() {
    for (auto a = spans_.begin(); a != spans_.end(); ++a) {
      for (auto b = a + 1; b != spans_.end(); ++b) {
        if (a->begin < b->end && b->begin < a->end) words_.append({a->place, b->place, b->begin - a->begin});
      }
    }
  }

  c10::SmallVector<int64_t, 256> words_;
  c10::SmallVector<Span, 16> spans_;
};

}  // namespace rope
