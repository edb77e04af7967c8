"""First calls where Python starts no thread, or no pool of them. `gpu/test_threads.py` has those that need a GPU."""

import contextlib
import functools
import threading

import pytest
import torch
from torch._subclasses import FakeTensorMode

from rope_dispatch.backends._torch import devices
from rope_dispatch.backends._torch.internals import is_functorch_wrapper
from rope_dispatch.backends._torch.threads import in_new_threads

from ..support.processes import run_python

# Each runs `first_calls` once the main thread has ended. An error there leaves the exit status at 0.
LATE = {
    "in a thread": "threading.Thread(target=lambda: (threading.main_thread().join(), first_calls())).start()",
    "at exit": "atexit.register(first_calls)",
}


def printed_late(when, device, backend):
    program = f"""
        import atexit, threading
        from rope_dispatch.compat import flashinfer

        def first_calls():
            q, one = torch.tensor([[[1.0, 2, 3, 4]]], device={device!r}), torch.tensor([1], device={device!r})
            print(round(flashinfer.apply_rope_pos_ids(q, q, one)[0][0, 0, 0].item(), 4))
            cache = rd.KVCache(*torch.zeros(2, 2, 4, 1, 4, device={device!r}))
            print(*cache.slots(one).flatten().tolist(), flush=True)

        {LATE[when]}
    """
    return run_python(program, {"ROPE_DISPATCH_BACKEND": backend})


@pytest.mark.parametrize(
    ("when", "backend"),
    [
        ("in a thread", "torch"),
        pytest.param("at exit", "torch", marks=pytest.mark.slow),
        pytest.param("in a thread", "cpu", marks=pytest.mark.slow),
    ],
)
def test_first_calls_after_the_main_thread_has_ended(when, backend):
    result = printed_late(when, "cpu", backend)
    assert result.stdout.split() == ["-1.9841", "1", "5"], result.stderr


@pytest.fixture(params=[True, False], ids=["threads", "no threads"])
def starts_threads(request, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    if not request.param:
        monkeypatch.setattr(threading.Thread, "start", refuse)
    return request.param


def test_functions_run_once_each_and_hand_back_their_results_or_an_error(starts_threads):
    runners = []

    def inverse(number):
        runners.append(threading.current_thread())
        if number == 0:
            raise RuntimeError("no inverse")
        return 1 / number

    assert in_new_threads(*(functools.partial(inverse, number) for number in (1, 2, 4))) == [1, 0.5, 0.25]
    with pytest.raises(RuntimeError, match="no inverse"):
        in_new_threads(functools.partial(inverse, 0))
    assert [runner is threading.current_thread() for runner in runners] == [not starts_threads] * 4


def _within(context):
    def call(function):
        with context():
            function(None)

    return call


MODES = {
    "none": _within(contextlib.nullcontext),
    "inference": _within(torch.inference_mode),
    "fake": _within(FakeTensorMode),
    "meta": _within(lambda: torch.device("meta")),
    "grad": lambda function: torch.func.grad(function)(torch.ones(())),
    "functionalize": lambda function: torch.func.functionalize(function)(torch.ones(())),
}


@pytest.mark.parametrize("mode", MODES)
def test_a_lasting_tensor_is_plain_in_every_mode(mode):
    made = []

    def make(x):
        made.append(devices.lasting(torch.device("cpu"), lambda: torch.arange(3) + 1))
        return x

    MODES[mode](make)
    (tensor,) = made
    assert type(tensor) is torch.Tensor and not tensor.is_inference() and not is_functorch_wrapper(tensor)
    assert tensor.tolist() == [1, 2, 3]
