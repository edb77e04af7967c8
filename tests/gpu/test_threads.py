"""First calls on a GPU from threads that outlive the main one, or that run beside another's capture."""

import threading

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch.backends import faults
from rope_dispatch.compat import flashinfer
from rope_dispatch.compat._shared import constants

from ..api.test_threads import printed_late
from ..compat.conftest import forgo_replays
from ..support.processes import run_python

pytestmark = pytest.mark.gpu
NATIVE = "hip" if torch.version.hip else "cuda"


@pytest.fixture(autouse=True)
def _nothing_kept(monkeypatch):
    forgo_replays(monkeypatch)
    monkeypatch.setattr(constants, "_kept", {})
    monkeypatch.setattr(faults, "_flags", {})


@pytest.mark.parametrize(("when", "backend"), [("in a thread", NATIVE), ("in a thread", "triton"), ("at exit", NATIVE)])
def test_first_calls_after_the_main_thread_has_ended(when, backend):
    result = printed_late(when, "cuda", backend)
    assert result.stdout.split() == ["-1.9841", "1", "5"], result.stderr


@pytest.mark.parametrize("backend", [NATIVE, "triton"])
def test_first_calls_while_another_thread_captures(backend):
    """In a process of its own, so that the backend starts then, and a ruined capture harms no other test.

    torch's own allocator may not grow meanwhile, so the results are small enough to share the inputs' block.
    """
    program = """
        from concurrent.futures import ThreadPoolExecutor
        from rope_dispatch.compat import flashinfer

        q, one = torch.tensor([[[1.0, 2, 3, 4]]], device="cuda"), torch.tensor([1], device="cuda")
        cache, zero = rd.KVCache(*torch.arange(64.0, device="cuda").view(2, 2, 4, 1, 4)), one - 1
        angles = torch.tensor([[0.0, 0.0], [1.0, 0.01], [2.0, 0.02]], device="cuda")
        heads, cos, sin, count = q.repeat(3, 1, 1), angles.cos(), angles.sin(), torch.zeros(1, device="cuda")

        def first_calls():
            rotated = flashinfer.apply_rope_pos_ids(q, q, one)[0]
            slots = cache.slots(one)
            by_planes = rd.apply_cos_sin(heads, None, cos, sin, layout="thd")[0]  # it reads them on the host
            rd.move_tokens([cache], one, zero)  # it pins a table of its layers
            return rotated, slots, by_planes

        graph = torch.cuda.CUDAGraph()
        with ThreadPoolExecutor(1) as other, torch.cuda.graph(graph):
            count += 1
            rotated, slots, by_planes = other.submit(first_calls).result()
            count += 2
        graph.replay()
        rd.check_indices()
        print(round(rotated[0, 0, 0].item(), 4), *slots.flatten().tolist(), round(by_planes[1, 0, 0].item(), 4))
        print(cache.k[0, 0, 0, 0].item(), count.item())
    """
    printed = run_python(program, {"ROPE_DISPATCH_BACKEND": backend}).stdout.split()
    assert printed == ["-1.9841", "1", "5", "-1.9841", "4.0", "3.0"]


def rotation_and_slots():
    q, one = torch.tensor([[[1.0, 2, 3, 4]]], device="cuda"), torch.tensor([1], device="cuda")
    cache = rd.KVCache(*torch.zeros(2, 2, 4, 1, 4, device="cuda"))
    return flashinfer.apply_rope_pos_ids(q, q, one)[0][0, 0, 0].item(), cache.slots(one).flatten().tolist()


def test_a_new_constant_waits_for_no_other_stream():
    busy, expected = torch.cuda.Stream(), rotation_and_slots()  # loading a kernel may itself wait for the device
    constants._kept.clear()
    with torch.cuda.stream(busy):
        torch.cuda._sleep(2 * 10**9)  # about a second
    assert rotation_and_slots() == expected
    assert not busy.query()
    busy.synchronize()


def test_first_calls_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    with monkeypatch.context() as patch, torch.inference_mode():
        patch.setattr(threading.Thread, "start", refuse)
        assert rotation_and_slots() == (pytest.approx(-1.9841, abs=1e-4), [1, 5])
    assert [kept.is_inference() for kept in constants._kept.values()] == [False]
    assert rotation_and_slots() == (pytest.approx(-1.9841, abs=1e-4), [1, 5])
