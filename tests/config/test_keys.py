"""`RopeTable.from_config` reads or refuses every key that may change the angles, and no other."""

import ast
import math
import re
from types import SimpleNamespace

import pytest
import torch

import rope_dispatch as rd

from ..support.tables import assert_same_table
from .checkpoint_configs import CHECKPOINTS, TRAINED, config, deepseek_yarn, llama3
from .published_configs import GPT_OSS, PUBLISHED, QWEN1

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

LENGTH = 8
LLAMA = config("llama", 512, 8, 4096, rope_theta=5e5)
UNLISTED = LLAMA | {"model_type": "unheard_of"}
LISTED_AND_NOT = pytest.mark.parametrize("model", [LLAMA, UNLISTED], ids=["listed", "unlisted"])
FULL, SLIDING = "full_attention", "sliding_attention"
LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 36, TRAINED: 8192}

CHATGLM = {"model_type": "chatglm", "hidden_size": 4096, "num_attention_heads": 32, "seq_length": 131072}
CHATGLM |= {"kv_channels": 128, "original_rope": True, "apply_query_key_layer_scaling": True}
META_PARAMS = {"dim": 2048, "n_heads": 16, "n_kv_heads": 8, "hidden_dim": 8192, "rope_theta": 5e6}
MISTRAL_YARN = {"factor": 36, "beta": 32, "alpha": 1, TRAINED: 8192, "apply_scale": False}
MISTRAL_PARAMS = {"dim": 7168, "n_heads": 128, "head_dim": 192, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
MISTRAL_PARAMS |= {"rope_theta": 1e4, "yarn": MISTRAL_YARN, "llama_4_scaling": {"beta": 0.1, TRAINED: 8192}}
MISTRAL_PARAMS |= {"vision_encoder": {"hidden_size": 1664, "num_attention_heads": 16, "rope_theta": 100.0}}
MIMO = config("mimo_v2_flash", 4096, 64, 262144, head_dim=192, swa_head_dim=192, partial_rotary_factor=0.334)
MIMO |= {"rope_theta": 5e6, "swa_rope_theta": 1e4}
STEP = config("step3p5", 4096, 64, 262144, head_dim=128, layer_types=[FULL, SLIDING, SLIDING, FULL])
STEP |= {"rope_theta": [5e6, 1e4, 1e4, 5e6], "partial_rotary_factors": [0.5, 1.0, 1.0, 0.5], "use_rope_layers": []}
STEP |= {"rope_scaling": llama3(2.0), "yarn_only_types": [FULL]}
GAIN = 1 + 0.1 * math.log(36)


def table_of(values, **options):
    return rd.RopeTable.from_config(values, max_positions=LENGTH, **options)


def built(rotary_dim, theta, **options):
    return rd.RopeTable.build(rotary_dim, LENGTH, theta=theta, **options)


def warned_table(values, message, **options):
    """The table, which must come with this warning and no other."""
    with pytest.warns(RuntimeWarning, match=re.escape(message)) as caught:
        table = table_of(values, **options)
    assert len(caught) == 1
    return table


def assert_is_refused(values, message, **options):
    with pytest.raises(ValueError, match=re.escape(message)):
        table_of(values, **options)


def scaling_in(error):
    """The first dict that a refusal offers."""
    return ast.literal_eval(re.search("{.*?}", str(error.value))[0])


# Keys that are read.


@pytest.mark.parametrize("name", PUBLISHED)
def test_an_ordinary_file_gives_its_table(name):
    values, width, theta, scaling = PUBLISHED[name]
    assert_same_table(table_of(values, style="half"), built(width, theta, scaling=scaling))


def test_deepseek_ocr_has_llamas_attention():
    table = table_of(PUBLISHED["deepseek-ocr"][0])
    assert_same_table(table, built(128, 1e4, style="half"))
    assert_is_refused({"model_type": "deepseek_v3", "qk_rope_head_dim": 0}, "is 0: this model does not rotate")


@pytest.mark.parametrize(("alpha", "beta"), [(1, 32), (2, 16)])
def test_gpt_oss_in_its_own_format(alpha, beta):
    table = rd.RopeTable.from_config(
        GPT_OSS | {"rope_ntk_alpha": alpha, "rope_ntk_beta": beta}, style="half", stored=False
    )
    pairs = torch.arange(32, dtype=torch.float64)
    first, last = (32 * math.log(4096 / (turns * math.tau), 150000) for turns in (beta, alpha))
    slowed = ((pairs - first) / (last - first)).clamp(0, 1)
    expected = 150000 ** (-pairs / 32) * (1 - slowed + slowed / 32)
    torch.testing.assert_close(table.frequencies, expected, rtol=1e-13, atol=0)
    assert (table.max_positions, round(table.attention_factor, 3), table.softmax_scale_factor) == (131072, 1.347, 1)
    assert_same_table(table_of(GPT_OSS | {"rope_scaling_factor": 1}, style="half"), built(64, 150000))


@pytest.mark.parametrize("keys", [{}, {"rope_theta": 1e4, "inter_dim": 18432}, {"mscale": 0.707}])
def test_deepseeks_own_format_leaves_its_yarn_to_the_code(keys):
    values = {"dim": 7168, "n_heads": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "vocab_size": 129280}
    with pytest.raises(ValueError, match="DeepSeek's own format") as error:
        table_of(values | keys, style="interleaved")
    completed = table_of(values | {"rope_scaling": scaling_in(error)}, style="interleaved")
    assert_same_table(completed, table_of(CHECKPOINTS["deepseek-v3"], style="interleaved"))


@pytest.mark.parametrize(("length", "alpha"), [(8193, 3), (16384, 3), (16385, 7), (None, 7)])
def test_qwen1_past_its_seq_length(length, alpha):
    with pytest.raises(ValueError, match=r"config\.use_dynamic_ntk .* pass max_positions=8192") as error:
        rd.RopeTable.from_config(QWEN1, style="half", max_positions=length)
    offered = rd.RopeTable.build(128, 8, scaling=scaling_in(error))
    torch.testing.assert_close(offered.frequencies, built(128, 1e4 * alpha ** (128 / 126)).frequencies)
    plain = rd.RopeTable.from_config(QWEN1, style="half", max_positions=8192, stored=False)
    assert torch.equal(plain.frequencies, built(128, 1e4).frequencies)


@pytest.mark.parametrize(("name", "key"), [("telechat-2", "base_seqlen"), ("nomic-bert", "rotary_scaling_factor")])
def test_other_models_that_stretch_long_sequences(name, key):
    with pytest.raises(ValueError, match=rf"config\.{key} raises theta"):
        rd.RopeTable.from_config(PUBLISHED[name][0], style="half", max_positions=8193)


def test_position_interpolation_scale():
    values = LLAMA | {"position_interpolation_scale": 0.25}
    with pytest.raises(ValueError, match=r"config\.position_interpolation_scale") as error:
        table_of(values)
    assert_same_table(table_of(values | {"rope_scaling": scaling_in(error)}), built(64, 5e5, scaling=LINEAR))


@pytest.mark.parametrize(("keys", "theta"), [({}, 1e4), ({"rope_ratio": 500}, 5e6)])
def test_chatglm_rotates_half_a_head_and_multiplies_theta(keys, theta):
    expected = built(64, theta, style="interleaved")
    assert_same_table(table_of(CHATGLM | keys), expected)
    assert_same_table(table_of(CHATGLM | keys | {"model_type": "derived"}, style="interleaved"), expected)


@pytest.mark.parametrize(
    ("keys", "divides"),
    [
        ({"_name_or_path": "THUDM/chatglm2-6b-32k"}, True),
        ({"_name_or_path": "/models/mine", "padded_vocab_size": 65024}, True),
        ({"_name_or_path": "/models/mine", "auto_map": {"AutoModel": "THUDM/chatglm2-6b-32k--modeling.Model"}}, True),
        ({"_name_or_path": "THUDM/chatglm3-6b"}, False),
        ({"_name_or_path": "THUDM/glm-4-9b"}, False),
        ({"padded_vocab_size": 151552}, False),
    ],
)
def test_chatglm2_divides_positions_by_its_ratio(keys, divides):
    expected = {"theta": 1e4, "scaling": LINEAR | {"factor": 16}} if divides else {"theta": 16e4}
    assert_same_table(table_of(CHATGLM | {"rope_ratio": 16} | keys), built(64, **expected, style="interleaved"))


def test_a_ratio_of_an_unknown_chatglm_is_refused():
    assert_is_refused(CHATGLM | {"rope_ratio": 8, "padded_vocab_size": 65024}, "or with rope_theta=80000.0")


@pytest.mark.parametrize("model_type", ["mimo_v2_flash", "unheard_of"])
def test_sliding_layers_with_their_own_theta(model_type):
    values = MIMO | {"model_type": model_type, "swa_rope_theta": 2e4}
    assert_same_table(table_of(values, layer_type=SLIDING, style="half"), built(64, 2e4))
    assert_same_table(table_of(values, layer_type=FULL, style="half"), built(64, 5e6))
    with pytest.raises(ValueError, match="pass layer_type='full_attention' or 'sliding_attention'"):
        table_of(values, style="half")


def test_mimo_as_published():
    assert_same_table(table_of(MIMO, layer_type=SLIDING), built(64, 1e4))


@pytest.mark.parametrize(
    ("values", "width", "scaling"),
    [
        (MISTRAL_PARAMS, 64, {}),
        (MISTRAL_PARAMS | {"yarn": MISTRAL_YARN | {"beta": 16, "alpha": 2}}, 64, {"beta_fast": 16, "beta_slow": 2}),
        (META_PARAMS | {"rope_theta": 1e4, "yarn": MISTRAL_YARN}, 128, {}),
    ],
)
def test_mistrals_yarn_without_a_magnitude_factor(values, width, scaling):
    expected = built(width, 1e4, scaling=YARN | scaling | {"attention_factor": 1}, style="interleaved")
    assert_same_table(table_of(values, style="interleaved"), expected)


@pytest.mark.parametrize(("values", "factors"), [(META_PARAMS, (GAIN, 1)), (MISTRAL_PARAMS, (1, GAIN**2))])
def test_mistrals_yarn_with_a_magnitude_factor(values, factors):
    table = table_of(values | {"yarn": MISTRAL_YARN | {"apply_scale": True}}, style="interleaved")
    assert (table.attention_factor, table.softmax_scale_factor) == pytest.approx(factors, rel=1e-12)


@pytest.mark.parametrize("is_nested", [True, False])
def test_apply_yarn_scaling_turns_the_factors_off(is_nested):
    scaling, off = {"type": "yarn", "factor": 128, "mscale_all_dim": 1, TRAINED: 8192}, {"apply_yarn_scaling": False}
    keys = {"rope_scaling": scaling | off} if is_nested else {"rope_scaling": scaling, **off}
    expected = built(64, 1e4, scaling=YARN | {"factor": 128, "attention_factor": 1}, style="interleaved_to_half")
    assert_same_table(table_of({"model_type": "deepseek_v3", **keys}), expected)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "kimi_k2", "llama"])
