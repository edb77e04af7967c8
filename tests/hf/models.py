"""Tiny random models, and ways to compare a patched one with its unpatched twin."""

import contextlib
import copy
from unittest import mock

import torch
import transformers

import rope_dispatch as rd
from rope_dispatch.hf._run.launch import LaunchSpec

LAYERS = 2
ATTENTIONS = [f"model.layers.{layer}.self_attn" for layer in range(LAYERS)]
# The weights are large enough for a wrong rotation to change the logits.
_COMMON = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_HEAD = {"head_dim": 16}
_LAYER_TYPES = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_MLA = {
    "num_key_value_heads": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "first_k_dense_replace": LAYERS,
}


def rope(rope_type="default", **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 100.0, **parameters}}


# A name, then the model type and what its config needs besides.
FAMILIES = {
    "llama": ("llama", {}),
    "llama-yarn": ("llama", rope("yarn", factor=4.0, original_max_position_embeddings=512)),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", _HEAD),
    "qwen3_moe": ("qwen3_moe", _HEAD | _EXPERTS),
    "qwen3_next": ("qwen3_next", _HEAD | _EXPERTS | {"layer_types": ["full_attention"] * LAYERS}),
    "glm4_moe": ("glm4_moe", _HEAD | {"use_qk_norm": True, "first_k_dense_replace": LAYERS}),
    "gemma2": ("gemma2", _HEAD | _LAYER_TYPES),
    "gemma3": ("gemma3_text", _HEAD | _LAYER_TYPES),
    "gemma4": ("gemma4_text", _HEAD | _LAYER_TYPES | {"global_head_dim": 32, "hidden_size_per_layer_input": 0}),
    "phi3": ("phi3", rope(partial_rotary_factor=0.75)),
    "gpt_neox": ("gpt_neox", {}),
    "glm4": ("glm4", _HEAD),
    "cohere": ("cohere", {}),
    "gpt_oss": ("gpt_oss", _HEAD | _LAYER_TYPES | {"num_local_experts": 2, "num_experts_per_tok": 2}),
    "deepseek_v3": ("deepseek_v3", _MLA),
    "deepseek_v3-half": ("deepseek_v3", _MLA | {"rope_interleave": False}),
    "deepseek_v2": ("deepseek_v2", _MLA),
    "llama4": ("llama4_text", _HEAD | {"intermediate_size_mlp": 64, "moe_layers": []}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", _LAYER_TYPES),
    "olmoe": ("olmoe", _EXPERTS),
    "cohere-normed": ("cohere", {"use_qk_norm": True}),
    "persimmon": ("persimmon", {}),
    "phi": ("phi", {"qk_layernorm": True}),
    "hunyuan": ("hunyuan_v1_dense", _HEAD),
    "nanochat": ("nanochat", {}),
    "gptj": ("gptj", {"rotary_dim": 8}),
}


def with_random_norms(model):
    """With weights of ones, a norm that was left out or swapped could go unseen."""
    for name, weight in model.named_parameters():
        if "norm" in name and (weight.ndim == 1 or name.endswith("_norm.weight")):
            weight.detach().add_(0.3 * torch.randn_like(weight))
    return model.eval()


def causal_lm(family="llama", **options):
    model_type, needs = FAMILIES[family]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(_COMMON | needs | options))
    return with_random_norms(transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager"))


def multimodal_text_model(prefix, sections):
    config = getattr(transformers, f"{prefix}TextConfig")(**_COMMON, **_HEAD, **rope(mrope_section=sections))
    return with_random_norms(getattr(transformers, f"{prefix}TextModel")(config))


def patched_twin(model):
    twin = copy.deepcopy(model)
    handle = rd.hf.patch(twin)
    assert (len(handle.patched), handle.skipped) == (LAYERS, {})
    return twin


def tokens(batch=2, length=7, device="cpu"):
    return torch.randint(2, _COMMON["vocab_size"], (batch, length)).to(device)


def output_and_gradients(model, *args, **kwargs):
    model.zero_grad()
    output = model(*args, **kwargs)
    output = output if isinstance(output, torch.Tensor) else output[0]
    (output * torch.arange(output.numel(), device=output.device).view(output.shape).sin()).sum().backward()
    return [output.detach(), *(weight.grad for weight in model.parameters() if weight.grad is not None)]


def assert_same(actual, expected):
    """To fp32's rounding through two layers, at each tensor's own scale."""
    for got, wanted in zip(actual, expected, strict=True):
        torch.testing.assert_close(got, wanted, rtol=0, atol=1e-4 * wanted.abs().max().item())


def calls_in_a_forward(model, routed):
    routed.reset_mock()
    model(tokens())
    return routed.call_count


def fused_calls(routed):
    return sum(call.kwargs["q_norm"] is not None for call in routed.call_args_list)


@contextlib.contextmanager
def expecting_fused_launches(count):
    """For a process of its own, where the `routed` fixture is not at hand. It does not see replays."""
    with mock.patch.object(LaunchSpec, "launch", autospec=True, side_effect=LaunchSpec.launch) as launch:
        yield
    assert sum(call.args[4] is not None for call in launch.call_args_list) == count


def assert_served(model, inputs, routed, launches, is_fused, **options):
    """With and without gradients, and as the handle foretold. Returns the handle of a patched twin."""
    handle = rd.hf.patch(twin := copy.deepcopy(model))
    patched = handle.patched
    assert patched and (handle.fused, handle.skipped) == (patched if is_fused else [], {}), handle
    routed.reset_mock()
    found, expected = (output_and_gradients(it, *inputs, **options) for it in (twin, model))
    assert (routed.call_count, fused_calls(routed)) == (launches, launches * is_fused)
    # A gradient may be zero but for rounding, as that of the keys' bias is, so they share one scale.
    assert_same(*([it[0], torch.cat([gradient.flatten() for gradient in it[1:]])] for it in (found, expected)))
    for _ in range(3):  # the last is replayed
        with torch.no_grad():
            output = twin(*inputs, **options)
        assert_same([output if isinstance(output, torch.Tensor) else output[0]], expected[:1])
    assert (handle.patched, handle.fused, handle.skipped) == (patched, patched if is_fused else [], {}), handle
    return handle
