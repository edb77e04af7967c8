"""Compares a table with what transformers' own rotary module and apply function compute for a config."""

import copy
import importlib
import inspect
import re

import pytest
import torch
from transformers import CONFIG_MAPPING

import rope_dispatch as rd
from scripts.generate_model_defaults import OUTSIDE_TRANSFORMERS

# transformers' frequencies are fp32 powers, good to 1e-6, and YaRN's fp32 ramp adds up to factor * 2^-24.
FREQUENCY_ERROR = 1e-5
_FAR = 37


def transformers_has(model_type):
    return OUTSIDE_TRANSFORMERS.get(model_type, model_type) in CONFIG_MAPPING


def load_config(values):
    name = OUTSIDE_TRANSFORMERS.get(values["model_type"], values["model_type"])
    return CONFIG_MAPPING[name].from_dict(copy.deepcopy(values) | {"model_type": name})


def layer_types_of(config):
    text = config.get_text_config()
    parameters = getattr(text, "rope_parameters", None) or {}
    return [name for name, value in parameters.items() if isinstance(value, dict)] or [None]


def modeling_module(config):
    return importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))


def text_class(config, suffix):
    classes = vars(modeling_module(config)).items()
    names = {name: it for name, it in classes if re.search(suffix + "$", name) and not re.search("Vision|Audio", name)}
    return names[min(names, key=lambda name: ("ThinkerText" not in name, len(name)))]  # Qwen-Omni has several


def _with_a_layer_of(config, layer_type):
    """Some rotary modules build tables only for the types that the model's layers have."""
    config = copy.deepcopy(config)
    config.layer_types[0] = layer_type
    return config


def _embed(config, positions, layer_type):
    if config.model_type in ("gptj", "codegen"):
        table = modeling_module(config).create_sinusoidal_positions(int(positions.max()) + 1, config.rotary_dim)
        return table[positions].chunk(2, dim=-1)
    if layer_type and layer_type not in (getattr(config, "layer_types", None) or [layer_type]):
        config = _with_a_layer_of(config, layer_type)
    rotary = text_class(config, "RotaryEmbedding")(config)
    return rotary(torch.empty(0), positions, *([layer_type] if layer_type else []))


def _apply(config, x, angles):
    """Rotates `x`, [batch, head, sequence, channel], through the function that the model's attention calls."""
    module, bshd = modeling_module(config), x.transpose(1, 2)
    if config.model_type in ("gptj", "codegen"):
        return module.apply_rotary_pos_emb(bshd, *angles).transpose(1, 2)
    if config.model_type == "llama4_text":
        return module.apply_rotary_emb(bshd, bshd, angles)[0].transpose(1, 2)
    if config.model_type == "deepseek_v2":
        return module.apply_rotary_emb(x, x, angles)[0]
    if hasattr(module, "apply_rotary_pos_emb_interleave") and getattr(config, "rope_interleave", True):
        return module.apply_rotary_pos_emb_interleave(x, x, *angles)[0]
    if "x" in inspect.signature(module.apply_rotary_pos_emb).parameters:
        return module.apply_rotary_pos_emb(x, *angles)
    return module.apply_rotary_pos_emb(x, x, *angles)[0]


def _has_axes(config):
    if config.model_type in ("gptj", "codegen"):
        return False
    return hasattr(text_class(config, "RotaryEmbedding")(config), "mrope_section")


def _rotate_with_table(table, x, positions):
    """`positions` is [axis, sequence]. Each pair's row is gathered here, so that only the table is under test."""
    rows = positions[list(table.axes or [0] * (table.rotary_dim // 2))].T
    gathered = rd.RopeTable(table.cos.gather(0, rows), table.sin.gather(0, rows), style=table.style)
    return rd.rotary_embedding(x, None, gathered, layout="bhsd")[0]


def _probes(width):
    """Four heads that together hold each channel once, with a weight of its own.

    In no style does one head hold both channels of a pair, so each output is one entry of the rotation matrix.
    """
    channels = torch.arange(width)
    heads = channels % 2 + 2 * (channels >= width // 2)
    return (heads == torch.arange(4)[:, None]) * (1 + channels / (8 * width))


def assert_rotates_alike(table, config, layer_type=None):
    """Compares whole rotation matrices. At position 1 their entries are each frequency's cos and sin, amplified."""
    config = config.get_text_config()
    assert (table.axes is not None) == _has_axes(config)
    # One step along each axis, a far position, and the last one, from which transformers takes the length.
    last = table.max_positions - 1
    positions = torch.tensor([[1, 0, 0, _FAR, last], [0, 1, 0, _FAR - 9, last], [0, 0, 1, _FAR - 20, last]])
    probes = _probes(table.rotary_dim)[None, :, None].repeat(1, 1, positions.shape[1], 1)
    angles = _embed(config, positions[:, None] if table.axes else positions[:1], layer_type)
    ours, theirs = _rotate_with_table(table, probes, positions), _apply(config, probes, angles)
    torch.testing.assert_close(ours[:, :, :3], theirs[:, :, :3], rtol=FREQUENCY_ERROR, atol=0)
    torch.testing.assert_close(ours[:, :, 3], theirs[:, :, 3], rtol=0, atol=FREQUENCY_ERROR)
    assert table.attention_factor == pytest.approx((theirs[0, 0, 0].norm() / probes[0, 0, 0].norm()).item(), rel=1e-6)


def softmax_scale_factor(config):
    config = config.get_text_config()
    with torch.device("meta"):
        attention = text_class(config, "(Attention|MLA)")(config, 0)
    return attention.scaling * (getattr(attention, "qk_head_dim", None) or attention.head_dim) ** 0.5
