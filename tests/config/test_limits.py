"""A config or a table past a limit is refused at once, and a large ordinary one is read."""

import functools
import json
import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import rope_dispatch as rd
from rope_dispatch._config import limits

from ..support.processes import run_python
from ..support.tables import assert_same_table
from .checkpoint_configs import config

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

LLAMA = config("llama", 512, 8, 8, rope_theta=5e5)


def nested(wrap, depth):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), {})


class Endless:
    model_type = "endless"

    @property
    def text_config(self):
        return Endless()


PAST_A_LIMIT = {
    "dicts": (lambda: {"extra": nested(lambda inner: {"a": inner}, 2000)}, "64 levels"),
    "lists": (lambda: {"extra": nested(lambda inner: [inner], 2000)}, "64 levels"),
    "objects": (lambda: {"text_config": Endless()}, "64 levels"),
    "shared dicts": (lambda: {"extra": nested(lambda inner: {"a": inner, "b": inner}, 50)}, "limit"),
    "shared lists": (lambda: {"extra": nested(lambda inner: [inner] * 1000, 10)}, "keys and list items"),
    "shared strings": (lambda: {"extra": ["a" * 2**20] * 1000}, "characters"),
    "range": (lambda: {"no_rope_layers": range(10**12)}, "keys and list items"),
    "array": (lambda: {"rope_theta": np.broadcast_to(1.0, (10**6, 10**6))}, "keys and list items"),
    "tensor": (lambda: {"rope_theta": torch.empty(10**10, 0)}, "keys and list items"),
    "key": (lambda: {"a_" * 10**6: 1}, "256 characters"),
    "string": (lambda: {"model_type": "a" * 10**7}, "characters"),
    "int": (lambda: {"rope_ratio": 1 << 10**7}, "1000 digits"),
    "length": (lambda: {"max_position_embeddings": 10**400}, r"at most 2\^53"),
    "head": (lambda: {"head_dim": 20_000_000}, "config.head_dim is past the limit of 65536"),
    "fraction": (lambda: {"model_type": "phi", "hidden_size": 2**30}, "65536 rotated channels"),
    "latent": (lambda: {"model_type": "deepseek_v3", "qk_rope_head_dim": 2**25}, "65536 rotated channels"),
    "layers": (lambda: {"num_hidden_layers": 10**12, "per_layer_config": {"1": {"head_dim": 8}}}, "16384 layers"),
    "scaled layers": (
        lambda: {"num_hidden_layers": 10**12, "rope_scaling_layers": [0], "rope_scaling": {"type": "linear"}},
        "16384 layers",
    ),
    "axes": (lambda: {"_class_name": "FluxTransformer2DModel", "axes_dims_rope": [2] * 17}, "1 to 16"),
    "axis": (lambda: {"_class_name": "FluxTransformer2DModel", "axes_dims_rope": [2, 10**9]}, "65536 rotated"),
    "split": (lambda: {"_class_name": "WanModel", "dim": 2**40}, "65536 rotated"),
}


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_config_past_a_limit(name, stored):
    keys, message = PAST_A_LIMIT[name]
    with pytest.raises(ValueError, match=message):
        rd.RopeTable.from_config(LLAMA | keys(), stored=stored)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rd.RopeTable.build(20_000_000, 1, stored=False), "rotary_dim is past the limit"),
        (lambda: rd.RopeTable.build(8, 10**400), r"max_positions must be at most 2\^53"),
        (lambda: rd.RopeTable.build(8, 8, axes=torch.zeros(1, dtype=torch.int64).expand(10**12)), "each of the 4"),
        (lambda: rd.RopeTable.build(8, 8, scaling={"mrope_section": range(10**12)}), "scaling is past the limit"),
        (lambda: rd.RopeTable.build(8, 8, scaling=nested(lambda inner: {"a": inner}, 2000)), "64 levels"),
        (lambda: rd.RopeTable.axial(range(0, 10**12, 2), 8), "16 axes"),
        (lambda: rd.RopeTable.axial([2, 20_000_000], 1, stored=False), "widths is past the limit"),
        (lambda: rd.RopeTable.from_frequencies(torch.ones(1).expand(10**12)), "frequencies is past the limit"),
    ],
)
def test_arguments_past_a_limit(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a":' * 100_000 + "1" + "}" * 100_000, "64 levels"),
        ('{"a":' + "[" * 100 + "]" * 100 + "}", "64 levels"),
        ('{"head_dim": ' + "1" * 10**6 + "}", "1000 digits"),
        ('{"a": [' + "{}," * 2**20 + "{}]}", "values"),
    ],
    ids=["deep", "lists", "int", "values"],
)
def test_a_file_past_a_limit(tmp_path, content, message):
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(ValueError, match=f"past the limit of .*{message}"):
        rd.RopeTable.from_config(tmp_path)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs pipes, devices and sparse files")
def test_a_path_that_is_no_config(tmp_path):
    os.mkfifo(tmp_path / "config.json")
    for path in (tmp_path, "/dev/zero"):
        with pytest.raises(ValueError, match="is not a regular file"):
            rd.RopeTable.from_config(path)
    with (tmp_path / "model.safetensors").open("wb") as weights:
        weights.truncate(5 * 10**9)
    with pytest.raises(ValueError, match=r"model\.safetensors is past the limit .* pass the model's config\.json"):
        rd.RopeTable.from_config(tmp_path / "model.safetensors")


def test_references_back_to_a_config_are_dropped():
    values = LLAMA | {"parts": []}
    values["parts"] += [values, values["parts"], SimpleNamespace(parent=values)]
    assert_same_table(rd.RopeTable.from_config(values), rd.RopeTable.build(64, 8, theta=5e5))


def test_tables_of_labels_and_modules_do_not_count(tmp_path):
    labels = {f"model.layers.{index}.rope": index for index in range(limits.MAX_VALUES + 1)}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"label2id": labels, "quantization_config": labels}))
    assert_same_table(rd.RopeTable.from_config(tmp_path), rd.RopeTable.build(64, 8, theta=5e5))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.ci
def test_the_costliest_configs_below_the_limits_fit_10_seconds_and_1_gb():
    program = """
        import time

        sizes = {"hidden_size": 512, "num_attention_heads": 8, "max_position_embeddings": 8, "vocab_size": 8}
        layers = {"num_hidden_layers": 2**14, "per_layer_config": {str(n): {"head_dim": 64} for n in range(2**14)}}
        for keys in (
            {f"key_{n}": 1 for n in range(2**17)} | layers,
            {f"{'a_' * 120}{n}": 1 for n in range(2**14)},
            {"head_dim": 2**16},
        ):
            start = time.process_time()
            rd.RopeTable.from_config(sizes | keys, style="half", stored=False)
            print(time.process_time() - start)
        print(next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line))
    """
    *seconds, peak_kib = map(float, run_python(program).stdout.split())
    assert max(seconds) < 10
    assert peak_kib < 10**6
