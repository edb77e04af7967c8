"""What users stored with version 1 opens, whole. `make_v1.py` wrote the files."""

import pickle
from pathlib import Path

import pytest
import torch
import torch.utils.flop_counter

import rope_dispatch as rd

from .make_v1 import fields_of, step_inputs

FOLDER = Path(__file__).parent / "v1"


def assert_same_fields(value, expected):
    found = fields_of(value)
    assert found.keys() == expected.keys()
    for name, wanted in expected.items():
        if isinstance(wanted, torch.Tensor):
            assert (found[name].dtype, found[name].stride()) == (wanted.dtype, wanted.stride())
            assert torch.equal(found[name].float(), wanted.float())
        else:
            assert found[name] == wanted


@pytest.mark.parametrize("name", ["kv_cache", "pooled_cache", "mla_cache", "norm"])
def test_caches_and_norms(name):
    for weights_only in (True, False):
        loaded = torch.load(FOLDER / f"{name}.pt", weights_only=weights_only)
        assert_same_fields(loaded, torch.load(FOLDER / "expected.pt")[name])


def test_a_loaded_cache_and_norm_serve_an_append():
    cache, norm = (torch.load(FOLDER / f"{name}.pt") for name in ("pooled_cache", "norm"))
    new = torch.randn(1, 2, 8)
    rd.append_kv(new, -new, cache, torch.tensor([5]), k_norm=norm)
    torch.testing.assert_close(cache.k[1, :, 1], torch.nn.functional.rms_norm(new[0], [8], norm.weight + 1, 1e-3))
    assert torch.equal(cache.v[1, :, 1], -new[0])


def test_a_table():
    with torch.serialization.safe_globals([rd.RopeTable]):
        tables = [torch.load(FOLDER / "table.pt", weights_only=it) for it in (True, False)]
    expected, q, positions = (
        torch.load(FOLDER / "expected.pt")["table"],
        torch.randn(4, 2, 8),
        torch.randint(16, (3, 4)),
    )
    fresh = rd.RopeTable(expected["cos"], expected["sin"], style=expected["style"], axes=expected["axes"])
    for table in [*tables, pickle.loads((FOLDER / "table.pickle").read_bytes())]:
        assert_same_fields(table, expected)
        assert torch.equal(*(rd.rotary_embedding(q, None, it, positions)[0] for it in (table, fresh)))
        assert torch.equal(table.to("meta").to_empty(device="cpu").sin, expected["sin"])


def test_a_patched_model_is_still_patched():
    model, expected = torch.load(FOLDER / "patched_model.pt", weights_only=False), torch.load(FOLDER / "expected.pt")

    def runs_our_op():
        with torch.autograd.profiler.profile() as profile, torch.utils.flop_counter.FlopCounterMode(display=False):
            torch.testing.assert_close(model(expected["hidden_states"]), expected["model"])
        return any(event.name == "rope_dispatch::apply_cos_sin" for event in profile.function_events)

    assert runs_our_op()
    rd.hf.patch(model).undo()
    assert not runs_our_op()


def test_an_exported_program():
    program, expected = torch.export.load(FOLDER / "step.pt2"), torch.load(FOLDER / "expected.pt")["step"]
    torch.testing.assert_close(program.module()(*step_inputs()), expected)
    assert [type(it) for it in program.example_inputs[0][2:]] == [rd.KVCache, rd.MLACache, rd.HeadNorm]
