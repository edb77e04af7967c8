"""A patched diffusion model computes what its unpatched twin does, through the processors that it came with."""

import copy
import inspect
from unittest import mock

import diffusers
import peft
import pytest
import torch
from diffusers.hooks._helpers import AttentionProcessorRegistry
from diffusers.models.transformers import transformer_flux

import rope_dispatch as rd

from .diffusion_models import COUNTS, FAMILIES, WITH_OTHER_TABLES, diffusion_model, output_and_gradients, run
from .models import assert_same, fused_calls
from .test_families import on_each_backend
from .test_lifecycle import reloaded

FLUX_ATTENTIONS = ["transformer_blocks.0.attn", "single_transformer_blocks.0.attn"]


def patched_twin(model, **options):
    twin = copy.deepcopy(model)
    assert rd.hf.patch(twin, **options).patched
    return twin


@on_each_backend
@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_and_gradients(target, family, routed):
    (model, inputs), (patched, calls) = diffusion_model(family, target.device), COUNTS[FAMILIES[family]]
    twin = copy.deepcopy(model)
    handle = rd.hf.patch(twin)
    assert (len(handle.patched), len(handle.fused), handle.skipped) == (patched, patched, {})
    routed.reset_mock()
    with rd.use_backend(target.backend), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_same(output_and_gradients(twin, inputs), output_and_gradients(model, inputs))
        with torch.inference_mode():
            assert_same([run(twin, inputs)], [run(model, inputs)])
    assert (routed.call_count, fused_calls(routed)) == (2 * calls, 2 * calls)
    assert all(table.stride(-1) == 1 for call in routed.call_args_list for table in call.args[2:])
    handle.undo()
    assert torch.equal(run(twin, inputs), run(model, inputs))


@pytest.mark.parametrize("family", WITH_OTHER_TABLES)
def test_tables_of_other_kinds(family, routed):
    model, inputs = diffusion_model(family)
    for parameter in model.parameters():  # a gate that starts at zero would hide the attention
        parameter.detach().add_(0.1 * torch.randn_like(parameter) * (not parameter.any()))
    handle = rd.hf.patch(twin := copy.deepcopy(model))
    assert handle.patched and not handle.skipped
    assert_same(output_and_gradients(twin, inputs), output_and_gradients(model, inputs))
    assert routed.call_count >= len(handle.patched) >= 2 and not handle.skipped
    assert family.startswith("kandinsky") or handle.fused == handle.patched


@on_each_backend
@pytest.mark.parametrize("family", ["flux", "qwen_image", "wan", "cogvideox", "cogview4"])
def test_autocast_keeps_its_accuracy(target, family, routed):
    model, inputs = diffusion_model(family, target.device)
    exact, twins = run(model, inputs), [patched_twin(model, keep_dtype=it) for it in (False, True)]
    routed.reset_mock()
    with rd.use_backend(target.backend), torch.autocast(target.device, torch.bfloat16):
        usual, *errors = ((run(it, inputs) - exact).norm() for it in (model, *twins))
    assert max(errors) < 1.5 * usual
    assert fused_calls(routed) == 2 * COUNTS[FAMILIES[family]][1]
    assert routed.call_args.args[0].dtype == torch.bfloat16


def test_tables_that_a_model_makes_on_the_cpu_follow_its_heads(routed):
    model, inputs = diffusion_model("cogview4", "meta")
    twin = patched_twin(model)
    routed.reset_mock()
    assert run(twin, inputs).is_meta
    assert fused_calls(routed) == COUNTS[FAMILIES["cogview4"]][1]
    assert all(table.is_meta for call in routed.call_args_list for table in call.args[2:])


@pytest.mark.targets("cpu-cpu", "torch-deferred", "cuda-gpu", "hip-gpu")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_table_that_changes_in_place_is_read_again(target, mode, routed):
    with mode(), rd.use_backend(target.backend), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        model, inputs = diffusion_model("cogvideox", target.device)
        twin, (cos, sin) = patched_twin(model), inputs["image_rotary_emb"]
        for change in (lambda: None, sin.neg_, cos[:, ::2].zero_):  # the last is no rotation
            change()
            routed.reset_mock()
            assert_same([run(twin, inputs)], [run(model, inputs)])
            assert routed.call_count == 2


