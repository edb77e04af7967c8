"""`RopeTable.from_config`: its sources, its arguments and its errors. test_models.py checks the values."""

import collections
import json
import re
import sys
from types import MappingProxyType, SimpleNamespace

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch._config.models.lookup import MODELS

from ..support.processes import ROOT
from ..support.tables import assert_same_table
from .checkpoint_configs import CHECKPOINTS, TRAINED, config, llama3

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

LLAMA = config("llama", 512, 8, 300, rope_theta=5e5, rope_scaling=llama3(8.0), _name_or_path="modèles/小")
LINEAR = {"type": "linear", "factor": 2}
GEMMA4 = {"model_type": "gemma4_text", "layer_types": ["sliding_attention", "full_attention", "full_attention"]}
FULL, SLIDING = {"layer_type": "full_attention"}, {"layer_type": "sliding_attention"}


def assert_is_llamas(table):
    assert_same_table(table, rd.RopeTable.build(64, 300, theta=5e5, scaling=llama3(8.0)))


@pytest.mark.parametrize(
    "form",
    [
        dict,
        MappingProxyType,
        lambda values: SimpleNamespace(**values),
        lambda values: type("Config", (), values)(),
        lambda values: collections.namedtuple("Config", values, rename=True)(*values.values()),
        lambda values: {"model_type": "unheard_of", "hidden_size": 1, "text_config": values},
        lambda values: SimpleNamespace(text_config=SimpleNamespace(**values)),
        lambda values: values | {"text_config": None},
    ],
)
def test_dicts_and_objects(form):
    assert_is_llamas(rd.RopeTable.from_config(form(LLAMA)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    file = tmp_path / "config.json"
    file.write_text(json.dumps(LLAMA, indent=2, ensure_ascii=False), encoding=encoding, newline=newline)
    for path in (file, str(file), tmp_path, str(tmp_path)):
        assert_is_llamas(rd.RopeTable.from_config(path))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not valid JSON: .* at the file's end"),
        (b"// mine\r\n{}", "is not valid JSON: .* at '// mine'"),
        (b'{\n"model_type": "llama"\n"head_dim": 64}', "is not valid JSON: .* line 3"),
        ('{"name": "modèle"}'.encode("cp1252"), "is not valid JSON: 'utf-8' codec"),
        (b"[]", "must hold a JSON object, got list"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ValueError, match=f"config.json {message}"):
        rd.RopeTable.from_config(tmp_path)


def test_a_key_that_a_file_gives_twice(tmp_path):
    file = tmp_path / "config.json"
    file.write_text('{"rope_scaling": {"type": "linear", "factor": 2}, ' + json.dumps(LLAMA)[1:])
    with pytest.raises(ValueError, match=r"config\.json gives rope_scaling more than once"):
        rd.RopeTable.from_config(tmp_path)
    file.write_text('{"rope_scaling": null, "hidden_size": 512, "dtype": "a", "dtype": "b", ' + json.dumps(LLAMA)[1:])
    assert_is_llamas(rd.RopeTable.from_config(tmp_path))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no config at .*config\.json"):
        rd.RopeTable.from_config(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"on the hub, pass transformers\.AutoConfig"):
        rd.RopeTable.from_config("someone/some-model")


def test_transformers_is_not_imported(monkeypatch):
    """Covers the call. tests/hf/test_lifecycle.py covers the import of the package."""
    for name in {"transformers", *(it for it in sys.modules if it.startswith("transformers."))}:
        monkeypatch.setitem(sys.modules, name, None)  # importing it now raises
    assert_is_llamas(rd.RopeTable.from_config(LLAMA))


def test_arguments_beat_the_config():
    table = rd.RopeTable.from_config(LLAMA, max_positions=1000, style="interleaved", device="cpu")
    assert_same_table(table, rd.RopeTable.build(64, 1000, theta=5e5, scaling=llama3(8.0), style="interleaved"))


def test_a_table_survives_construction_on_the_meta_device():
    with torch.device("meta"):
        table = rd.RopeTable.from_config(LLAMA)
    assert_is_llamas(table)


@pytest.mark.parametrize(
    ("name", "layer_type"),
    [
        *((name, None) for name in ("llama-3.1", "pythia", "redpajama", "gpt-j", "phi-4-mini", "minimax-m2")),
        *((name, None) for name in ("qwen2-vl-flat", "deepseek-v3", "hunyuan")),
        ("gemma-3-1b", "sliding_attention"),
        ("modernbert", "full_attention"),
        ("deepseek-v4", "compress"),
    ],
)
def test_an_unlisted_type_needs_only_a_style(name, layer_type):
    values, options = {"head_dim": 256} if "gemma" in name else {}, {"layer_type": layer_type, "max_positions": 9}
    listed = rd.RopeTable.from_config(values | CHECKPOINTS[name], **options)
    unlisted = values | CHECKPOINTS[name] | {"model_type": "unheard_of"}
    assert_same_table(rd.RopeTable.from_config(unlisted, style=listed.style, **options), listed)


def test_an_unlisted_mla_model_is_not_narrowed_twice():
    values = config("unheard_of", 512, 4, 9, head_dim=128, qk_rope_head_dim=64, partial_rotary_factor=0.5)
    assert rd.RopeTable.from_config(values, style="half").rotary_dim == 64


def test_a_config_with_one_table_gives_it_to_every_layer_type():
    assert_is_llamas(rd.RopeTable.from_config(LLAMA, **SLIDING))
    assert_is_llamas(rd.RopeTable.from_config(LLAMA | {"layer_types": ["full_attention"]}, **FULL))


def test_the_only_layer_type_that_rotates_need_not_be_named():
    nested = {"full_attention": llama3(8.0), "sliding_attention": None}
    assert_is_llamas(rd.RopeTable.from_config(LLAMA | {"rope_scaling": None, "rope_parameters": nested}))


# Each of these is a line of "Differences from transformers" in docs/models.md.
@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ({"model_type": "llama", "rope_parameters": {"rope_theta": 7e5}, "rope_scaling": LINEAR}, {}, LINEAR),
        ({"model_type": "gemma3_text", "rope_theta": 7e5, "rope_scaling": LINEAR}, FULL, LINEAR),
        ({"model_type": "olmo3", "rope_theta": 7e5, "rope_scaling": LINEAR}, SLIDING, None),
        ({"model_type": "modernbert", "global_rope_theta": 7e5, "local_rope_theta": None}, SLIDING, None),
        ({"model_type": "gpt_neox", "rope_theta": 7e5, "partial_rotary_factor": 1}, {}, None),
        (
            {"model_type": "olmo3", "rope_theta": 7e5}
            | {"rope_parameters": {"full_attention": {"type": "yarn", "factor": 4, "truncate": False}}},
            FULL,
            {"type": "yarn", "factor": 4, "truncate": False, TRAINED: 2048},
        ),
    ],
)
def test_keys_that_transformers_drops_are_honoured(values, options, expected):
    table = rd.RopeTable.from_config(values | {"head_dim": 64}, max_positions=9, **options)
    assert_same_table(table, rd.RopeTable.build(64, 9, theta=7e5, scaling=expected))


