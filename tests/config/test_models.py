"""Every listed model type, against transformers."""

import copy
import json

import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import rope_dispatch as rd
from rope_dispatch._config.models import defaults
from rope_dispatch._config.models.families import FAMILIES
from rope_dispatch._config.models.lookup import MODELS, TEXT_MODELS
from scripts.generate_model_defaults import SIZES, class_name_of, defaults_of

from ..support.tables import assert_same_table
from .checkpoint_configs import CHECKPOINTS, TRAINED, config, deepseek_yarn, llama3, long_and_short
from .transformers_rotation import (
    FREQUENCY_ERROR,
    assert_rotates_alike,
    layer_types_of,
    load_config,
    softmax_scale_factor,
    transformers_has,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

# Left out, not skipped, since a CI lane may not skip: an older transformers lacks some types, and 5.17 misreads
# these configs.
_IS_OLDER = tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27)
TOO_NEW = {"phi-3-su", "minimax-m2", "aria", "hy_v4", "cohere_compass_text"} if _IS_OLDER else set()
MODEL_TYPES = [it for it in MODELS if transformers_has(it) and it not in TOO_NEW]
MULTIMODAL_TYPES = [it for it in TEXT_MODELS if TEXT_MODELS[it] in MODEL_TYPES and it not in TOO_NEW]
NEEDED = {
    # transformers' defaults for these do not fit their own mrope_section.
    "glm4v_text": {"partial_rotary_factor": 0.5},
    "glm4v_moe_text": {"num_attention_heads": 32},
    "glm_image_text": {"partial_rotary_factor": 0.5},
    "qwen3_omni_moe_text": {"num_attention_heads": 16},
    # By default the first does not rotate, and the second has no parameters for its layers.
    "granitemoehybrid": {"position_embedding_type": "rope"},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 5e4}}},
}
REFUSE_LLAMA3 = ("cosmos3_edge_text", "ernie4_5_vl_moe_text", "phi3", "phi4_multimodal", "phimoe", "recurrent_gemma")


def assert_every_form_matches(values, max_positions=64):
    """The dict as given, transformers' object, and the config.json that transformers saves."""
    loaded, untouched = load_config(values), copy.deepcopy(values)
    forms = (values, loaded, json.loads(loaded.to_json_string()))
    for layer_type in layer_types_of(loaded):
        table, *others = (
            rd.RopeTable.from_config(form, layer_type=layer_type, max_positions=max_positions) for form in forms
        )
        assert_rotates_alike(table, loaded, layer_type)
        for other in others:
            assert_same_table(other, table)
    assert values == untouched


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_the_defaults_of_each_model(model_type):
    assert_every_form_matches({"model_type": model_type, **NEEDED.get(model_type, {})})


def test_the_table_of_defaults_is_what_the_script_generates():
    # Another release may have changed a default that bears on no table, so there the sizes alone are compared.
    is_its_release = f"transformers {transformers.__version__}." in defaults.__doc__
    for model_type in MODEL_TYPES:
        stored, generated = defaults.DEFAULTS[model_type], defaults_of(class_name_of(model_type), FAMILIES[model_type])
        for key in {*stored, *generated} if is_its_release else SIZES:
            assert stored.get(key) == generated.get(key), (model_type, key)


@pytest.mark.parametrize("model_type", list(filter(transformers_has, MULTIMODAL_TYPES)))
def test_a_multimodal_model_gives_its_text_model(model_type):
    values = {"text_config": NEEDED.get(TEXT_MODELS[model_type], {})}
    assert_every_form_matches(
        {"model_type": model_type, **({"thinker_config": values} if "omni" in model_type else values)}
    )


