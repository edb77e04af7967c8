"""`RotaryEmbedding`'s frequencies outlast whatever is done to the module, and follow a caller who changes them."""

import copy
import pickle

import pytest
import torch

from rope_dispatch.compat.flash_attn import RotaryEmbedding, apply_rotary_emb_qkv_

from ..compiled.conftest import _fresh_compiler  # noqa: F401
from ..compiled.helpers import compiled, on_cpu_and_gpu

DIM, FIRST = 16, 500
DEFAULT = 10000.0 ** (torch.arange(0, DIM, 2) / -DIM)
OWN = DEFAULT / 3


def assert_turns_by(module, frequencies, device="cpu"):
    qkv, angles = torch.randn(1, 2, 3, 1, DIM, device=device), torch.outer(torch.arange(FIRST + 2.0), frequencies)
    expected = apply_rotary_emb_qkv_(
        qkv.clone(), angles.cos().to(device), angles.sin().to(device), seqlen_offsets=FIRST
    )
    # Devices may differ by an ulp in a frequency, and so by FIRST of them in an angle.
    torch.testing.assert_close(module(qkv, seqlen_offset=FIRST), expected, rtol=0, atol=8 * FIRST * 2.0**-23)


@pytest.fixture
def empty_is_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def on_meta(**options):
    with torch.device("meta"):
        return RotaryEmbedding(DIM, **options)


def as_stored_by_version_2(module, inv_freq):
    """That release had a buffer in any dtype and on any device, and kept its table without saying what from."""
    del module._kept_from
    module.register_buffer("inv_freq", inv_freq, persistent=False)
    module._kept = torch.ones(2, FIRST + 2, DIM // 2)
    return pickle.loads(pickle.dumps(module))


def cast_behind_its_back(module):
    module.inv_freq.data = module.inv_freq.bfloat16()
    return module


MAKERS = {
    "meta context": on_meta,
    "meta device": lambda: RotaryEmbedding(DIM, device="meta"),
    "real": lambda: RotaryEmbedding(DIM),
    "moved to meta": lambda: RotaryEmbedding(DIM).to("meta"),
    "cast on meta": lambda: on_meta().bfloat16(),
    "copied on meta": lambda: pickle.loads(pickle.dumps(copy.deepcopy(on_meta()))),
    "cast and back": lambda: RotaryEmbedding(DIM).half().float(),
    "cast by FSDP": lambda: cast_behind_its_back(RotaryEmbedding(DIM)),
    "stored": lambda: as_stored_by_version_2(RotaryEmbedding(DIM), DEFAULT.half()),
    "stored on meta": lambda: as_stored_by_version_2(RotaryEmbedding(DIM), DEFAULT.to("meta")),
}


@pytest.mark.parametrize("maker", MAKERS)
def test_the_default_frequencies(target, maker, empty_is_nan):
    assert_turns_by(MAKERS[maker](), DEFAULT, target.device)
    module = torch.nn.Sequential(MAKERS[maker]()).to_empty(device=target.device)[0]
    assert module.inv_freq.device.type == torch.device(target.device).type
    assert_turns_by(module, DEFAULT, target.device)
    assert not module.state_dict()


OVERWRITES = {
    "assigned": lambda module: setattr(module, "inv_freq", OWN.clone()),
    "in float64": lambda module: setattr(module, "inv_freq", OWN.double()),
    "registered": lambda module: module.register_buffer("inv_freq", OWN.clone(), persistent=False),
    "in place": lambda module: module.inv_freq.copy_(OWN),
    "data": lambda module: setattr(module.inv_freq, "data", OWN.clone()),
}


@pytest.mark.parametrize("overwrite", OVERWRITES)
@pytest.mark.parametrize("maker", ["real", "meta context"])
def test_overwritten_frequencies_are_followed(target, maker, overwrite, empty_is_nan):
    module = MAKERS[maker]()
    assert_turns_by(module, DEFAULT, target.device)
    OVERWRITES[overwrite](module)
    assert_turns_by(copy.deepcopy(module), OWN, target.device)
    assert_turns_by(module, OWN, target.device)
    assert_turns_by(module.bfloat16().to_empty(device=target.device), OWN, target.device)


def test_a_callers_own_frequencies_on_meta_are_nan_until_filled_in():
    module = on_meta()
    module.inv_freq = OWN.to("meta")
    assert module.to_empty(device="cpu").inv_freq.isnan().all()
    module.inv_freq.copy_(OWN)
    assert_turns_by(module, OWN)


@on_cpu_and_gpu[0]
@on_cpu_and_gpu[1]
def test_compiled(target):
    module = on_meta().to_empty(device=target.device)
    fast = compiled(module, "aot_eager", dynamic=False)
    for function in (fast, module, fast):
        assert_turns_by(function, DEFAULT, target.device)
    module.inv_freq = OWN.to(target.device)
    assert_turns_by(fast, OWN, target.device)


@pytest.mark.slow
@pytest.mark.parametrize("device", [None, "cpu"])
def test_from_pretrained(tmp_path, device, empty_is_nan):
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PreTrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.projection, self.rotary = torch.nn.Linear(2, 2), RotaryEmbedding(DIM, device=device)
            self.post_init()

    Model(transformers.PreTrainedConfig()).save_pretrained(tmp_path)
    assert_turns_by(Model.from_pretrained(tmp_path, dtype=torch.bfloat16).rotary, DEFAULT)