def test_an_unknown_key_is_refused_with_its_path():
    with pytest.raises(ValueError, match=r"config\.text_config\.rope_scaling\.gain is not a key of rope_type 'llama3'"):
        rd.RopeTable.from_config({"text_config": LLAMA | {"rope_scaling": llama3(8.0) | {"gain": 2}}})


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ({"model_type": "bert"}, ValueError, "config.model_type 'bert' is not a listed model type, .* pass style="),
        ({"model_type": "Qwen2"}, ValueError, "the nearest is 'qwen2'"),
        ({"model_type": None}, ValueError, "config.model_type is missing"),
        ({"model_type": ["llama"]}, TypeError, "config.model_type must be a string"),
        ({"model_type": {"name": "llama"}}, TypeError, "config.model_type must be a string"),
        ({"text_config": "llama"}, TypeError, "config.text_config must be a dict"),
        ({"text_config": {"head_dim": "64"}}, TypeError, "config.text_config.head_dim must be an int"),
        ({"head_dim": 63}, ValueError, "config.head_dim must be even"),
        ({"hidden_size": 4}, ValueError, "config.hidden_size // config.num_attention_heads must be even and positive"),
        ({"hidden_size": None}, ValueError, "config.hidden_size is needed, but is null"),
        ({"num_attention_heads": 0}, ValueError, "config.num_attention_heads must be at least 1"),
        ({"max_position_embeddings": None}, ValueError, "config.max_position_embeddings .* pass max_positions"),
        ({"max_position_embeddings": "4k"}, TypeError, "config.max_position_embeddings must be an int"),
        ({"max_position_embeddings": 2**30}, ValueError, "set max_positions"),
        ({"head_dim": 2**40}, ValueError, "config.head_dim is past the limit of 65536 rotated channels"),
        ({"rope_theta": "1e6"}, TypeError, "config.rope_theta must be a number"),
        ({"rope_theta": None}, ValueError, "config.rope_theta is needed, but is null"),
        ({"rope_scaling": {"rope_theta": None}}, ValueError, "config.rope_scaling.rope_theta is needed, but is null"),
        ({"rope_scaling": "yarn"}, TypeError, "config.rope_scaling must be a dict"),
        ({"rope_scaling": {"type": "YaRN"}}, ValueError, "config.rope_scaling.type must be .* got 'YaRN'"),
        ({"rope_scaling": {"type": "yarn"}}, ValueError, "config.rope_scaling.factor is needed"),
        ({"rope_scaling": None, "rope_parameters": {"type": "linear"}}, ValueError, "config.rope_parameters.factor"),
        ({TRAINED: 0.5}, TypeError, f"config.{TRAINED} must be an int"),
        ({"model_type": "gpt_neox", "rotary_pct": 25}, ValueError, "config.rotary_pct must be at most 1"),
        ({"model_type": "gpt_neox", "rotary_pct": 0}, ValueError, "config.rotary_pct, 0.0, leaves no pair"),
        ({"model_type": "gpt_neox", "rotary_emb_base": 0}, ValueError, "config.rotary_emb_base must be positive"),
        ({"model_type": "gptj", "rotary_dim": 7}, ValueError, "config.rotary_dim must be even"),
        ({"model_type": "gptj", "rotary_dim": 4096}, ValueError, "config.rotary_dim must be at most the head's 64"),
        ({"model_type": "youtu", "qk_rope_head_dim": None}, ValueError, "config.qk_rope_head_dim is needed"),
        ({"model_type": "youtu", "rope_interleave": "no"}, TypeError, "config.rope_interleave must be True or False"),
        ({"model_type": "falcon", "alibi": True}, ValueError, "config.alibi is true"),
        ({"model_type": "qwen2_vl"}, ValueError, "default for config.rope_scaling.mrope_section must add up to the 32"),
        (
            {"model_type": "ernie4_5_vl_moe", "rope_scaling": {"mrope_section": [12, 10, 10]}},
            ValueError,
            "config.rope_scaling.mrope_section must start with equal sections",
        ),
    ],
)
def test_a_malformed_config_names_its_key(values, error, message):
    with pytest.raises(error, match=message):
        rd.RopeTable.from_config(LLAMA | values)


