// Puts a call's addresses into a job, checks its indices, and runs it.
#include "index_block.h"
#include "kernel.h"
#include "norm_backward.h"
#include "replay.h"
#include "threads.h"
#include "unbound_job.h"
#include "written.h"

namespace rope {
namespace {

// Less work than this takes about as long as waking a thread.
constexpr int64_t kChannelsPerThread = 1 << 16, kFewIndices = 1 << 10;

// While the result lives, other Python threads run beside a large job.
auto release_gil_if(bool is_large) {
  return std::unique_ptr<PyThreadState, decltype(&PyEval_RestoreThread)>(is_large ? PyEval_SaveThread() : nullptr,
                                                                         PyEval_RestoreThread);
}

// Made from the tuple (the bytes of a Kind, those of an UnboundJob, the places of the written tensors).
class CpuLaunch {
 public:
  CpuLaunch(PyObject* parts, const Arguments& arguments)
      : kind_(from_bytes<Kind>(item(parts, 0).get())),
        unbound_(from_bytes<UnboundJob>(item(parts, 1).get())),
        written_(item(parts, 2).get(), arguments) {
    int64_t channels = 0;
    for (const SegmentKind& shape : kind_.segments) {
      channels += int64_t{std::max(shape.heads, shape.summed_heads)} * shape.width;
    }
    tokens_per_thread_ = std::max<int64_t>(1, kChannelsPerThread / channels);
  }

  bool run_as_validated(const Arguments& arguments) const { return run(arguments, 0, unbound_.job.first_position); }

  bool run(const Signature& signature, bool /*is_first*/) const {
    // The partial sums were sized for the validated call's token count.
    if (kind_.is_norm_backward && !has_same_tokens(unbound_, signature.packed_tokens)) return false;
    return written_.have_same_strides(signature.arguments) &&
           run(signature.arguments, signature.packed_tokens, signature.first_position);
  }

 private:
  // False at a bad index, with nothing written. Validation then names it.
  bool run(const Arguments& arguments, uint32_t packed_tokens, uint32_t first_position) const {
    Indices indices;
    if (!indices.read(kind_, bound(unbound_, arguments, packed_tokens, first_position))) return false;
    written_.begin_writing(arguments);
    const Job job = bound(unbound_, arguments, packed_tokens, first_position);  // a copy-on-write tensor has moved

    const uint32_t tokens = job.tokens;
    const bool is_large = tokens > tokens_per_thread_;
    const auto python = release_gil_if(is_large);
    if (kind_.is_norm_backward) {
      for (uint32_t i = 0; i < kind_.segment_count; ++i) {
        share_out(job.segments[i].groups, 1 + tokens_per_thread_ / job.segments[i].tokens_per_group,
                  [&](uint32_t begin, uint32_t end) { serve_norm_backward(kind_, job, i, begin, end); });
        add_up_parameter_sums(kind_.segments[i].norm, job.segments[i], job.gradients[i]);
      }
      return true;
    }
    if (is_large) indices.drop_overwritten(kind_, job);
    share_out(tokens, tokens_per_thread_,
              [&](uint32_t begin, uint32_t end) { serve(kind_, job, indices, begin, end); });
    return true;
  }

  Kind kind_;
  UnboundJob unbound_;
  Written written_;
  int64_t tokens_per_thread_;
};

// launch(the parts of a CpuLaunch, tensors)
PyObject* launch(PyObject* const* args) {
  Arguments arguments;
  TORCH_CHECK(append_tensors(arguments, args[1]), "expected plain tensors");
  if (CpuLaunch(args[0], arguments).run_as_validated(arguments)) Py_RETURN_NONE;
  return PyErr_Format(PyExc_IndexError, "a position or a slot became a bad index after it was checked");
}

// run_index_job(the bytes of the job) -> False at a bad index
template <typename IndexJob>
PyObject* run_index_job(PyObject* const* args) {
  const IndexJob job = from_bytes<IndexJob>(args[0]);
  CpuBlock block;
  {
    const auto python = release_gil_if(job.tokens > kFewIndices);
    find_indices(job, block);
  }
  return PyBool_FromLong(!block.has_refused);
}

PyMethodDef methods[] = {
    method<launch, 2>("launch"),
    method<run_index_job<Packing>, 1>("find_positions"),
    method<run_index_job<Paging>, 1>("find_slots"),
    ROPE_REPLAY_METHODS(CpuLaunch),
    {},
};

}  // namespace
}  // namespace rope

ROPE_MODULE(rope::methods)
