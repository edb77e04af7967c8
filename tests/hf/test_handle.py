"""The handle says what each module's last call did."""

import functools
import threading

import pytest
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention

import rope_dispatch as rd

from .diffusion_models import diffusion_model
from .models import ATTENTIONS, causal_lm, tokens

FIRST, SECOND = ATTENTIONS


def watch_activations(module, args, result):
    return 1 * result


def test_it_goes_by_the_last_call_once_there_is_one():
    model = causal_lm("qwen3")
    handle = rd.hf.patch(model)
    hook = model.get_submodule(FIRST).q_norm.register_forward_hook(watch_activations)
    assert handle.fused == [SECOND]
    model(tokens())
    hook.remove()
    assert handle.patched == ATTENTIONS and handle.fused == [SECOND]
    assert "watch_activations" in handle.unfused[FIRST]
    model(tokens())
    assert handle.fused == ATTENTIONS and handle.unfused == handle.skipped == {}


def test_it_prints_the_counts_and_each_reason_once():
    model = causal_lm("qwen3")
    assert repr(rd.hf.patch(model)) == "<Patch: 2 patched, 2 fused, 0 unfused, 0 skipped>"
    assert repr(rd.hf.patch(model, fuse_norms=False)).splitlines() == [
        "<Patch: 2 patched, 0 fused, 2 unfused, 0 skipped",
        f"  2 unfused, such as {FIRST}: fuse_norms is off; patch again without that option>",
    ]


def test_a_layer_without_norms_is_not_unfused():
    handle = rd.hf.patch(causal_lm("llama"), fuse_norms=False)
    assert handle.patched == ATTENTIONS and not handle.fused and not handle.unfused


def test_a_layer_that_did_not_rotate_is_in_no_list():
    model = causal_lm("llama4")
    handle = rd.hf.patch(model)
    model.get_submodule(FIRST).use_rope, model.get_submodule(SECOND).use_rope = True, False
    model(tokens())
    assert handle.patched == [FIRST] and not handle.skipped


def test_nothing_is_patched_after_an_undo():
    handle = rd.hf.patch(causal_lm("qwen3"))
    handle.undo()
    assert not handle.patched and not handle.fused and set(handle.skipped.values()) == {"the patch has been undone"}


def sequence_parallel_forward(self, *args, **kwargs):
    raise AssertionError


def test_a_replaced_forward_is_named(monkeypatch):
    model = causal_lm("qwen3")
    handle = rd.hf.patch(model)
    model(tokens())
    with monkeypatch.context() as patch:
        patch.setattr(Qwen3Attention, "forward", sequence_parallel_forward)
        assert not handle.patched and "sequence_parallel_forward" in handle.skipped[SECOND]
    model.get_submodule(FIRST).forward = functools.partial(sequence_parallel_forward, None)
    assert handle.patched == [SECOND] and "sequence_parallel_forward" in handle.skipped[FIRST]


class Registry:
    """Keeps a method where no search finds it."""

    def __init__(self, method):
        self._methods = {"forward": method}

    def __call__(self, *args, **kwargs):
        return self._methods["forward"](*args, **kwargs)


@pytest.mark.parametrize("wrap", [functools.partial, Registry])
def test_a_wrapper_that_reaches_the_patch(wrap):
    model = causal_lm("qwen3")
    handle, attention = rd.hf.patch(model), model.get_submodule(FIRST)
    attention.forward = wrap(attention.forward)
    model(tokens())
    assert handle.fused == ATTENTIONS


def test_a_new_processor_is_named():
    model, _ = diffusion_model("flux")
    handle = rd.hf.patch(model)
    model.fuse_qkv_projections()
    model.set_attn_processor(type(next(iter(model.attn_processors.values()))).__base__())
    assert not handle.patched and all("new processor" in reason for reason in handle.skipped.values())


def test_threads_keep_their_own_records():
    model, other, ids = causal_lm("qwen3"), causal_lm("qwen3"), tokens()
    handles = rd.hf.patch(model), rd.hf.patch(other, fuse_norms=False)

    def run_the_other(module, args):
        (thread := threading.Thread(target=other, args=[ids])).start()
        thread.join()

    model.get_submodule(FIRST).v_proj.register_forward_pre_hook(run_the_other)
    model(ids)
    assert handles[0].fused == list(handles[1].unfused) == ATTENTIONS
