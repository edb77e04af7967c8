"""Which layers rotate, and which end of a head, against what transformers' models do."""

import copy
import pickle

import pytest
import torch
import transformers

import rope_dispatch as rd

from .transformers_rotation import load_config, modeling_module, text_class, transformers_has

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

FULL, SLIDING = "full_attention", "sliding_attention"
TINY = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "vocab_size": 16}
TINY |= {"intermediate_size": 8, "moe_intermediate_size": 8, "intermediate_size_mlp": 8, "num_hidden_layers": 4}
TINY |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MIXED = {"layer_types": [SLIDING, SLIDING, SLIDING, FULL], "sliding_window": 4}
LAYERED = [
    *((name, MIXED) for name in ("afmoe", "cohere2", "cohere2_moe", "exaone4", "exaone_moe", "flint", "kolibri1")),
    ("cohere2_moe", {"first_k_dense_replace": 1}),
    ("exaone4", {"layer_types": [FULL] * 4, "sliding_window": None}),
    ("llama4_text", {}),
    ("llama4_text", {"no_rope_layers": []}),
    ("llama4_text", {"layer_types": ["chunked_attention"] * 3 + [FULL]}),
    ("smollm3", {}),
    ("smollm3", {"use_sliding_window": True, "sliding_window": 4}),
    ("lfm2", {"layer_types": ["conv", FULL] * 2}),
    ("minimax", {"layer_types": ["linear_attention", FULL] * 2}),
]
if tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27):  # 5.17 cannot run it, and a lane may not skip
    LAYERED.append(("llama4_text", {"attention_chunk_size": None}))


def types_that_rotate(config):
    """Runs the model, and notes the layer in which each call of its rotation function is made."""
    model, module = transformers.AutoModel.from_config(config), modeling_module(config)
    name = next(name for name in ("apply_rotary_pos_emb", "apply_rotary_emb") if hasattr(module, name))
    entered, rotating, rotate = [], set(), getattr(module, name)
    for layer, layer_type in zip(model.layers, config.layer_types, strict=True):
        layer.register_forward_pre_hook(lambda *_, layer_type=layer_type: entered.append(layer_type))
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(module, name, lambda *args, **options: rotating.add(entered[-1]) or rotate(*args, **options))
        model(torch.tensor([[3, 4, 5]]), use_cache=False)
    return rotating


@pytest.mark.parametrize(("model_type", "keys"), [case for case in LAYERED if transformers_has(case[0])])
def test_a_layer_type_has_a_table_only_if_it_rotates(model_type, keys):
    values = {"model_type": model_type, **TINY, **keys}
    loaded = load_config(values)
    rotating = types_that_rotate(loaded)
    assert rotating
    for layer_type in set(loaded.layer_types):
        for form in (values, loaded):
            if layer_type in rotating:
                assert rd.RopeTable.from_config(form, layer_type=layer_type, max_positions=4).rotary_dim == 16
            else:
                with pytest.raises(ValueError, match=f"the {layer_type} layers .*do not rotate"):
                    rd.RopeTable.from_config(form, layer_type=layer_type, max_positions=4)


# The end of a head.

V4 = {"model_type": "deepseek_v4", "head_dim": 32, "qk_rope_head_dim": 8}
LATENT = {"qk_rope_head_dim": 8, "qk_nope_head_dim": 24, "index_head_dim": 16}
POSITIONS = torch.tensor([1, 5, 2])


def table_of(values, **options):
    layer_type = "main" if values is V4 else None
    return rd.RopeTable.from_config(values, layer_type=layer_type, max_positions=16, **options)


def with_end_rotated(x, positions=POSITIONS):
    """The last 8 channels as interleaved pairs, with a theta of 10000."""
    angles = positions[:, None, None] * 1e4 ** -(torch.arange(4) / 4)
    pairs = torch.view_as_complex(x[..., -8:].unflatten(-1, (4, 2)).contiguous())
    return torch.cat([x[..., :-8], torch.view_as_real(pairs * torch.polar(torch.ones(()), angles)).flatten(-2)], -1)