def test_tables_that_cannot_be_served_are_reported(routed):
    model, inputs = diffusion_model("cogvideox")
    handle = rd.hf.patch(twin := copy.deepcopy(model))
    inputs["image_rotary_emb"] = tuple(table[:1] for table in inputs["image_rotary_emb"])  # one row for all tokens
    routed.reset_mock()
    assert_same([run(twin, inputs)], [run(model, inputs)])
    assert (handle.patched, len(handle.skipped)) == ([], 2)
    assert not routed.called


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "calls"), [("cogvideox", 2), ("qwen_image", 4)])
@torch.no_grad()
def test_a_captured_model_is_fused(family, calls, routed):
    model, inputs = diffusion_model(family, "cuda")
    twin, graph = patched_twin(model), torch.cuda.CUDAGraph()
    inputs.pop("encoder_hidden_states_mask", None)
    run(twin, inputs)
    routed.reset_mock()
    with torch.cuda.graph(graph):
        output = run(twin, inputs)
    inputs["hidden_states"].neg_()
    graph.replay()
    assert_same([output], [run(model, inputs)])
    assert routed.call_count == calls


def test_a_table_that_was_used_for_inference_serves_training():
    model, inputs = diffusion_model("cogvideox")
    twin = patched_twin(model)
    with torch.inference_mode():
        run(twin, inputs)
    assert_same(output_and_gradients(twin, inputs), output_and_gradients(model, inputs))


def test_a_hook_on_one_norm_unfuses_its_module(routed):
    model, inputs = diffusion_model("flux")
    twin = patched_twin(model)
    for it in (model, twin):
        it.transformer_blocks[0].attn.norm_added_k.register_forward_hook(lambda module, args, result: 2 * result)
    routed.reset_mock()
    assert_same(output_and_gradients(twin, inputs), output_and_gradients(model, inputs))
    assert (routed.call_count, fused_calls(routed)) == (2, 1)
    assert rd.hf.patch(twin).fused == FLUX_ATTENTIONS[1:]


@pytest.mark.parametrize(("family", "calls"), [("wan", 2), ("cogvideox", 3), ("ltx", 2)])
def test_a_hook_on_a_layer_norm_or_one_across_heads(family, calls, routed):
    model, inputs = diffusion_model(family)
    twin = copy.deepcopy(model)
    first, second = rd.hf.patch(twin).fused
    for it in (model, twin):
        it.get_submodule(first).norm_k.register_forward_hook(lambda module, args, result: 2 * result)
    routed.reset_mock()
    assert_same(output_and_gradients(twin, inputs), output_and_gradients(model, inputs))
    assert (routed.call_count, fused_calls(routed)) == (calls, 1)
    assert rd.hf.patch(twin).fused == [second]


@torch.no_grad()
@pytest.mark.parametrize("family", ["flux", "qwen_image", "hunyuan_video", "wan", "cogvideox", "ltx"])
def test_attention_reads_the_very_tensors_that_we_wrote(family, routed, monkeypatch):
    def attend(query, key, value, *args, **options):
        read.extend((query, key))
        return attention(query, key, value, *args, **options)

    model, inputs = diffusion_model(family)
    twin, read, attention = patched_twin(model), [], torch.nn.functional.scaled_dot_product_attention
    routed.reset_mock()
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    run(twin, inputs)
    written = [result for call in routed.call_args_list for result in call.kwargs["results"]]
    assert len(written) == 2 * COUNTS[FAMILIES[family]][1]
    assert {it.untyped_storage().data_ptr() for it in written} <= {it.untyped_storage().data_ptr() for it in read}


def test_wan_with_one_projection_for_q_k_and_v(routed):
    model, inputs = diffusion_model("wan")
    model.fuse_qkv_projections()
    twin = patched_twin(model)
    routed.reset_mock()
    assert_same(output_and_gradients(twin, inputs), output_and_gradients(model, inputs))
    assert fused_calls(routed) == 2
    q, k = routed.call_args.args[:2]
    assert q.untyped_storage().data_ptr() == k.untyped_storage().data_ptr()


def test_the_attention_backend_stays_the_users(monkeypatch, routed):
    model, inputs = diffusion_model("flux")
    twin, backends, dispatch = patched_twin(model), [], transformer_flux.dispatch_attention_fn
    for name in FLUX_ATTENTIONS:
        twin.get_submodule(name).set_attention_backend("_native_math")
    monkeypatch.setattr(
        transformer_flux, "dispatch_attention_fn", lambda *args, **it: backends.append(it["backend"]) or dispatch(*args)
    )
    routed.reset_mock()
    run(twin, inputs)
    assert (backends, fused_calls(routed)) == (["_native_math"] * 2, 3)


def test_an_ip_adapter(routed):
    model, inputs = diffusion_model("flux")
    processor = transformer_flux.FluxIPAdapterAttnProcessor(hidden_size=32, cross_attention_dim=8, num_tokens=(3,))
    model.transformer_blocks[0].attn.set_processor(processor)
    inputs["joint_attention_kwargs"] = {"ip_hidden_states": [torch.randn(2, 3, 8)]}
    twin = copy.deepcopy(model)
    handle = rd.hf.patch(twin)
    assert (handle.patched, handle.skipped) == (FLUX_ATTENTIONS, {})
    assert list(twin.state_dict()) == list(model.state_dict())
    routed.reset_mock()
    assert_same(output_and_gradients(twin, inputs), output_and_gradients(model, inputs))
    assert routed.call_count >= 2