@pytest.mark.parametrize("model_type", sorted(set(MODEL_TYPES) - {"gptj", "codegen"}))
def test_each_model_with_other_sizes_and_a_scaling(model_type):
    """Doubling hidden_size shows whether the head's width follows from it."""
    default = load_config({"model_type": model_type, **NEEDED.get(model_type, {})})
    values = {"model_type": model_type, "hidden_size": 2 * default.hidden_size, **NEEDED.get(model_type, {})}
    scaling = llama3(4.0) | {"rope_theta": 3e4, TRAINED: 1024}
    if MODELS[model_type].mrope:
        values["num_attention_heads"] = 2 * values.get("num_attention_heads", default.num_attention_heads)
    if model_type in REFUSE_LLAMA3:
        scaling = {"rope_type": "default", "rope_theta": 3e4}
    if model_type == "cosmos3_edge_text":  # its class demands the sections
        scaling["mrope_section"] = [24, 20, 20]
    if model_type == "mimo_v2_flash":  # transformers forgets its default fraction under a scaling
        scaling["partial_rotary_factor"] = 0.334
    if layer_types_of(default) != [None]:
        unrotated = {name: None for name, value in default.rope_parameters.items() if value is None}
        rotated = {name: scaling | {"rope_theta": 3e4 * n} for n, name in enumerate(layer_types_of(default), 1)}
        scaling = unrotated | rotated
    assert_every_form_matches(values | {"rope_parameters": scaling})


@pytest.mark.parametrize("name", sorted(set(CHECKPOINTS) - TOO_NEW))
def test_legacy_configs(name):
    assert_every_form_matches(CHECKPOINTS[name])


@pytest.mark.parametrize("name", ["llama-2-dynamic", "phi-3-yarn", "phi-4-mini", "hunyuan"])
@pytest.mark.parametrize("max_positions", [4096, 4097, 20000])
def test_max_positions_stands_for_the_sequence_length(name, max_positions):
    assert_every_form_matches(CHECKPOINTS[name], max_positions)


@pytest.mark.parametrize(
    "values",
    [
        config("llama", 512, 8, 4096, rope_scaling={"rope_type": "dynamic", "factor": 2.0, TRAINED: 1024}),
        config("llama", 512, 8, 8192, rope_scaling={"rope_type": "yarn", "factor": None, TRAINED: 1024}),
        config("llama", 512, 8, 8192, rope_scaling={"type": "yarn", "factor": 8.0, TRAINED: 512}, **{TRAINED: 1024}),
        config("llama", 512, 8, 4096, rope_theta=3e4, rope_parameters={"rope_type": "default", "rope_theta": 5e4}),
        config("llama", 512, 8, 4096, rope_scaling={}, rope_parameters={"rope_type": "linear", "factor": 2.0}),
        config("llama", 512, 8, 4096, rope_scaling={"rope_type": "linear", "type": "dynamic", "factor": 2.0}),
        config("ernie4_5", 512, 8, 4096, head_dim=None),
        config("gpt_oss", 512, 8, 4096, rope_scaling={"rope_type": "linear", "factor": 2.0}),
        config("modernbert", 512, 8, 4096, rope_scaling={"rope_type": "linear", "factor": 2.0}),
        config("bamba", 512, 8, 4096, partial_rotary_factor=1.0),
    ],
)
def test_which_key_wins(values):
    assert_every_form_matches(values, 5000)


@pytest.mark.parametrize(
    "model_type", [*(it for it in MODEL_TYPES if MODELS[it].scales_softmax), "ministral3", "llama"]
)
def test_the_softmax_scale_factor(model_type):
    values = {"model_type": model_type, "rope_scaling": deepseek_yarn(0.707)}
    table = rd.RopeTable.from_config(values, max_positions=8)
    assert table.softmax_scale_factor == pytest.approx(softmax_scale_factor(load_config(values)), rel=1e-12)


@pytest.mark.parametrize(
    "values", [{"model_type": "zamba2", "use_mem_rope": True}, {"model_type": "chameleon"}, {"model_type": "mimi"}]
)
def test_an_unlisted_model_with_a_style(values):
    loaded = load_config(values)
    for form in (loaded, json.loads(loaded.to_json_string())):
        assert_rotates_alike(rd.RopeTable.from_config(form, style="half", max_positions=64), loaded)


def test_an_object_is_read_through_its_attribute_map():
    loaded = load_config({"model_type": "dbrx", "d_model": 512, "n_heads": 4, "max_seq_len": 100})
    table = rd.RopeTable.from_config(loaded, style="half")
    assert (table.rotary_dim, table.max_positions) == (128, 100)


