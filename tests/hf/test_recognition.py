"""What cannot be shown to be one of our rotations is skipped, with the reason."""

import copy

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama
from transformers.models.sam2_video import modeling_sam2_video

import rope_dispatch as rd

from .models import (
    ATTENTIONS,
    LAYERS,
    assert_same,
    calls_in_a_forward,
    causal_lm,
    multimodal_text_model,
    output_and_gradients,
    patched_twin,
    tokens,
    with_random_norms,
)

llama_rotation = modeling_llama.apply_rotary_pos_emb


def assert_skipped(model, reason, count=LAYERS):
    classes = [type(module) for module in model.modules()]
    handle = rd.hf.patch(model)
    assert handle.patched == []
    assert [reason in it for it in handle.skipped.values()] == [True] * count, handle
    assert reason in repr(handle)
    assert [type(module) for module in model.modules()] == classes


def scales_q(q, k, cos, sin):
    return llama_rotation(1.001 * q, k, cos, sin)


def leaves_k(q, k, cos, sin):
    return llama_rotation(q, k, cos, sin)[0], k


def stops_the_gradient(q, k, cos, sin):
    return llama_rotation(q, k.detach() + 0 * k, cos, sin)


def overwrites_q(q, k, cos, sin):
    rotated = llama_rotation(q, k, cos, sin)
    q.data.copy_(rotated[0])
    return rotated


def differs_when_decoding(q, k, cos, sin):
    return llama_rotation(q, k, cos, -sin if q.shape[2] == 1 else sin)


def always_widens(q, k, cos, sin):
    return llama_rotation(q.float(), k.float(), cos, sin)


def needs_a_gpu(q, k, cos, sin):
    raise ValueError("cannot be accessed from Triton")


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (scales_q, "computes no rotation"),
        (leaves_k, "computes no rotation"),
        (stops_the_gradient, "has another gradient"),
        (overwrites_q, "overwrites its arguments"),
    ],
)
def test_another_function_under_the_usual_name(function, reason, monkeypatch):
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", function)
    assert_skipped(causal_lm(), reason)


@pytest.mark.parametrize("function", [differs_when_decoding, always_widens])
@pytest.mark.parametrize("length", [1, 7])
def test_each_form_of_a_call_is_served_as_it_is_computed(function, length, monkeypatch, routed):
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", function)
    model, ids, positions = causal_lm(), tokens(length=length), torch.arange(3, 3 + length)[None]
    assert_served(model, lambda model: model(ids, position_ids=positions).past_key_values.layers[1].keys, routed)


def test_a_function_that_fails_on_the_cpu_waits_for_its_first_call(monkeypatch):
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", needs_a_gpu)
    handle = rd.hf.patch(model := causal_lm())
    assert handle.patched == [] and "fails on small CPU tensors, so its first call" in handle.skipped[ATTENTIONS[0]]
    with pytest.raises(ValueError, match="cannot be accessed"):
        model(tokens())
    assert "raises ValueError" in handle.skipped[ATTENTIONS[0]]


def test_a_changed_helper_changes_the_reading(monkeypatch, routed):
    rotate_half = modeling_llama.rotate_half
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: -rotate_half(x))
    model = causal_lm()
    twin, ids = patched_twin(model), tokens()
    assert_same([twin(ids).logits], [model(ids).logits])
    assert calls_in_a_forward(twin, routed) == LAYERS


def assert_served(model, run, routed):
    expected, handle = run(model), rd.hf.patch(model)
    assert handle.patched and not handle.skipped
    routed.reset_mock()
    assert_same([run(model)], [expected])
    assert routed.call_count == len(handle.patched)


def test_hunyuan_vl_gives_a_pairs_channels_different_angles(routed):
    model, ids, positions = multimodal_text_model("HunYuanVL", [2, 2, 2, 2]), tokens(), torch.randint(50, (4, 2, 7))
    assert not torch.equal(*model.rotary_emb(torch.ones(1), positions)[0].chunk(2, -1))
    assert_served(model, lambda model: model(ids, position_ids=positions)[0], routed)


