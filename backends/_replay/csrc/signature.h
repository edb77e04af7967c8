// Everything about a call that validation in Python looks at.
//
// A call whose signature has passed validation once is launched without it. So this file holds no
// rule of its own, and there is one set of error messages. Two things change at every step and are
// left out: an int position, and the token count of packed ("thd") tensors. A call that is valid
// with some tokens is valid with fewer, so a bound stands in for each. The lengths of a page
// table's lists are left out too, as any length is valid.
#pragma once

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <tuple>

#include "arguments.h"

namespace rope {

class Signature {
 public:
  Arguments arguments;
  int64_t packed_tokens = 0;   // 0 unless the layout is "thd"
  int64_t first_position = 0;  // when the positions are an int

  // `call` holds the members of base.CallKey. False if the call is of a kind that is never remembered.
  bool read(PyObject* const* call) {
    PyObject *op = call[0], *order = call[1], *activations = call[2];
    PyObject *positions = call[3], *slots = call[4], *options = call[5];
    TORCH_CHECK(PyTuple_Check(activations) && PyTuple_Check(options) && PyTuple_GET_SIZE(options) > 0, "not a call");
    const c10::TensorImpl* leader = plain_tensor(PyTuple_GET_ITEM(activations, 0));
    if (leader == nullptr || !is_ordinary(*leader)) return false;
    // Only a page table is a subclass of tuple: options.PagedSlots, or an adapter's.
    const bool has_page_table = PyTuple_Check(slots) && !PyTuple_CheckExact(slots) && PyTuple_GET_SIZE(slots) >= 4;
    const c10::TensorImpl* slot_tensor = plain_tensor(has_page_table ? PyTuple_GET_ITEM(slots, 0) : slots);
    const bool is_packed = slot_tensor == nullptr ? leader->dim() <= 3 : slot_tensor->dim() == 1;
    if (is_packed && leader->dim() > 0) packed_tokens = leader->sizes()[0];

    // Tracers and function transforms show in the thread's dispatch keys.
    words_ = {reinterpret_cast<intptr_t>(op), c10::GradMode::is_enabled(), c10::InferenceMode::is_enabled(),
              static_cast<int64_t>(c10::impl::tls_local_dispatch_key_set().included_.raw_repr())};
    if (!add_scalar(order) || !add_members(activations, 0, TokenAxis::kFirst)) return false;
    // The first option is the table. With these positions it is each token's own cos and sin.
    const bool has_own_angles = positions == Py_Ellipsis;
    if (PyLong_CheckExact(positions)) {
      if (!read_int(positions, first_position)) return false;
      words_.push_back(kFirstPosition);
    } else if (has_own_angles) {
      words_.push_back(kOwnAngles);
    } else if (!add(positions, TokenAxis::kLast)) {
      return false;
    }
    if (!(has_page_table ? add_page_table(slots) : add(slots, TokenAxis::kLast))) return false;
    if (!add(PyTuple_GET_ITEM(options, 0), has_own_angles ? TokenAxis::kFirst : TokenAxis::kNone)) return false;
    if (!add_members(options, 1, TokenAxis::kNone, kFirstOptionByToken)) return false;
    add_shared_memory();
    return true;
  }

  std::string_view bytes() const {
    return {reinterpret_cast<const char*>(words_.data()), words_.size() * sizeof(int64_t)};
  }

 private:
  static constexpr Py_ssize_t kFirstOptionByToken = 18;  // as in options.py
  enum Tag {
    kNone,
    kFalse,
    kTrue,
    kInt,
    kFloat,
    kString,
    kDtype,
    kTensor,
    kTuple,
    kFirstPosition,
    kOwnAngles,
    kPageTable
  };
  enum class TokenAxis { kNone, kFirst, kLast, kAnyLength };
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

  bool add(PyObject* object, TokenAxis token_axis) {
    if (PyTuple_Check(object)) return add_members(object, 0, token_axis);
    c10::TensorImpl* tensor = plain_tensor(object);
    return tensor == nullptr ? add_scalar(object) : add_tensor(tensor, token_axis);
  }

