"""What users stored with a released version opens, whole. `tests/stored/make.py` wrote each folder."""

import pickle
from pathlib import Path

import pytest
import torch
import torch.utils.flop_counter

import rope_dispatch as rd

from .stored.make import fields_of, step_inputs

every_version = pytest.mark.parametrize(
    "folder", sorted(Path(__file__).parent.glob("stored/v*")), ids=lambda it: it.name
)


def assert_same_fields(value, expected):
    found = fields_of(value)
    assert found.keys() == expected.keys()
    for name, wanted in expected.items():
        if isinstance(wanted, torch.Tensor):
            assert (found[name].dtype, found[name].stride()) == (wanted.dtype, wanted.stride())
            assert torch.equal(found[name].float(), wanted.float())
        else:
            assert found[name] == wanted


@every_version
@pytest.mark.parametrize("name", ["kv_cache", "pooled_cache", "mla_cache", "norm"])
def test_caches_and_norms(folder, name):
    for weights_only in (True, False):
        loaded = torch.load(folder / f"{name}.pt", weights_only=weights_only)
        assert_same_fields(loaded, torch.load(folder / "expected.pt")[name])


@every_version
def test_a_loaded_cache_and_norm_serve_an_append(folder):
    cache, norm = (torch.load(folder / f"{name}.pt") for name in ("pooled_cache", "norm"))
    new = torch.randn(1, 2, 8)
    rd.append_kv(new, -new, cache, torch.tensor([5]), k_norm=norm)
    torch.testing.assert_close(cache.k[1, :, 1], torch.nn.functional.rms_norm(new[0], [8], norm.weight + 1, 1e-3))
    assert torch.equal(cache.v[1, :, 1], -new[0])


@every_version
def test_a_table(folder):
    with torch.serialization.safe_globals([rd.RopeTable]):
        tables = [torch.load(folder / "table.pt", weights_only=it) for it in (True, False)]
    expected, q, positions = (
        torch.load(folder / "expected.pt")["table"],
        torch.randn(4, 2, 8),
        torch.randint(16, (3, 4)),
    )
    fresh = rd.RopeTable(expected["cos"], expected["sin"], style=expected["style"], axes=expected["axes"])
    for table in [*tables, pickle.loads((folder / "table.pickle").read_bytes())]:
        assert_same_fields(table, expected)
        assert torch.equal(*(rd.rotary_embedding(q, None, it, positions)[0] for it in (table, fresh)))
        assert torch.equal(table.to("meta").to_empty(device="cpu").sin, expected["sin"])


@every_version
def test_a_patched_model_is_still_patched(folder):
    model, expected = torch.load(folder / "patched_model.pt", weights_only=False), torch.load(folder / "expected.pt")

    def runs_our_op():
        with torch.autograd.profiler.profile() as profile, torch.utils.flop_counter.FlopCounterMode(display=False):
            torch.testing.assert_close(model(expected["hidden_states"]), expected["model"])
        return any(event.name == "rope_dispatch::apply_cos_sin" for event in profile.function_events)

    assert runs_our_op()
    rd.hf.patch(model).undo()
    assert not runs_our_op()


@every_version
def test_an_exported_program(folder):
    program, expected = torch.export.load(folder / "step.pt2"), torch.load(folder / "expected.pt")["step"]
    torch.testing.assert_close(program.module()(*step_inputs()), expected)
    assert [type(it) for it in program.example_inputs[0][2:]] == [rd.KVCache, rd.MLACache, rd.HeadNorm]


def test_caches_with_dynamic_scales():
    """Each holds ones in slot 1. The first is DeepSeek's packed rows, and the second NVFP4 keys alone."""
    packed, nvfp4 = torch.load(Path(__file__).parent / "stored/dynamic_scales.pt")
    assert packed.latent.untyped_storage() is packed.rope.untyped_storage()
    assert (packed.scale.min_scale, packed.scale.power_of_two, nvfp4.k_scale.global_scale) == (
        1e-4,
        True,
        torch.tensor(1 / 3),
    )
    *results, no_values = *packed.gather(torch.tensor([1])), *nvfp4.gather(torch.tensor([1]))
    assert [it.unique().tolist() for it in results] == [[1]] * 3 and no_values is None