def test_a_hook_that_changes_the_tables(routed):
    model, ids = causal_lm(), tokens()
    model.model.rotary_emb.register_forward_hook(lambda module, args, tables: (tables[0].cumsum(-1), tables[1]))
    assert_served(model, lambda model: model(ids).logits, routed)


def test_a_layer_without_its_model(routed):
    x, tables = torch.randn(2, 5, 64), tuple(torch.randn(2, 2, 5, 16))
    assert_served(causal_lm().model.layers[0], lambda layer: layer(x, position_embeddings=tables), routed)


@pytest.mark.parametrize("family", ["DINOv3ViT", "Sapiens2"])
def test_prefix_tokens_that_do_not_rotate(family, routed):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": LAYERS}
    config = getattr(transformers, f"{family}Config")(num_register_tokens=2, initializer_range=0.15, **sizes)
    model, pixels = with_random_norms(getattr(transformers, f"{family}Model")(config)), torch.randn(2, 3, 32, 48)
    assert_same(output_and_gradients(patched_twin(model), pixels), output_and_gradients(model, pixels))
    assert routed.call_count == LAYERS


@pytest.mark.parametrize(("keys", "excluded", "is_served"), [(6, 0, True), (14, 2, False)])
def test_options_that_are_known_only_at_the_call(keys, excluded, is_served, routed):
    config = transformers.Sam2VideoConfig(memory_attention_hidden_size=32, memory_attention_num_attention_heads=2)
    layer = modeling_sam2_video.Sam2VideoRoPEAttention(config, rope_k_repeat=True).eval()
    handle = rd.hf.patch(twin := copy.deepcopy(layer))
    given = torch.randn(2, 1, 6, 32), *torch.randn(2, 2, 1, keys, 32), tuple(torch.randn(2, 6, 16))
    found, expected = (output_and_gradients(it, *given, num_k_exclude_rope=excluded) for it in (twin, layer))
    assert_same(*([it[0], torch.cat([gradient.flatten() for gradient in it[1:]])] for it in (found, expected)))
    assert routed.called == bool(handle.patched) == is_served


@torch.no_grad()
def test_tables_that_gain_a_learned_row_on_their_way_to_the_layers(routed):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": LAYERS}
    model, pixels = (
        transformers.MLCDVisionModel(transformers.MLCDVisionConfig(image_size=28, **sizes)),
        torch.randn(1, 3, 28, 28),
    )
    assert_served(model.eval(), lambda model: model(pixels)[0], routed)


def apply_rot_embed_cat(x, emb):
    sin, cos = emb.chunk(2, -1)
    return x * cos + x.flip(-1) * sin


class TimmAttention(torch.nn.Module):
    def forward(self, q, rope):
        return torch.cat([q[:, :, :1], apply_rot_embed_cat(q[:, :, 1:], rope)], dim=2)


class AxialRotaryAngles(torch.nn.Module):
    pass


def test_a_model_that_rotates_is_never_reported_as_empty():
    assert_skipped(torch.nn.Sequential(TimmAttention(), TimmAttention()), "TimmAttention.forward rotates, but")
    assert_skipped(torch.nn.Sequential(AxialRotaryAngles()), "no code that applies them was recognised", count=1)


def test_a_model_without_rope():
    handle = rd.hf.patch(transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=24)))
    assert (handle.patched, handle.skipped) == ([], {})


def test_only_a_module_can_be_patched():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module or a diffusers pipeline, got str"):
        rd.hf.patch("meta-llama/Llama-3.1-8B")


@pytest.mark.parametrize(
    "mode",
    [torch.inference_mode, lambda: torch.device("meta"), lambda: torch.autocast("cpu"), lambda: rd.use_backend("hip")],
    ids=["inference", "meta", "autocast", "absent backend"],
)
def test_probing_ignores_the_callers_modes_and_keeps_the_seed(mode):
    model = causal_lm()
    seed = torch.get_rng_state()
    with mode():
        assert rd.hf.patch(model).patched == ATTENTIONS
    assert torch.equal(torch.get_rng_state(), seed)