def test_deepseek_yarn_is_yarn_with_a_softmax_factor(model_type):
    scaling = deepseek_yarn(1.0, factor=36, trained=8192) | {"type": "deepseek_yarn"}
    table = table_of(config(model_type, 512, 8, 4096, rope_scaling=scaling), style="half")
    assert table.softmax_scale_factor == pytest.approx(GAIN**2, rel=1e-12)
    table.softmax_scale_factor = 1.0
    assert_same_table(table, built(64, 1e4, scaling=YARN | {"attention_factor": 1}))


@pytest.mark.parametrize("keys", [{}, {"yarn_only_types": None, "rope_scaling_layers": [0, 3]}])
def test_lists_give_a_table_for_each_layer_type(keys):
    assert_same_table(table_of(STEP | keys, layer_type=FULL, style="half"), built(64, 5e6, scaling=llama3(2.0)))
    assert_same_table(table_of(STEP | keys, layer_type=SLIDING, style="half"), built(128, 1e4))


@pytest.mark.parametrize(
    ("keys", "layer_type", "message"),
    [
        ({}, None, "config.rope_theta gives layers different tables; pass layer_type='full_attention' or"),
        ({"rope_theta": 1e4, "partial_rotary_factors": None}, None, "config.yarn_only_types gives layers different"),
        ({"rope_theta": [5e6, 1e4, 2e4, 5e6]}, SLIDING, "config.layer_types does not tell them apart"),
        ({"rope_theta": [5e6, 1e4]}, FULL, "config.rope_theta must have an entry for each of the 4 layers, got 2"),
        ({"layer_rope_theta": [0, 1e4, 1e4, 0]}, FULL, "config.layer_rope_theta is 0 for all of these layers"),
    ],
)
def test_lists_that_give_no_one_table(keys, layer_type, message):
    with pytest.raises(ValueError, match=message):
        table_of(STEP | keys, layer_type=layer_type, style="half")