@pytest.mark.parametrize(
    ("values", "options", "error", "message"),
    [
        (None, {}, TypeError, "config must be a config object, a dict or a path, got NoneType"),
        (torch.nn.Identity(), {}, TypeError, "a model's config, not the model"),
        (LLAMA, {"style": "neox"}, ValueError, "style must be 'half'"),
        (LLAMA, {"max_positions": 0}, ValueError, "max_positions must be at least 1"),
        (LLAMA, {"layer_type": 0}, TypeError, "layer_type must be a string"),
        (LLAMA | {"layer_types": ["full_attention"]}, SLIDING, ValueError, "layer_type must be 'full_attention'"),
        (LLAMA | {"layer_types": [1]}, FULL, TypeError, r"config.layer_types\[0\] must be a string"),
        ({"max_position_embeddings": 8}, {"style": "half"}, ValueError, "config.hidden_size is needed"),
        ({"model_type": "gemma3"}, {}, ValueError, "pass layer_type='full_attention' or 'sliding_attention'"),
        ({"model_type": "qwen2_vl", "head_dim": 64}, {}, ValueError, "default for config.rope_parameters.mrope_sec"),
        (GEMMA4, {}, ValueError, "pass layer_type='full_attention' or 'sliding_attention'"),
        ({"model_type": "deepseek_v4"}, FULL, ValueError, "layer_type must be 'main' or 'compress'"),
        (
            GEMMA4 | {"rope_parameters": {"full_attention": None, "sliding_attention": {}}},
            FULL,
            ValueError,
            "config.rope_parameters.full_attention is null: these layers do not rotate",
        ),
        (
            GEMMA4 | {"rope_parameters": {"full_attention": {"rope_type": "linear"}}},
            FULL,
            ValueError,
            "config.rope_parameters.full_attention.factor is needed",
        ),
        (GEMMA4 | {"global_head_dim": 7}, FULL, ValueError, "config.global_head_dim must be even"),
        (GEMMA4 | {"per_layer_config": {"1": {"head_dim": 8}}}, FULL, ValueError, "different values of head_dim"),
        (GEMMA4 | {"per_layer_config": {"last": {}}}, FULL, ValueError, "per_layer_config must be keyed by layer"),
        (
            LLAMA | {"num_hidden_layers": 2, "per_layer_config": {"1": {"head_dim": 8}}},
            {},
            ValueError,
            "config.per_layer_config gives layers different values of head_dim; pass layer_type",
        ),
    ],
)
def test_bad_arguments_and_layer_types(values, options, error, message):
    with pytest.raises(error, match=message):
        rd.RopeTable.from_config(values, **options)


def test_the_manual_lists_each_model_under_its_style():
    page = (ROOT / "docs/known-models.md").read_text(encoding="utf-8")
    rows = re.findall(r'^### Style `"(\w+)"`$([^#]*)', page, re.M)
    listed = {name: style for style, names in rows for name in re.findall(r"`([\w-]+)`", names)}
    assert listed == {name: model.style for name, model in MODELS.items()}
