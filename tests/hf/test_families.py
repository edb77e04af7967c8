"""A patched model computes what its unpatched twin does, and its rotations do go through us."""

import copy

import pytest
import torch
import transformers

import rope_dispatch as rd

from .models import (
    FAMILIES,
    LAYERS,
    assert_same,
    causal_lm,
    fused_calls,
    multimodal_text_model,
    output_and_gradients,
    patched_twin,
    rope,
    tokens,
)

on_each_backend = pytest.mark.targets("cpu-cpu", "cuda-gpu", "triton-gpu", "hip-gpu")
ONE_OF_EACH_KIND = ["llama", "qwen3", "gemma3", "phi3", "glm4", "cohere", "gpt_oss", "deepseek_v3", "llama4"]
ONE_OF_EACH_KIND += ["olmo2", "cohere-normed", "phi", "hunyuan"]


def step_logits(model, prompt, **options):
    settings = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    mask = torch.ones_like(prompt)
    mask[1:, :2] = 0  # left padding gives each row its own positions
    return model.generate(prompt, attention_mask=mask, **settings, **options).logits


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients(family, routed):
    model = causal_lm(family)
    twin, ids = patched_twin(model), tokens()
    for positions in (None, torch.randint(50, ids.shape)):
        routed.reset_mock()
        options = {"position_ids": positions, "attention_mask": torch.ones_like(ids)}
        assert_same(output_and_gradients(twin, ids, **options), output_and_gradients(model, ids, **options))
        assert routed.call_count == LAYERS * (2 if family == "gptj" else 1)


@on_each_backend
@pytest.mark.parametrize("family", ONE_OF_EACH_KIND)
def test_training_and_generation_on_a_backend(target, family, routed):
    model = causal_lm(family).to(target.device)
    twin, ids = patched_twin(model), tokens(device=target.device)
    routed.reset_mock()
    with rd.use_backend(target.backend):
        assert_same(output_and_gradients(twin, ids), output_and_gradients(model, ids))
        assert_same(step_logits(twin, ids), step_logits(model, ids))
    assert routed.call_count == 6 * LAYERS


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_static_cache(family, routed):
    model = causal_lm(family)
    twin, ids = patched_twin(model), tokens()
    routed.reset_mock()
    assert_same(*(step_logits(it, ids, cache_implementation="static") for it in (twin, model)))
    assert routed.call_count == 5 * LAYERS


def test_generate_batch(routed):
    def generated(one):
        sampling = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
        batching = transformers.ContinuousBatchingConfig(num_blocks=12, max_batch_tokens=32, use_cuda_graph=False)
        results = one.generate_batch([[3, 1, 4, 1, 5], [9, 2], [6, 5, 3]], sampling, batching, progress_bar=False)
        return {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}

    twin = patched_twin(model := causal_lm("qwen3"))
    expected = generated(model)
    routed.reset_mock()
    assert generated(twin) == expected and [len(new) for new in expected.values()] == [6, 6, 6]
    assert fused_calls(routed) == routed.call_count >= 6 * LAYERS


@pytest.mark.parametrize("prefix", ["Qwen2_5_VL", "Qwen3VL"])
def test_m_rope(prefix, routed):
    model = multimodal_text_model(prefix, [4, 2, 2])
    twin, ids = patched_twin(model), tokens()
    positions = torch.randint(50, (3, *ids.shape))
    routed.reset_mock()
    assert_same(*(output_and_gradients(it, ids, position_ids=positions) for it in (twin, model)))
    assert routed.call_count == LAYERS


def test_a_vision_tower(routed):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "out_hidden_size": 32, "num_heads": 4, "patch_size": 2}
    config = transformers.Qwen3VLVisionConfig(
        depth=LAYERS, deepstack_visual_indexes=[], initializer_range=0.15, **sizes
    )
    model = transformers.Qwen3VLVisionModel(config).eval()
    twin, patches, grid = patched_twin(model), torch.randn(24, 3 * 2 * 2 * 2), torch.tensor([[1, 4, 6]])
    routed.reset_mock()
    assert_same(*(output_and_gradients(it, patches, grid) for it in (twin, model)))
    assert routed.call_count == LAYERS


def test_dynamic_ntk_keeps_its_state():
    model = causal_lm(max_position_embeddings=8, **rope("dynamic", factor=4.0))
    model(tokens(length=20))
    twin, ids = patched_twin(model), tokens(length=12)
    assert torch.equal(twin.model.rotary_emb.inv_freq, model.model.rotary_emb.inv_freq)
    assert_same([twin(ids).logits], [model(ids).logits])


@on_each_backend
@pytest.mark.parametrize("family", ["llama", "qwen3", "cohere", "olmo2", "phi", "hunyuan"])
@pytest.mark.parametrize("precision", ["bf16", "autocast"])
def test_half_precision_keeps_its_dtypes_and_accuracy(target, family, precision, routed):
    exact = causal_lm(family).to(target.device)
    model = copy.deepcopy(exact).to(torch.bfloat16 if precision == "bf16" else torch.float32)
    twin, ids = patched_twin(model), tokens(4, 32, target.device)
    rd.hf.patch(widening := copy.deepcopy(model), keep_dtype=False)
    wanted = exact(ids).logits

    def error_and_key_dtype(it):
        cache = transformers.DynamicCache(config=it.config)
        with rd.use_backend(target.backend), torch.autocast(target.device, torch.bfloat16, precision == "autocast"):
            logits = it(ids, None, None, cache).logits
        return (logits - wanted).norm(), cache.layers[0].keys.dtype

    routed.reset_mock()
    (error, dtype), (usual_error, usual_dtype) = error_and_key_dtype(twin), error_and_key_dtype(model)
    assert routed.call_count == LAYERS
    assert (dtype, error_and_key_dtype(widening)[1]) == (torch.bfloat16, usual_dtype)
    assert error < 1.5 * usual_error


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.full
def test_smollm2_writes_the_same_text(routed):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chat = [{"role": "user", "content": "What is the capital of France? Tell me about it."}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)

    def text():
        return tokenizer.decode(model.generate(**prompt, min_new_tokens=24, max_new_tokens=24, do_sample=False)[0])

    unpatched = text()
    assert len(rd.hf.patch(model).patched) == 30
    routed.reset_mock()
    assert text() == unpatched
    assert "Paris" in unpatched
    assert routed.call_count == 24 * 30