def test_metas_params():
    expected = built(128, 5e6, style="interleaved")
    assert_same_table(table_of(META_PARAMS | {"use_scaled_rope": False}, style="interleaved"), expected)
    with pytest.raises(ValueError, match=r"config\.use_scaled_rope .* does not state its factor") as error:
        table_of(META_PARAMS | {"use_scaled_rope": True}, style="interleaved")
    completed = META_PARAMS | {"use_scaled_rope": True, "rope_scaling": scaling_in(error)}
    assert_same_table(table_of(completed, style="half"), built(128, 5e6, scaling=llama3(8.0)))


@pytest.mark.parametrize(
    ("keys", "width", "theta"),
    [
        ({"rope_embedding_base": 1e6, "rope_position_scale": 1.0}, 64, 1e6),  # Phi-3-small
        ({"rope_freq_constant": 2e4, "rope_max_length": 4096, "head_dim": 32}, 32, 2e4),  # OpenELM
        ({"rope_pct": 0.25}, 16, 1e4),  # the first StableLM
        ({"rotary_dim": 32, "flash_rotary": False}, 32, 1e4),  # the first Phi
        ({"rotary": {"base": 2e4, "type": "origin"}}, 64, 2e4),  # InternLM
        ({"attn_config": {"rope": True, "alibi": False, "alibi_bias_max": 8, "rope_theta": 2e4}}, 64, 2e4),  # MPT
        ({"rotary_emb_base": 1e3, "rotary_emb_fraction": 0.5, "rotary_emb_interleaved": False}, 32, 1e3),  # Nomic
        ({"rotary_base": 1e6, "rotary_percent": 0.5, "kv_channels": 128}, 64, 1e6),  # Megatron
        ({"global_rope_theta": 2e4, "position_embedding_type": "absolute"}, 64, 2e4),  # ModernBERT's offspring
    ],
)
def test_other_spellings_of_theta_and_width(keys, width, theta):
    table = table_of({"d_model": 512, "n_heads": 8, **keys}, style="half", layer_type=FULL)
    assert_same_table(table, built(width, theta))


