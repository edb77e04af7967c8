"""`RopeTable.build(scaling=...)`."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch

import rope_dispatch as rd

from ..support.tables import assert_same_table
from .checkpoint_configs import CHECKPOINTS, TRAINED, config, deepseek_yarn, llama3, long_and_short
from .transformers_rotation import assert_rotates_alike, load_config

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

YARN = {"rope_type": "yarn", "factor": 8.0, TRAINED: 1024}
LONGROPE = {"rope_type": "longrope", TRAINED: 1024, "max_position_embeddings": 8192, **long_and_short(32)}
SCALINGS = {
    "default": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 2.5},
    "llama3": llama3(8.0) | {TRAINED: 1024},
    "llama3 as a step": llama3(8.0, high=1.0) | {TRAINED: 1024},
    "yarn": YARN,
    "yarn with betas": YARN | {"beta_fast": 16.0, "beta_slow": 2.0},
    "yarn with null betas": YARN | {"beta_fast": None, "beta_slow": None},
    "yarn untruncated": YARN | {"truncate": False},
    "yarn with an empty ramp": YARN | {"truncate": False, "beta_fast": 4.0, "beta_slow": 4.0},
    "yarn with a ramp past both ends": YARN | {"beta_fast": 1000.0, "beta_slow": 1e-9},
    "yarn with attention_factor": YARN | {"attention_factor": 0.9, "mscale": 1.0, "mscale_all_dim": 0.5},
    "yarn with both mscales": YARN | {"mscale": 1.0, "mscale_all_dim": 0.707},
    "yarn with mscale": YARN | {"mscale": 0.707},
    "yarn with mscale_all_dim": YARN | {"mscale": 0, "mscale_all_dim": 0.707},
    "yarn with a null factor": YARN | {"factor": None, "max_position_embeddings": 8192},
    "yarn that shrinks": YARN | {"factor": 0.5},
    "longrope": LONGROPE,
    "longrope with factor": LONGROPE | {"factor": 4.0},
    "longrope with attention_factor": LONGROPE | {"attention_factor": 1.5},
    "proportional": {"rope_type": "proportional", "partial_rotary_factor": 0.3},
    "proportional with factor": {"rope_type": "proportional", "partial_rotary_factor": 0.5, "factor": 4.0},
}


@pytest.mark.parametrize("name", SCALINGS)
def test_each_scaling_matches_transformers(name):
    scaling = SCALINGS[name] | {"rope_theta": 5e4}
    untouched = copy.deepcopy(scaling)
    table = rd.RopeTable.build(64, 8192, scaling=scaling)
    assert_rotates_alike(table, load_config(config("llama", 512, 8, 8192, rope_parameters=scaling)))
    assert scaling == untouched


@pytest.mark.parametrize("max_positions", [100, 1024, 1025, 9000])
@pytest.mark.parametrize("scaling", [{"rope_type": "dynamic", "factor": 3.0}, LONGROPE | {"factor": 8.0}])
def test_max_positions_stands_for_the_sequence_length(scaling, max_positions):
    table = rd.RopeTable.build(64, max_positions, scaling=scaling | {TRAINED: 1024})
    assert_rotates_alike(table, load_config(config("llama", 512, 8, 1024, rope_parameters=scaling)))


@pytest.mark.parametrize("max_positions", [100, 1024, 2048])
def test_longropes_amplitude_follows_the_models_length_and_not_the_tables(max_positions):
    assert rd.RopeTable.build(64, max_positions, scaling=LONGROPE).attention_factor == pytest.approx(math.sqrt(1.3))


def test_alpha_raises_theta_whatever_the_length():
    table = rd.RopeTable.build(64, 500, scaling={"type": "dynamic", "alpha": 1000})
    expected = rd.RopeTable.build(64, 500, theta=1e4 * 1000 ** (64 / 62))
    torch.testing.assert_close(table.sin, expected.sin, rtol=0, atol=2**-24)


def test_dynamic_scaling_leaves_a_single_pair_alone():
    table = rd.RopeTable.build(2, 50, scaling={"type": "dynamic", "factor": 2, TRAINED: 10})
    assert_same_table(table, rd.RopeTable.build(2, 50))


def test_a_scaled_table_is_float64_rounded_once():
    scaling = {"type": "su", TRAINED: 1024, "attention_factor": 1.3, **long_and_short(3)}
    table = rd.RopeTable.build(6, 2**20, scaling=scaling)
    angles = np.outer(np.arange(2**20), 1e4 ** -(np.arange(3) / 3) / scaling["long_factor"])
    for plane, exact in ((table.cos, np.cos(angles)), (table.sin, np.sin(angles))):
        assert abs(plane.numpy() - 1.3 * exact).max() <= 2**-24 + 1e-9


def test_deepseek_yarn_moves_its_gain_to_the_softmax():
    table = rd.RopeTable.build(64, 8, scaling=deepseek_yarn(1.0))
    assert (table.attention_factor, table.softmax_scale_factor) == (1, pytest.approx((1 + 0.1 * math.log(40)) ** 2))
    assert rd.RopeTable.build(64, 8, scaling=YARN).softmax_scale_factor == 1


@pytest.mark.parametrize(
    "arguments",
    [
        {"theta": 500, "scaling": {}},
        {"scaling": {"rope_theta": 500}},
        {"theta": 500.0, "scaling": {"rope_theta": 500}},
        {"theta": 500, "scaling": {"rope_theta": None, "rope_type": None}},
        {"theta": 500, "scaling": {"partial_rotary_factor": 0.5}},
    ],
)
def test_theta_comes_from_either_argument(arguments):
    assert_same_table(rd.RopeTable.build(8, 30, **arguments), rd.RopeTable.build(8, 30, theta=500))


@pytest.mark.parametrize("name", ["qwen2-vl-flat", "qwen2.5-vl-yarn", "qwen3-vl"])
def test_mrope_section_gives_transformers_axes(name):
    loaded = load_config(CHECKPOINTS[name])
    assert_rotates_alike(rd.RopeTable.build(128, 64, scaling=loaded.text_config.rope_parameters), loaded)


def test_the_two_forms_of_mrope():
    scaling = {"mrope_section": [4, 2, 1]}
    assert rd.RopeTable.build(14, 4, scaling=scaling).axes == (0, 0, 0, 0, 1, 1, 2)
    assert rd.RopeTable.build(14, 4, scaling=scaling, axes=[0, 0, 0, 0, 1, 1, 2]).axes == (0, 0, 0, 0, 1, 1, 2)
    assert rd.RopeTable.build(14, 4, scaling=scaling | {"mrope_interleaved": True}).axes == (0, 1, 2, 0, 1, 0, 0)


def test_interleaved_sections_that_do_not_add_up_warn():
    with pytest.warns(RuntimeWarning, match=r"scaling.mrope_section must add up to the 4 rotated pairs") as caught:
        table = rd.RopeTable.build(8, 4, scaling={"mrope_section": [16, 8, 8], "mrope_interleaved": True})
    assert [warning.filename for warning in caught] == [__file__]
    assert table.axes == (0, 1, 2, 0)


@pytest.mark.parametrize(
    "idle", [{"factor": 1.0}, {"type": "none"}, {"beta_fast": 32, "mscale": 1}, {"mrope_interleaved": False, "xpos": 0}]
)
def test_keys_that_scale_nothing_are_accepted(idle):
    assert_same_table(rd.RopeTable.build(64, 8, scaling=idle), rd.RopeTable.build(64, 8))


@pytest.mark.parametrize("context", [torch.device("meta"), torch.inference_mode(), torch.autocast("cpu")])
def test_a_scaled_table_ignores_its_context_and_pickles(context):
    for scaling in (deepseek_yarn(0.7), LONGROPE):
        with context:
            table = rd.RopeTable.build(64, 2000, scaling=scaling)
        assert not table.cos.is_inference()
        assert_same_table(pickle.loads(pickle.dumps(table)), rd.RopeTable.build(64, 2000, scaling=scaling))


@pytest.mark.parametrize(
    ("scaling", "error", "message"),
    [
        ("yarn", TypeError, "scaling must be a dict, got str"),
        ({"rope_type": "ntk"}, ValueError, "scaling.rope_type must be 'default', .* got 'ntk'"),
        ({"factor": 4}, ValueError, "scaling.factor is not a key .* {'rope_type': 'linear', 'factor': 4}"),
        ({"rope_type": "default", "factor": 4}, ValueError, "scaling.factor is not a key of rope_type 'default'"),
        ({"alpha": 1000}, ValueError, "scaling.alpha is not a key of rope_type 'default'"),
        (YARN | {"beta_fsat": 8}, ValueError, "scaling.beta_fsat is not a key of rope_type 'yarn'; .* beta_fast"),
        (YARN | {"attn_factor": 0.88}, ValueError, "scaling.attn_factor .* state the gain as attention_factor"),
        ({"type": "linear", "factor": 2, "attention_factor": 1.2}, ValueError, "scaling.attention_factor is not a"),
        ({"mrope_interleaved": True}, ValueError, "scaling.mrope_interleaved needs scaling.mrope_section"),
        ({"type": 3}, TypeError, "scaling.type must be a string"),
        ({"full_attention": YARN}, ValueError, "one layer type, such as its full_attention"),
        ({"rope_theta": -1}, ValueError, "scaling.rope_theta must be positive"),
        ({"rope_theta": 10**400}, ValueError, "scaling.rope_theta must be positive and finite"),
        ({"type": "linear"}, ValueError, "scaling.factor is needed, but is missing"),
        ({"type": "linear", "factor": None}, ValueError, "scaling.factor is needed, but is null"),
        ({"type": "linear", "factor": "2"}, TypeError, "scaling.factor must be a number, got str"),
        ({"type": "linear", "factor": True}, TypeError, "scaling.factor must be a number, got bool"),
        ({"type": "linear", "factor": 0}, ValueError, "scaling.factor must be positive"),
        ({"type": "linear", "factor": math.nan}, ValueError, "scaling.factor must be positive"),
        ({"type": "linear", "factor": 1e-320}, ValueError, "a factor in scaling is too small"),
        ({"type": "dynamic", "factor": 2}, ValueError, f"scaling.{TRAINED} is needed"),
        ({"type": "dynamic", "alpha": -1}, ValueError, "scaling.alpha must be zero or positive"),
        ({"type": "yarn", "factor": 2}, ValueError, f"scaling.{TRAINED} is needed"),
        ({"type": "yarn", TRAINED: 8}, ValueError, "scaling.factor is needed"),
        (YARN | {TRAINED: 0}, ValueError, f"scaling.{TRAINED} must be at least 1"),
        (YARN | {"truncate": "false"}, TypeError, "scaling.truncate must be True or False"),
        (YARN | {"beta_fast": 1, "beta_slow": 32}, ValueError, "scaling.beta_fast must be at least beta_slow"),
        (YARN | {"rope_theta": 1}, ValueError, "rope_theta above 1"),
        (llama3(8, high=0.5), ValueError, "scaling.high_freq_factor must be at least low_freq_factor"),
        (llama3(8, high=None), ValueError, "scaling.high_freq_factor is needed"),
        (LONGROPE | {"max_position_embeddings": None}, ValueError, "scaling.factor has no value; state it, or the"),
        (YARN | {"factor": None}, ValueError, "scaling.factor has no value; .* the model's max_position_embeddings"),
        (LONGROPE | {TRAINED: None}, ValueError, f"scaling.{TRAINED} is needed"),
        (LONGROPE | {"long_factor": [1] * 64}, ValueError, "scaling.long_factor .* 32 pairs, got 64"),
        (LONGROPE | {"short_factor": 1}, TypeError, "scaling.short_factor must be a list"),
        (LONGROPE | {"short_factor": [1, 0]}, ValueError, r"scaling.short_factor\[1\] must be positive"),
        ({"type": "proportional", "partial_rotary_factor": 25}, ValueError, "partial_rotary_factor must be at most 1"),
        ({"mrope_section": [16, 24, 24]}, ValueError, "scaling.mrope_section must add up to the 32 rotated pairs"),
        ({"mrope_section": [16, 16]}, ValueError, "scaling.mrope_section must have 3 entries"),
        ({"mrope_section": [34, -1, -1]}, ValueError, r"scaling.mrope_section\[1\] must be at least 0"),
        ({"type": "mrope"}, ValueError, "scaling.mrope_section is needed"),
        ({"xdrope_section": [8, 8, 8, 8]}, ValueError, "scaling.xdrope_section is not supported"),
    ],
)
def test_a_bad_scaling_names_its_key(scaling, error, message):
    with pytest.raises(error, match=message):
        rd.RopeTable.build(64, 16, scaling=scaling)


def test_arguments_that_contradict_the_scaling_raise():
    with pytest.raises(ValueError, match=r"theta is 10000.0, but scaling.rope_theta is 500.0"):
        rd.RopeTable.build(8, 4, theta=1e4, scaling={"rope_theta": 500})
    with pytest.raises(ValueError, match=r"axes differs from the axes of scaling.mrope_section"):
        rd.RopeTable.build(8, 4, axes=[0, 1, 2, 0], scaling={"mrope_section": [2, 1, 1]})
