"""A patch belongs to one instance, and survives what is done to models."""

import copy
import functools
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.utils import parametrize
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from transformers.models.llama import modeling_llama

import rope_dispatch as rd

from ..support.processes import run_python
from .models import (
    ATTENTIONS,
    LAYERS,
    assert_same,
    calls_in_a_forward,
    causal_lm,
    output_and_gradients,
    patched_twin,
    tokens,
)


def attentions(model):
    return [model.get_submodule(name) for name in ATTENTIONS]


def wrap_as_accelerate_does(module):
    module._old_forward = module.forward
    forward = functools.partial(lambda it, *args, **kwargs: it._old_forward(*args, **kwargs), module)
    module.forward = functools.update_wrapper(forward, module._old_forward)


def wrap_in_a_closure(module):
    forward = module.forward
    module.forward = lambda *args, **kwargs: forward(*args, **kwargs)


def reloaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def test_importing_leaves_transformers_alone():
    program = """
        import sys
        from rope_dispatch import hf
        assert hf.patch is rd.hf.patch and "transformers" not in sys.modules
    """
    run_python(program)


def test_other_models_and_transformers_itself_are_untouched(routed):
    model, other, ids = causal_lm(), causal_lm(), tokens()
    logits = other(ids).logits
    before = dict(vars(modeling_llama)), dict(vars(modeling_llama.LlamaAttention))
    assert rd.hf.patch(model).patched == ATTENTIONS
    assert [calls_in_a_forward(it, routed) for it in (model, other, causal_lm())] == [LAYERS, 0, 0]
    assert torch.equal(other(ids).logits, logits)
    assert (dict(vars(modeling_llama)), dict(vars(modeling_llama.LlamaAttention))) == before


def test_undo_restores_that_model_alone(routed):
    model, other, ids = causal_lm(), patched_twin(causal_lm()), tokens()
    logits, attributes = model(ids).logits, [set(vars(it)) for it in attentions(model)]
    rd.hf.patch(model).undo()
    assert [calls_in_a_forward(it, routed) for it in (model, other)] == [0, LAYERS]
    assert torch.equal(model(ids).logits, logits)
    assert {type(it) for it in attentions(model)} == {modeling_llama.LlamaAttention}
    assert [set(vars(it)) for it in attentions(model)] == attributes


@pytest.mark.parametrize("undone_first", [0, 1])
def test_patching_twice(routed, undone_first):
    model = causal_lm()
    handles = [rd.hf.patch(model), rd.hf.patch(model)]
    assert [it.patched for it in handles] == [ATTENTIONS, ATTENTIONS]
    assert calls_in_a_forward(model, routed) == LAYERS
    for handle in (handles[undone_first], handles[1 - undone_first]):
        handle.undo()
        assert calls_in_a_forward(model, routed) == 0
    rd.hf.patch(model)
    handles[0].undo()
    assert calls_in_a_forward(model, routed) == LAYERS


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_has_its_own_weights_and_its_own_patch(duplicate, routed):
    plain, ids = causal_lm(), tokens()
    model = copy.deepcopy(plain)
    handle = rd.hf.patch(model)
    twin = duplicate(model)
    for weight in model.parameters():
        weight.detach().zero_()
    handle.undo()
    assert_same(output_and_gradients(twin, ids), output_and_gradients(plain, ids))
    assert calls_in_a_forward(twin, routed) == LAYERS
    rd.hf.patch(twin).undo()
    assert calls_in_a_forward(twin, routed) == 0


def test_saved_files_are_the_same(tmp_path):
    model = causal_lm()
    twin = patched_twin(model)
    assert (list(twin.state_dict()), repr(twin)) == (list(model.state_dict()), repr(model))

    def files(it, folder):
        it.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    assert files(twin, tmp_path / "patched") == files(model, tmp_path / "plain")


def test_a_model_patched_on_the_meta_device(routed):
    with torch.device("meta"):
        model = causal_lm()
    assert rd.hf.patch(model).patched == ATTENTIONS
    plain, ids = causal_lm(), tokens()
    model.to_empty(device="cpu").load_state_dict(plain.state_dict())
    model.model.rotary_emb.inv_freq.copy_(plain.model.rotary_emb.inv_freq)
    assert_same([model(ids).logits], [plain(ids).logits])
    assert calls_in_a_forward(model, routed) == LAYERS


def test_attention_weights_are_still_recorded():
    model, ids = causal_lm(attn_implementation="eager"), tokens()
    weights = patched_twin(model)(ids, output_attentions=True).attentions
    assert len(weights) == LAYERS
    assert_same(weights, model(ids, output_attentions=True).attentions)


def save_slices():
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.slice.Tensor else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": save_slices}],
    ids=["reentrant", "plain", "selective"],
)
def test_checkpoints_recomputed_on_another_thread(options, routed):
    model, ids = causal_lm().train(), tokens()
    twin = patched_twin(model)
    twin.gradient_checkpointing_enable(options)
    routed.reset_mock()
    for it in (model, twin):
        loss = it(ids, labels=ids, use_cache=False).loss
        with ThreadPoolExecutor(1) as pool:
            pool.submit(loss.backward).result()
    assert routed.call_count == 2 * LAYERS
    assert_same(*([weight.grad for weight in it.parameters()] for it in (twin, model)))


@pytest.mark.parametrize("wraps_first", [True, False])
def test_forwards_wrapped_as_accelerate_does(wraps_first, routed):
    model, ids = causal_lm(), tokens()
    logits = model(ids).logits
    handle = None if wraps_first else rd.hf.patch(model)
    for module in (*attentions(model), model.model.rotary_emb):
        wrap_as_accelerate_does(module)
    handle = handle or rd.hf.patch(model)
    wrappers = [it.forward for it in attentions(model)]
    assert [calls_in_a_forward(it, routed) for it in (model, copy.deepcopy(model))] == [LAYERS, LAYERS]
    assert_same([model(ids).logits], [logits])
    handle.undo()
    assert calls_in_a_forward(model, routed) == 0
    assert [it.forward for it in attentions(model)] == wrappers
    assert rd.hf.patch(model).patched == ATTENTIONS
    assert calls_in_a_forward(model, routed) == LAYERS


def test_forwards_wrapped_in_closures(routed):
    model = causal_lm()
    first, second = attentions(model)
    wrap_in_a_closure(first)
    handle = rd.hf.patch(model)
    wrap_in_a_closure(second)
    assert handle.patched == ATTENTIONS[1:]
    assert "forward has been replaced" in handle.skipped[ATTENTIONS[0]]
    assert calls_in_a_forward(model, routed) == 1
    handle.undo()
    assert calls_in_a_forward(model, routed) == 0


@pytest.mark.parametrize("derives_first", [True, False])
def test_a_class_that_pytorch_derives_is_kept(derives_first, routed):
    model = causal_lm()
    attention = attentions(model)[0]
    attention.gain = torch.nn.Parameter(-torch.ones(1))
    handle = None if derives_first else rd.hf.patch(model)
    parametrize.register_parametrization(attention, "gain", torch.nn.ReLU())
    handle = handle or rd.hf.patch(model)
    assert calls_in_a_forward(model, routed) == LAYERS
    handle.undo()
    assert calls_in_a_forward(model, routed) == 0
    assert attention.gain == 0
    parametrize.remove_parametrizations(attention, "gain")
    assert type(attention) is modeling_llama.LlamaAttention