def test_internlms_dynamic_scaling():
    values = config("internlm", 512, 8, 4, rotary={"base": 2e4, "type": "dynamic", "scaling_factor": 2.0})
    expected = built(64, 2e4, scaling={"rope_type": "dynamic", "factor": 2.0, TRAINED: 4})
    assert_same_table(table_of(values, style="half"), expected)


# Keys that are refused.


@pytest.mark.parametrize(
    "keys",
    [
        {"alibi": True},
        {"use_alibi": True},
        {"position_embedding_type": "alibi"},
        {"position_embedding_type": "nope"},
        {"positional_encoding": "learned"},
        {"use_rope": False},
        {"use_rotary_pos_emb": False},
        {"use_mem_rope": False},
        {"mla_use_nope": True},
        {"attn_config": {"alibi": True}},
        {"no_rope_layers": [0, 0]},
    ],
    ids=str,
)
def test_a_key_that_turns_the_rotation_off(keys):
    (key,) = keys
    with pytest.raises(ValueError, match=rf"config\.{key}\b.*: this model does not rotate"):
        table_of(UNLISTED | keys, style="half")
    with pytest.raises(ValueError, match=rf"config\.{key}\b.* does not rotate"):
        table_of(LLAMA | keys)


def test_berts_default_is_no_switch_in_a_model_that_rotates():
    for values in (LLAMA, UNLISTED | {"use_rope": True}):
        assert_same_table(table_of(values | {"position_embedding_type": "absolute"}, style="half"), built(64, 5e5))


