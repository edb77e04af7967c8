import functools
from unittest import mock

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch.backends._torch.devices import is_capturing
from rope_dispatch.hf._probes import methods, processors
from rope_dispatch.hf._run import launch
from rope_dispatch.hf._run.named_call import NamedCall


@pytest.fixture
def routed(monkeypatch):
    """Records the calls that reach `apply_cos_sin`. `patch`'s own probes are among them.

    A replay would not reach it, so each is followed by the call that it stands for, and must have the same results.
    """
    spy, replay = mock.Mock(wraps=rd.apply_cos_sin), NamedCall._replay

    def replay_and_compare(call, *arguments):
        count, results = spy.call_count, replay(call, *arguments)
        if results is not None and spy.call_count == count:
            expected = call._launch(*arguments)
            if not is_capturing(results[0].device):  # a capture has no values yet
                torch.testing.assert_close(results, expected, rtol=0, atol=0, check_stride=True)
        return results

    monkeypatch.setattr(NamedCall, "_replay", replay_and_compare)
    monkeypatch.setattr(launch, "apply_cos_sin", spy)
    return spy


_recognise, _conventions_of = functools.cache(methods.recognise), functools.cache(processors._conventions_of)


@pytest.fixture(autouse=True)
def _probe_each_function_once(request, monkeypatch):
    """The probes take most of a tiny model's test. Only two files' tests change what a function computes."""
    if not request.module.__name__.endswith(("test_recognition", "test_changes")):
        monkeypatch.setattr(methods, "recognise", _recognise)
        monkeypatch.setattr(processors, "_conventions_of", _conventions_of)