def test_deepseek_v4_rotates_as_transformers_does():
    loaded, q = load_config(V4), torch.randn(1, 2, 3, 32)
    angles = text_class(loaded, "RotaryEmbedding")(loaded)(q, POSITIONS[None], "main")
    rotated, _ = rd.rotary_embedding(q, None, table_of(V4), POSITIONS, layout="bhsd")
    torch.testing.assert_close(rotated, modeling_module(loaded).apply_rotary_pos_emb(q, *angles))


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize(
    "convert", [lambda table: table, copy.deepcopy, lambda table: pickle.loads(pickle.dumps(table))]
)
@pytest.mark.parametrize("model_type", ["deepseek_v4", "deepseek_v2", "deepseek_v3", "deepseek_v32", "unheard_of"])
def test_each_op_rotates_the_end(model_type, convert, stored):
    values = V4 if model_type == "deepseek_v4" else {"model_type": model_type, **LATENT}
    table = convert(table_of(values, style="interleaved", stored=stored))
    (q, k, v), slots = torch.randn(3, 3, 2, 32), torch.arange(3)
    for rotated, plain in zip(rd.rotary_embedding(q, k, table, POSITIONS), (q, k), strict=True):
        torch.testing.assert_close(rotated, with_end_rotated(plain))

    cache = rd.KVCache(*torch.zeros(2, 8, 2, 32))
    torch.testing.assert_close(rd.append_kv(k, v, cache, slots, table, POSITIONS, q=q)[0], with_end_rotated(q))
    torch.testing.assert_close(cache.k[:3], with_end_rotated(k))
    torch.testing.assert_close(
        cache.gather(slots, table=table, positions=POSITIONS)[0], with_end_rotated(k, 2 * POSITIONS)
    )
    rd.move_tokens(cache, slots, slots + 4, table=table, shift=3)
    torch.testing.assert_close(cache.k[4:7], with_end_rotated(k, POSITIONS + 3))


def test_compiled_code_rotates_the_end():
    table, q = table_of(V4), torch.randn(3, 2, 32)
    rotate = torch.compile(
        lambda q: rd.rotary_embedding(q, None, table, POSITIONS)[0], backend="aot_eager", fullgraph=True
    )
    for heads in (q, q[..., :16]):
        torch.testing.assert_close(rotate(heads), with_end_rotated(heads))


@pytest.mark.parametrize(
    ("model_type", "style", "offset"),
    [("deepseek_v32", "half", 0), ("axk2", "half", 0), ("glm_moe_dsa", None, 0), ("hy_v4", None, 8)],
)
def test_an_indexer_rotates_its_own_end(model_type, style, offset):
    table, q = table_of({"model_type": model_type, **LATENT}, style=style), torch.randn(3, 2, 16)
    stated, _ = rd.rotary_embedding(q, None, table, POSITIONS, rotary_offset=offset)
    assert torch.equal(rd.rotary_embedding(q, None, table, POSITIONS)[0], stated)


@pytest.mark.parametrize(
    ("model_type", "style", "message"),
    [
        ("deepseek_v32", None, "make its table with style='half'"),
        ("glm_moe_dsa", "half", "make its table with style='interleaved_to_half'"),
        ("unheard_of", "half", "pass rotary_offset=0 for the front, or rotary_offset=8"),
    ],
)
def test_an_indexer_that_the_table_may_not_fit_is_refused(model_type, style, message):
    table = table_of({"model_type": model_type, **LATENT}, style=style)
    with pytest.raises(ValueError, match=f"indexer has heads of 16 channels, .*{message}"):
        rd.rotary_embedding(torch.randn(3, 2, 16), None, table, POSITIONS)


def test_heads_that_could_be_the_indexers_need_an_offset():
    table = table_of({"model_type": "deepseek_v32", **LATENT, "index_head_dim": 32}, style="interleaved")
    q = torch.randn(3, 2, 32)
    with pytest.raises(ValueError, match="rotary_offset=24 for the attention, or rotary_offset=0 for the indexer"):
        rd.rotary_embedding(q, None, table, POSITIONS)
    torch.testing.assert_close(rd.rotary_embedding(q, None, table, POSITIONS, rotary_offset=24)[0], with_end_rotated(q))


def test_other_models_rotate_the_front():
    table = table_of({"model_type": "glm4", "head_dim": 16, "rope_theta": 1e4})
    q = torch.randn(3, 2, 16)
    torch.testing.assert_close(
        rd.rotary_embedding(q, None, table, POSITIONS)[0], with_end_rotated(q.roll(8, -1)).roll(8, -1)
    )