@pytest.mark.parametrize("model_type", ["gpt2", "bert", "t5", "clip_text_model", "wav2vec2", "nemotron_h"])
def test_a_type_that_does_not_rotate(model_type):
    values = UNLISTED | {"model_type": model_type}
    assert_is_refused(values, f"'{model_type}': in transformers, this model does not rotate", style="half")
    assert_same_table(table_of(values | {"use_rope": True}, style="half"), built(64, 5e5))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "granitemoehybrid", "position_embedding_type": "nope"}, "config.position_embedding_type is"),
        ({"model_type": "granitemoehybrid"}, "config.position_embedding_type is not 'rope'"),
        (config("baichuan", 5120, 40, 4096), "Baichuan 13B, which has ALiBi"),
        ({"model_type": "olmo_hybrid", "rope_parameters": {"rope_theta": None}}, "rope_parameters.rope_theta is"),
    ],
)
def test_a_variant_that_does_not_rotate(values, message):
    with pytest.raises(ValueError, match=message):
        table_of(values, style="half")


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_axes": [16, 56, 56]},
        {"position_encoding_2d": True},
        {"_class_name": "UnheardOfTransformer3DModel"},
        {"image_size": 1024},
        {"patch_size": [1, 2, 2]},
        {"in_dim": 16},
        {"in_chans": 3},
        {"num_frames": 81},
        {"latent_height": 64},
        {"resolution": 256},
        {"spatial_merge_size": 2},
        {"temporal_compression_ratio": 4},
        {"caption_channels": 4096},
        {"freq_dim": 256},
        {"pretrained_cfg": {"input_size": [3, 224, 224]}},
    ],
    ids=str,
)
def test_an_axial_model_never_gets_a_table_of_one_axis(keys):
    (key,) = keys
    with pytest.raises(ValueError, match=rf"config\.{key} shows that this is not a model with one position"):
        table_of({"attention_head_dim": 128, "num_attention_heads": 24, **keys}, style="interleaved")


@pytest.mark.parametrize("sign", [{"rope_theta": 1e4}, {"use_rope": True}, {"vocab_size": -1}, {"model_type": "mine"}])
def test_more_than_sizes_needs_a_sign_that_the_model_rotates(sign):
    sizes = {"dim": 512, "n_heads": 8, "n_kv_heads": 2, "n_layers": 4, "norm_eps": 1e-6, "max_seq_len": 64}
    assert_same_table(table_of(sizes, style="half"), built(64, 1e4))
    assert_is_refused(sizes | {"num_codebooks": 8}, "config.num_codebooks may belong to a model that", style="half")
    assert_same_table(table_of(sizes | {"num_codebooks": 8} | sign, style="half"), built(64, 1e4))


def test_a_vocabulary_does_not_make_an_untyped_file_a_text_model():
    assert_is_refused(META_PARAMS | {"vocab_size": 16384, "image_size": 256}, "config.image_size shows", style="half")


@LISTED_AND_NOT
@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({"use_dynamic_ntk": True}, "use_dynamic_ntk"),
        ({"use_yarn": 1}, "use_yarn"),
        ({"rope_ratio": 50}, "rope_ratio"),
        ({"rope_scaling_factor": 8}, "rope_scaling_factor"),
        ({"ntk_alpha": 4.0}, "ntk_alpha"),
        ({"position_embedding_scale": 0.5}, "position_embedding_scale"),
        ({"use_xpos": True}, "use_xpos"),
        ({"position_interpolation_scale": 0.25}, "position_interpolation_scale"),
        ({"seq_len_interpolation_factor": 4}, "seq_len_interpolation_factor"),
        ({"interpolate_factor": 4}, "interpolate_factor"),
        ({"compress_pos_emb": 2}, "compress_pos_emb"),
        ({"use_long_context": True}, "use_long_context"),
        ({"rotary_emb_scale_base": 512}, "rotary_emb_scale_base"),
        ({"rotary_emb_interleaved": True}, "rotary_emb_interleaved"),
        ({"position_embedding_type": "rope_gptj"}, "position_embedding_type"),
        ({"ropeScale": 2}, "ropeScale"),
        ({"rope_type": "yarn"}, "rope_type"),
        ({"attention_bias_kind": "alibi"}, "attention_bias_kind"),
        ({"rotary_emb_base": 1e4}, "rotary_emb_base"),
        ({"attn_config": {"rope_scaling": {"factor": 4}}}, "attn_config.rope_scaling.factor"),
        ({"blocks": [{}, {"attention": {"rope_theta": 1e4}}]}, "blocks[1].attention.rope_theta"),
        ({"per_layer_config": {"1": {"use_rope": False}}}, "per_layer_config.1.use_rope"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_key_that_is_not_read_is_refused_by_name(model, keys, name):
    with pytest.raises(ValueError, match=rf"config\.{re.escape(name)} is .*; .*(remove the key|RopeTable\.build)"):
        table_of(model | keys, style="half")


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (LLAMA | {"no_rope_layers": [3, 7]}, {"layer_type": FULL}, "config.no_rope_layers must have a 1 for each"),
        (LLAMA | {"nope_layer_interval": 4}, {"layer_type": FULL}, "config.nope_layer_interval is 4"),
        (LLAMA | {"layer_types": [FULL, "nope"]}, {"layer_type": "nope"}, "the nope layers of this model do not"),
        (LLAMA | {"rope_parameters": {FULL: {}, "factor": 4}}, {}, "config.rope_parameters.factor belongs to no layer"),
        (LLAMA | {"rope_parameters": {FULL: {}, "type": "yarn"}}, {}, "config.rope_parameters.type belongs to no"),
        (LLAMA | {"rope_scaling": {"factor": 4}}, {}, "config.rope_scaling.factor is not a key"),
        (UNLISTED | {"model_type": "hunyuan_vl_text"}, {"style": "half"}, "by different angles"),
        (UNLISTED | {"rope_theta": None}, {"style": "half"}, "config.rope_theta is null"),
        (UNLISTED | {"kv_lora_rank": 512}, {"style": "half"}, "config.qk_rope_head_dim is needed"),
        (LLAMA | {"kv_channels": 128}, {}, "config.kv_channels is 128, but other keys give 64; set head_dim"),
        (
            LLAMA | {"global_head_dim": 128},
            {},
            "config.global_head_dim is 128, but other keys give 64; pass layer_type",
        ),
        (LLAMA | {"swa_rope_theta": 1e4}, {"layer_type": SLIDING}, "config.swa_rope_theta is 10000.0"),
        ({"model_type": "qwen2_vl", "rope_scaling": {"mrope_interleaved": True}}, {}, "mrope_interleaved is true, but"),
    ],
)
def test_a_table_that_may_not_fit_is_refused(values, options, message):
    assert_is_refused(values, message, **options)


