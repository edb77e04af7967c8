"""What cannot be shown to be one of our rotations is skipped, with the reason."""

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import rope_dispatch as rd

from .models import (
    ATTENTIONS,
    LAYERS,
    assert_same,
    calls_in_a_forward,
    causal_lm,
    multimodal_text_model,
    patched_twin,
    tokens,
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


def gathers(q, k, cos, sin, position_ids):
    return llama_rotation(q, k, cos[position_ids], sin[position_ids])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (scales_q, "computes no rotation"),
        (leaves_k, "computes no rotation"),
        (stops_the_gradient, "computes no rotation"),
        (overwrites_q, "computes no rotation"),
        (differs_when_decoding, "for some sizes or dtypes"),
        (always_widens, "for some sizes or dtypes"),
        (needs_a_gpu, "fails on small CPU tensors"),
        (gathers, "takes (q, k, cos, sin, position_ids)"),
    ],
)
def test_another_function_under_the_usual_name(function, reason, monkeypatch):
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", function)
    assert_skipped(causal_lm(), reason)


def test_a_changed_helper_changes_the_variant(monkeypatch, routed):
    rotate_half = modeling_llama.rotate_half
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: -rotate_half(x))
    model = causal_lm()
    twin, ids = patched_twin(model), tokens()
    assert_same([twin(ids).logits], [model(ids).logits])
    assert calls_in_a_forward(twin, routed) == LAYERS


@pytest.mark.parametrize("state", ["loaded", "meta", "zeroed"])
def test_hunyuan_vl_has_unequal_halves(state):
    with torch.device("meta" if state == "meta" else "cpu"):
        model = multimodal_text_model("HunYuanVL", [2, 2, 2, 2])
    if state == "zeroed":
        model.rotary_emb.inv_freq.zero_()
    assert_skipped(model, "those from rotary_emb can differ")


def test_a_hook_that_changes_the_tables():
    model = causal_lm()
    model.model.rotary_emb.register_forward_hook(lambda module, args, tables: (tables[0].cumsum(-1), tables[1]))
    assert_skipped(model, "those from model.rotary_emb can differ")


def test_a_rotary_module_that_cannot_be_probed():
    model = causal_lm()
    forward = model.model.rotary_emb.forward
    model.model.rotary_emb.forward = lambda *args, **kwargs: forward(*args, **kwargs)
    assert_skipped(model, "model.rotary_emb has had its forward replaced")
    model.model.rotary_emb = torch.nn.Identity()
    assert_skipped(model, "model.rotary_emb does not make cos and sin")
    model.model.rotary_emb = torch.nn.Embedding(8, 16)
    assert_skipped(model, "model.rotary_emb has parameters")


def test_a_layer_without_its_model():
    assert_skipped(causal_lm().model.layers[0], "no rotary module", count=1)


def test_prefix_tokens_and_rotation_in_a_method():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": LAYERS}
    assert_skipped(transformers.DINOv3ViTModel(transformers.DINOv3ViTConfig(**sizes)), "only some of the tokens")
    roformer = transformers.RoFormerModel(transformers.RoFormerConfig(vocab_size=32, **sizes))
    assert_skipped(roformer, "RoFormerSelfAttention.forward rotates, but")


def test_tables_that_change_on_their_way_to_the_layers():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": LAYERS}
    drops_out = transformers.LasrEncoder(transformers.LasrEncoderConfig(dropout_positions=0.1, **sizes))
    assert_skipped(drops_out, "LasrEncoder.forward changes them")
    adds_a_learned_row = transformers.MLCDVisionModel(transformers.MLCDVisionConfig(**sizes))
    assert_skipped(adds_a_learned_row, "changes them")


def test_a_helper_module_that_changes_the_tables():
    class Damper(torch.nn.Module):
        def forward(self, cos, sin):
            cos = cos.cumsum(-1)
            return cos, sin

    model = causal_lm()
    model.model.damper = Damper()
    assert_skipped(model, "Damper.forward changes them")


def test_a_change_of_the_tables_that_no_source_shows_is_found_when_it_runs(routed):
    scope = {"Stack": modeling_llama.LlamaModel, "__name__": __name__}
    source = """class Damped(Stack):
        def forward(self, x):
            cos, sin = self.rotary_emb(x, x.new_ones(1, 5).cumsum(1))
            cos = cos.cumsum(-1)
            return self.layers[0].self_attn(x, (cos, sin), None)[0]"""
    exec(source, scope)
    model, x = scope["Damped"](causal_lm().config), torch.randn(2, 5, 64)
    expected = model(x)
    assert len(rd.hf.patch(model).patched) == LAYERS
    routed.reset_mock()
    assert torch.equal(model(x), expected)
    assert not routed.called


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