def test_phimoe_takes_its_amplitude_from_the_config():
    scaling = {"type": "longrope", "short_mscale": 1.1, "long_mscale": 1.3, TRAINED: 4096, **long_and_short(64)}
    values = config("phimoe", 4096, 32, 131072, rope_theta=10000.0, rope_scaling=scaling)
    assert_every_form_matches(values, 4096)
    # Its rotary module never leaves the short factors, so the shared formula is the reference for the long ones.
    table = rd.RopeTable.from_config(values, max_positions=4097)
    frequencies, _ = ROPE_INIT_FUNCTIONS["longrope"](load_config(values), seq_len=4097)
    torch.testing.assert_close(table.sin[1], 1.3 * frequencies.sin(), rtol=FREQUENCY_ERROR, atol=0)


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "cohere"])
def test_a_fraction_that_the_models_code_does_not_read(model_type):
    values = {"model_type": model_type, "partial_rotary_factor": 0.5}
    assert_rotates_alike(rd.RopeTable.from_config(values, max_positions=64), load_config(values))
    with pytest.raises(ValueError, match=r"config\.partial_rotary_factor is 0\.5, .* its own code"):
        rd.RopeTable.from_config(values | {"auto_map": {"AutoModel": "own.Model"}}, max_positions=64)


@pytest.mark.parametrize("model_type", list(filter(transformers_has, ["evolla", "molmo3", "musicflamingo"])))
def test_the_rotation_of_another_part_is_not_the_text_models(model_type):
    loaded = load_config({"model_type": model_type})
    text = loaded.get_text_config()
    expected = rd.RopeTable.build(128, 8, theta=text.rope_parameters["rope_theta"])
    assert_same_table(rd.RopeTable.from_config(loaded, max_positions=8, style="half"), expected)


@pytest.mark.parametrize("name", sorted({"phi-3-su", "phi-3-yarn", "phi-4-mini"} - TOO_NEW))
def test_longrope_needs_a_length(name):
    with pytest.raises(ValueError, match=r"pass max_positions=4096 for the short .* max_positions=131072"):
        rd.RopeTable.from_config(CHECKPOINTS[name], stored=False)


@pytest.mark.parametrize(
    "values",
    [
        CHECKPOINTS["llama-2-dynamic"],
        CHECKPOINTS["minicpm3"],
        CHECKPOINTS["phi-3-yarn"]
        | {"max_position_embeddings": 8192}
        | {"rope_scaling": {"type": "longrope", "short_factor": [2.0] * 48, "long_factor": [2.0] * 48}},
    ],
)
def test_a_default_length_over_which_the_frequencies_hold(values):
    """The table's first rows are those that transformers computes for a short prompt."""
    table = rd.RopeTable.from_config(values)
    assert table.max_positions == values["max_position_embeddings"]
    short = rd.RopeTable.from_config(values, max_positions=64)
    assert_rotates_alike(short, load_config(values))
    assert torch.equal(table.sin[:64], short.sin)


@pytest.mark.parametrize(
    ("values", "layer_type", "length"),
    [
        (CHECKPOINTS["qwen2.5-yarn"], None, 131072),
        (CHECKPOINTS["qwen2.5-yarn"] | {"max_position_embeddings": 40960}, None, 131072),
        (CHECKPOINTS["qwen2.5-yarn"] | {"max_position_embeddings": 200000}, None, 200000),
        (CHECKPOINTS["qwen2.5-yarn"] | {"max_position_embeddings": 100}, None, 100),
        (CHECKPOINTS["qwen3-yarn-bare"], None, 4 * 40960),
        (CHECKPOINTS["deepseek-v3"] | {"max_position_embeddings": 4096}, None, 163840),
        (CHECKPOINTS["olmo-3"] | {"max_position_embeddings": 8192}, "sliding_attention", 65536),
        (CHECKPOINTS["llama-3.1"] | {"max_position_embeddings": 8192}, None, 65536),
        (CHECKPOINTS["llama-3.2"], None, 131072),
        (config("llama", 512, 8, 4096, rope_scaling={"type": "linear", "factor": 4.0}), None, 16384),
        (
            config("gemma3_text", 512, 8, 131072, rope_scaling={"rope_type": "linear", "factor": 8.0}),
            "full_attention",
            131072,
        ),
    ],
)
def test_the_default_length_covers_what_a_scaling_extends(values, layer_type, length):
    for form in (values, load_config(values)):
        assert rd.RopeTable.from_config(form, layer_type=layer_type, stored=False).max_positions == length