# Keys that leave the table right.


@LISTED_AND_NOT
@pytest.mark.parametrize(
    ("keys", "work"),
    [
        ({"use_logn_attn": True}, "scale q"),
        ({"dual_chunk_attention_config": {"chunk_size": 262144, "local_size": 8192}}, "make the model's positions"),
        ({"rotary_value": True}, "rotate v"),
        ({"nope": "rope,rope,rope,nope"}, "skip the layers"),
        ({"nope_layer_interval": 4}, "skip the layers"),
        ({"block_kinds": ["rope", "nope"]}, "skip the layers"),
        ({"no_rope_layers": [1, 0, 1, 0]}, "off in layers [1, 3]"),
        ({"no_rope_layers": [3, 7]}, "off in some layers"),
        ({"layer_rope_theta": [5e5, 0]}, "off in layers [1]"),
    ],
    ids=str,
)
def test_work_that_stays_with_the_caller_warns(model, keys, work):
    assert_same_table(warned_table(model | keys, work, style="half"), built(64, 5e5))


@LISTED_AND_NOT
@pytest.mark.parametrize("off", [False, None, 0, "none", [], {}], ids=repr)
def test_a_key_that_is_off_is_silent(model, off):
    keys = """rope_scaling yarn alibi use_yarn use_dynamic_ntk use_scaled_rope use_logn_attn rope_scaling_factor
    rope_ratio rope_scaling_type no_rope_layers nope_layer_interval dual_chunk_attention_config rotary_emb_scale_base
    position_interpolation_scale use_long_context rope_3d mrope_section kv_lora_rank layer_rope_theta xpos ntk_alpha"""
    for key in keys.split():
        assert_same_table(table_of(model | {key: off}, style="half"), built(64, 5e5))