@pytest.mark.parametrize("patches_first", [False, True])
def test_lora_with_checkpointing(patches_first, routed):
    model, inputs = diffusion_model("flux")
    twin = patched_twin(model) if patches_first else copy.deepcopy(model)
    for it in (model, twin):
        torch.manual_seed(1)
        it.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "add_k_proj"], init_lora_weights=False))
    assert rd.hf.patch(twin).fused == FLUX_ATTENTIONS
    twin.enable_gradient_checkpointing()
    routed.reset_mock()
    assert_same(output_and_gradients(twin, inputs), output_and_gradients(model, inputs))
    assert fused_calls(routed) == 6


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_is_patched_too(duplicate, routed):
    model, inputs = diffusion_model("flux")
    twin = duplicate(patched_twin(model))
    routed.reset_mock()
    assert_same([run(twin, inputs)], [run(model, inputs)])
    assert fused_calls(routed) == 3
    rd.hf.patch(twin).undo()
    assert all(type(it) is transformer_flux.FluxAttnProcessor for it in twin.attn_processors.values())


def test_a_processors_class_makes_instances_and_takes_back_its_own_call(routed):
    model, inputs = diffusion_model("flux")
    twin = patched_twin(model)
    cls, own_call = type(twin.transformer_blocks[0].attn.processor), transformer_flux.FluxAttnProcessor.__call__
    assert isinstance(cls(), transformer_flux.FluxAttnProcessor)
    saved = cls.__call__
    cls.__call__ = mock.Mock()
    cls.__call__ = saved
    assert transformer_flux.FluxAttnProcessor.__call__ is own_call
    routed.reset_mock()
    assert_same([run(twin, inputs)], [run(model, inputs)])
    assert fused_calls(routed) == 3


def test_diffusers_still_knows_a_processor_that_all_modules_share(routed):
    model, inputs = diffusion_model("qwen_image")
    model.set_attn_processor(model.transformer_blocks[0].attn.processor)
    twin = patched_twin(model)
    assert len({inspect.signature(it.transformer_blocks[0].attn.processor.__call__) for it in (model, twin)}) == 1
    processors = (it.transformer_blocks[0].attn.processor for it in (model, twin))
    assert AttentionProcessorRegistry.get(type(next(processors))) is AttentionProcessorRegistry.get(
        type(next(processors))
    )
    routed.reset_mock()
    assert_same([run(twin, inputs)], [run(model, inputs)])
    assert fused_calls(routed) == 4


def test_a_pipeline(routed):
    model, inputs = diffusion_model("flux")
    parts = dict.fromkeys(["vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    pipeline = diffusers.FluxPipeline(scheduler=diffusers.FlowMatchEulerDiscreteScheduler(), transformer=model, **parts)
    prompt = {"prompt_embeds": inputs["encoder_hidden_states"], "pooled_prompt_embeds": inputs["pooled_projections"]}

    def latents():
        generator = torch.Generator().manual_seed(0)
        return pipeline(
            **prompt, height=32, width=48, num_inference_steps=2, output_type="latent", generator=generator
        )[0]

    expected, handle = latents(), rd.hf.patch(pipeline)
    assert handle.patched == handle.fused == [f"transformer.{name}" for name in FLUX_ATTENTIONS]
    routed.reset_mock()
    assert_same([latents()], [expected])
    assert fused_calls(routed) == 6


def test_a_function_that_is_no_rotation_is_skipped_or_left_to_run(monkeypatch, routed):
    model, inputs = diffusion_model("flux")
    twin = patched_twin(model)
    monkeypatch.setattr(transformer_flux, "apply_rotary_emb", lambda x, tables, sequence_dim: x.flip(-1))
    routed.reset_mock()
    assert_same([run(twin, inputs)], [run(model, inputs)])
    assert not routed.called
    skipped = rd.hf.patch(model).skipped
    assert list(skipped) == FLUX_ATTENTIONS
    assert all("apply_rotary_emb, which is tests's <lambda>, computes no rotation" in it for it in skipped.values())


def test_what_cannot_be_served_is_not_claimed():
    with torch.device("meta"):
        mochi = diffusers.MochiTransformer3DModel(num_layers=1)
    assert rd.hf.patch(mochi).skipped == {
        "transformer_blocks.0.attn1": "its angles come from the parameter pos_frequencies, so they are learned"
    }