  // An adapter's may end in a fifth tensor, with an entry for each request. Its length counts relative to kv_indptr's.
  bool add_page_table(PyObject* slots) {
    const Py_ssize_t count = PyTuple_GET_SIZE(slots);
    words_.push_back(kPageTable | count << 8);
    const size_t kv_indptr = arguments.size() + 3;
    for (Py_ssize_t i = 0; i < count; ++i) {
      c10::TensorImpl* tensor = plain_tensor(PyTuple_GET_ITEM(slots, i));
      if (tensor == nullptr || !add_tensor(tensor, i < 2 ? TokenAxis::kLast : TokenAxis::kAnyLength)) return false;
      // A launch takes a list's length from the first argument that is the same tensor.
      if (i >= 2) words_.push_back(std::find(arguments.begin(), arguments.end(), tensor) - arguments.begin());
      if (i >= 4) words_.push_back(tensor->numel() - arguments[kv_indptr]->numel());
    }
    return true;
  }

  // A group of options may leave out its trailing Nones, so they do not count.
  bool add_members(PyObject* tuple, Py_ssize_t first, TokenAxis token_axis, Py_ssize_t first_by_token = -1) {
    Py_ssize_t length = PyTuple_GET_SIZE(tuple);
    while (length > first && PyTuple_GET_ITEM(tuple, length - 1) == Py_None) --length;
    words_.push_back(kTuple | length << 8);
    for (Py_ssize_t i = first; i < length; ++i) {
      if (i == first_by_token) token_axis = TokenAxis::kFirst;
      PyObject* member = PyTuple_GET_ITEM(tuple, i);  // a group within a group, such as a move's caches, has no tokens
      if (!add(member, PyTuple_Check(member) ? TokenAxis::kNone : token_axis)) return false;
    }
    return true;
  }

  bool add_tensor(c10::TensorImpl* tensor, TokenAxis token_axis) {
    if (!is_ordinary(*tensor)) return false;
    const auto sizes = tensor->sizes(), strides = tensor->strides();
    const int64_t dims = sizes.size();
    const int64_t token_dim = token_axis == TokenAxis::kFirst ? 0 : token_axis == TokenAxis::kLast ? dims - 1 : -1;
    // The dispatch keys tell the kind of device, and inference tensors and lazy negation too.
    const int64_t scalar_type = static_cast<int64_t>(tensor->dtype().toScalarType());
    const int64_t device_index = static_cast<uint8_t>(tensor->device().index());
    const int64_t begin = reinterpret_cast<intptr_t>(tensor->data());
    // The alignment decides which kernel is launched.
    words_.push_back(kTensor | scalar_type << 8 | device_index << 16 | int64_t{tensor->requires_grad()} << 24 |
                     (begin & 15) << 28 | dims << 32);
    words_.push_back(static_cast<int64_t>(tensor->key_set().raw_repr()));
    int64_t extent = 1;
    for (int64_t dim = 0; dim < dims; ++dim) {
      if (token_axis != TokenAxis::kAnyLength) words_.push_back(sizes[dim] - (dim == token_dim ? packed_tokens : 0));
      words_.push_back(strides[dim]);
      extent += (sizes[dim] - 1) * strides[dim];
    }
    const int64_t item_bytes = tensor->itemsize();
    // A storage can shrink under its tensors, and validation refuses those.
    const int64_t storage_bytes = tensor->unsafe_storage().nbytes();
    if ((tensor->storage_offset() + extent) * item_bytes > storage_bytes) return false;
    spans_.push_back({static_cast<int64_t>(arguments.size()), begin, begin + extent * item_bytes});
    arguments.push_back(tensor);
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
    if (reinterpret_cast<PyObject*>(Py_TYPE(object)) == tensor_types.dtype) {  // torch never frees one
      words_.append({kDtype, reinterpret_cast<intptr_t>(object)});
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

  // Whether two tensors overlap depends on their addresses only where their byte ranges meet. So each tensor in a
  // chain of such ranges adds its distance from the chain's first.
  void add_shared_memory() {
    std::sort(spans_.begin(), spans_.end(),
              [](const Span& a, const Span& b) { return std::tie(a.begin, a.place) < std::tie(b.begin, b.place); });
    c10::SmallVector<std::array<int64_t, 3>, 16> links;
    Span chain{0, 0, 0};
    for (const Span& span : spans_) {
      if (span.begin >= chain.end) {
        chain = span;
      } else {
        links.push_back({span.place, chain.place, span.begin - chain.begin});
        chain.end = std::max(chain.end, span.end);
      }
    }
    std::sort(links.begin(), links.end());  // the order of the chains in memory does not matter
    for (const auto& link : links) words_.append(link.begin(), link.end());
  }

  c10::SmallVector<int64_t, 256> words_;
  c10::SmallVector<Span, 16> spans_;
};

}  // namespace rope