@LISTED_AND_NOT
@pytest.mark.parametrize(
    "keys",
    [
        {"use_dynamic_ntk": False, "use_logn_attn": False, "use_mrope": False, "position_embedding_xdrope": False},
        {"rope": True, "alibi": False, "rope_full_precision": True, "use_fused_rope": True},
        {"position_embedding_type": "rope_gpt_neox", "rotary_pct": 1.0, "rope_interleaved": False},
        {"rotary_emb_base": 5e5, "rotary_dim": 64, "rope_ratio": 1, "interpolate_factor": 1, "rotary_scaling": None},
        {"routed_scaling_factor": 2.5, "scale_emb": 12, "properties": {"entropy": 2}, "_name_or_path": "Yarn-Llama"},
        {"id2label": {"0": "rope"}, "label2id": {"rope": 0}, "quantization_config": {"rotation": "hadamard"}},
        {"hadamard_rotation": True, "use_spinquant_rotation": True},
        {"rope_scaling_factor": 1.0, "ntk_alpha": 1, "mscale": 1.0, "beta_fast": 32, "rope_scale": [1.0, 1.0]},
        {"use_yarn": False, "yarn_factor": 4, "rope_scaling_type": "none", "rope_scaling_factor": 8},
        {"yarn": {"enabled": False, "factor": 4}, "qk_norm_before_rope": True, "rope_cache_size": 8192},
        {"relative_attention_num_buckets": 32, "num_conv_pos_embeddings": 128, "max_2d_position_embeddings": 1024},
        {"vision_config": {"rope_theta": 100}, "vit_rope_2d": True, "indexer_rope_interleave": True},
    ],
)
def test_keys_that_change_nothing_are_silent(model, keys):
    assert_same_table(table_of(model | keys, style="half"), built(64, 5e5))


def test_command_r_states_its_own_style():
    values = config("cohere2", 4096, 32, 8192, rope_theta=5e4, position_embedding_type="rope_gptj", rotary_pct=1.0)
    assert_same_table(table_of(values), built(128, 5e4, style="interleaved"))


# The text model of a config that has several parts.

TOWER = {"hidden_size": 1024, "num_attention_heads": 4, "patch_size": 14, "rope_theta": 100.0}


@pytest.mark.parametrize(
    "wrapper",
    [
        {"model_type": "internvl_chat", "llm_config": LLAMA, "vision_config": TOWER},
        {"language_config": LLAMA, "projector_config": {"num_heads": 4}, "num_heads": 2, "hidden_size": 16},
        {"thinker_config": {"text_config": LLAMA}, "talker_config": {"text_config": UNLISTED | {"rope_theta": 1e4}}},
        {"anything": {"at_all": LLAMA}, "encoder": TOWER, "attn_config": {"head_dim": 32}},
        {"model_type": "llama", "llm": LLAMA | {"model_type": "qwen2"}},
        {"speech_decoder": LLAMA},
        {"text_config": LLAMA, "rope_theta": 5e5, "rope_scaling": None},
        SimpleNamespace(llm_config=SimpleNamespace(**LLAMA)),
    ],
)
def test_the_only_text_model_is_found_under_any_key(wrapper):
    assert_same_table(table_of(wrapper), built(64, 5e5))


def test_an_unlisted_text_model_is_found_too():
    assert_same_table(table_of({"backbone": UNLISTED, "tower": TOWER}, style="half"), built(64, 5e5))


def test_qwen_omni_keeps_its_axes():
    text = CHECKPOINTS["qwen2-vl-flat"] | {"model_type": "qwen2_5_omni_text"}
    table = table_of({"model_type": "qwen2_5_omni", "thinker_config": {"text_config": text}, "talker_config": text})
    assert_same_table(table, built(128, 1e6, axes=[0] * 16 + [1] * 24 + [2] * 24))


def test_a_listed_model_is_not_mistaken_for_a_wrapper():
    values = {"model_type": "llama", "draft": {"head_dim": 32, "vocab_size": 9}}
    assert_same_table(table_of(values), built(128, 1e4))


def test_several_text_models_are_named():
    with pytest.raises(ValueError, match=r"several models; pass one of them: config\.encoder or config\.deep\.decoder"):
        table_of({"encoder": LLAMA, "deep": {"decoder": UNLISTED}, "vision_config": TOWER})


@pytest.mark.parametrize("key", ["text_config", "llm_config"])
@pytest.mark.parametrize("outside", [{"rope_scaling": LINEAR}, {"rope_theta": 1e6}, {"use_dynamic_ntk": True}])
def test_a_key_beside_the_text_model_is_refused(key, outside):
    (name,) = outside
    with pytest.raises(ValueError, match=rf"config\.{name}\b.* the text model is config\.{key}, so move it there"):
        table_of({key: LLAMA, **outside})


def test_a_copy_beside_the_text_model_is_silent():
    values = {"text_config": LLAMA | {"rope_parameters": LINEAR}, "rope_scaling": {"type": "linear", "factor": 4}}
    assert_same_table(table_of(values), built(64, 5e5, scaling=LINEAR))
