"""What users stored with version 2 opens, whole. `make_v2.py` wrote the files."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
import torch.utils._python_dispatch

import rope_dispatch as rd
from rope_dispatch.hf import _pickles

from . import fused_models
from .make_v2 import appended, attributes_of, contents, rotated
from .models import RotaryEmbedding

FOLDER = Path(__file__).parent / "v2"


def load(name, weights_only=False):
    with torch.serialization.safe_globals([rd.RopeTable]):
        return torch.load(FOLDER / f"{name}.pt", weights_only=weights_only)


@pytest.fixture(scope="module")
def expected():
    return load("expected", weights_only=True)


def saved_again(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("kind", ["tables", "norms", "caches"])
def test_attributes(expected, kind):
    for values in (load(kind), load(kind, weights_only=True), saved_again(load(kind)), copy.deepcopy(load(kind))):
        assert {name: attributes_of(value) for name, value in values.items()} == expected[kind]


def test_tables_and_norms_rotate_as_they_did(expected):
    for tables in (load("tables"), pickle.loads((FOLDER / "tables.pickle").read_bytes())):
        torch.testing.assert_close({name: rotated(table) for name, table in tables.items()}, expected["rotated"])
    normed = {name: rotated(tables["scaled"], norm) for name, norm in load("norms").items()}
    torch.testing.assert_close(normed, expected["normed"])


def test_caches_hold_their_tokens_and_take_more(expected):
    caches = load("caches")
    torch.testing.assert_close({name: contents(cache) for name, cache in caches.items()}, expected["contents"])
    torch.testing.assert_close({name: appended(cache, seed=2) for name, cache in caches.items()}, expected["appended"])


def test_caches_with_dynamic_scales():
    """Commit 42fef43 wrote these. Each holds ones in slot 1: DeepSeek's packed rows, and NVFP4 keys alone."""
    packed, nvfp4 = load("dynamic_scales", weights_only=True)
    assert packed.latent.untyped_storage() is packed.rope.untyped_storage()
    assert (packed.scale.min_scale, packed.scale.power_of_two) == (1e-4, True)
    assert nvfp4.k_scale.global_scale == torch.tensor(1 / 3)
    *results, no_values = *packed.gather(torch.tensor([1])), *nvfp4.gather(torch.tensor([1]))
    assert [result.unique().tolist() for result in results] == [[1]] * 3 and no_values is None


def test_learned_angles(expected):
    model = load("learned")
    torch.testing.assert_close(model(expected["hidden_states"]), expected["learned"])
    assert model.table.cos is model.cos

    fresh = fused_models.LearnedAngles()
    del fresh.sole_owner  # version 2 left its angles out of the checkpoint
    fresh.load_state_dict(load("learned_state", weights_only=True))
    assert torch.equal(fresh.table.cos, model.cos) and torch.equal(fresh.table.sin, model.sin)


def calls_of_our_op(run):
    """The result, and for each call of `apply_cos_sin` whether it has a norm."""
    calls = []

    class Spy(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.rope_dispatch.apply_cos_sin.default:
                calls.append(any(isinstance(argument, float) for argument in args))
            return op(*args, **(kwargs or {}))

    with Spy():
        return run(), calls


def test_patched_models_are_still_patched(expected):
    for models in (load("patched_models"), saved_again(load("patched_models"))):
        assert models.keys() == expected["models"].keys()
        for name, model in models.items():
            output, calls = calls_of_our_op(lambda model=model: model(expected["hidden_states"]))
            torch.testing.assert_close(output, expected["models"][name])
            assert calls == ["own_norms" not in name], name
            rd.hf.patch(model).undo()
            assert calls_of_our_op(lambda model=model: model(expected["hidden_states"]))[1] == []


def test_a_rotary_module_that_was_stored_in_a_subclass():
    class Maker:
        def __reduce__(self):
            return _pickles.load_rotary, (rotary,)

    rotary = RotaryEmbedding()
    stored = pickle.dumps(Maker(), 2).replace(b"_old_pickles", b"_pickles")
    assert type(pickle.loads(stored)()) is RotaryEmbedding


def test_a_patched_diffusers_model(expected):
    model, (inputs, sample) = load("patched_flux"), expected["flux"]
    output, calls = calls_of_our_op(lambda: model(**inputs).sample)
    torch.testing.assert_close(output, sample)
    assert calls and all(calls)


def test_an_exported_program(expected):
    program = torch.export.load(FOLDER / "step.pt2")
    torch.testing.assert_close(program.module()(*load("step_inputs")), expected["step"])
    assert [type(value) for value in program.example_inputs[0][2:]] == [rd.KVCache, rd.KVCache, rd.HeadNorm]


@pytest.mark.parametrize(
    ("module", "adapter"),
    [
        ("_flashinfer_formats", rd.compat.flashinfer.nvfp4_quantize_append_paged_kv_cache_with_slot_mapping),
        ("_flashinfer_fp8", rd.compat.flashinfer.rope_quantize_fp8),
        ("_flashinfer_page", rd.compat.flashinfer.append_paged_kv_cache),
        ("_flashinfer_rope", rd.compat.flashinfer.apply_rope_pos_ids),
        ("_flashinfer_video", rd.compat.flashinfer.fused_qk_rmsnorm_rope),
        ("_sglang_stores", rd.compat.sglang.store_cache),
        ("vllm", rd.compat.vllm.rotary_embedding),
    ],
)
def test_an_adapter_that_a_model_held(module, adapter):
    assert pickle.loads(f"crope_dispatch.compat.{module}\n{adapter.__name__}\n.".encode()) is adapter
    assert pickle.loads(pickle.dumps(adapter)) is adapter
