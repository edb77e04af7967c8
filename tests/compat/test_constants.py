"""The tensors that stand for host numbers. `test_table.py` captures the calls that make them."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from rope_dispatch.compat import flashinfer
from rope_dispatch.compat._shared import constants

from ..compiled.conftest import _fresh_compiler  # noqa: F401
from .conftest import forgo_replays
from .test_table import check_call

ROTATION, QUANTIZATION = "flashinfer.apply_rope_pos_ids-0", "flashinfer.rope_quantize_fp8-0"


@pytest.fixture(autouse=True)
def _none_kept(monkeypatch):
    forgo_replays(monkeypatch)
    monkeypatch.setattr(constants, "_kept", {})
    monkeypatch.setattr(constants, "_room_bytes", constants._room_bytes)


def rotate(q, positions):
    return flashinfer.apply_rope_pos_ids(q, q, positions)[0]


@pytest.mark.backends("torch")
def test_a_first_call_under_a_mode_leaves_a_constant_that_training_can_use(target):
    q, positions = target.guarded([3, 1, 128]), target.positions(3)
    with FakeTensorMode() as mode:
        fakes = mode.from_tensor(q), mode.from_tensor(positions)
        assert rotate(*fakes).shape == q.shape
    assert rotate(q.to("meta"), positions.to("meta")).shape == q.shape
    assert not constants._kept
    with torch.inference_mode():
        traced = make_fx(rotate)(q, positions)
    (kept,) = constants._kept.values()
    assert type(kept) is torch.Tensor and not kept.is_inference()
    assert torch.equal(traced(q, positions), rotate(q, positions))
    check_call(target, ROTATION, 6)
    assert [id(it) for it in constants._kept.values()] == [id(kept)]


def test_once_the_room_is_full_nothing_is_dropped_and_calls_still_work(target, monkeypatch):
    monkeypatch.setattr(constants, "_room_bytes", 1)
    check_call(target, ROTATION, 6)
    keys = list(constants._kept)
    check_call(target, QUANTIZATION, 6)
    assert len(keys) == 1 and list(constants._kept) == keys


@pytest.mark.targets("torch-cpu")
def test_what_a_capture_makes_is_right_and_is_not_kept(target, monkeypatch):
    monkeypatch.setattr(constants.devices, "is_capturing", lambda device: True)
    check_call(target, "flashinfer.fused_qk_rmsnorm_rope-0", 6)
    assert not constants._kept


@pytest.mark.targets("cuda-gpu", "hip-gpu")
def test_reduce_overhead_finds_no_constant_in_its_pool(target):
    q, positions = target.guarded([3, 1, 128]).clone(), target.positions(3)
    fast = torch.compile(rotate, mode="reduce-overhead", fullgraph=True)
    results = [fast(q, positions).clone() for _ in range(3)]
    assert all(torch.equal(it, rotate(q, positions)) for it in results)
