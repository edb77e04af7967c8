from unittest import mock

import pytest
import torch

from rope_dispatch._base.options import named
from rope_dispatch._dispatch import override
from rope_dispatch._ops import run
from rope_dispatch.backends._torch.devices import is_capturing
from rope_dispatch.hf._run import launch
from rope_dispatch.hf._run.call_site import CallSite


@pytest.fixture
def routed(monkeypatch):
    """Records each launch as a call of `(q, k, cos, sin, q_norm=, k_norm=, results=)`.

    A replay would not be seen, so each is followed by the call that it stands for, and must have the same results.
    """
    spy, execute, call = mock.Mock(), launch.execute, CallSite.call

    def record(op, backend, tensors, positions, slots, options):
        results, groups = execute(op, backend, tensors, positions, slots, options), named(options)
        spy(*tensors[:2], *groups.table[:2], q_norm=groups.q_norm, k_norm=groups.k_norm, results=results)
        return results

    def call_and_compare(site, pending, norms, attention, function, /, *args, **kwargs):
        count, results = spy.call_count, call(site, pending, norms, attention, function, *args, **kwargs)
        if spy.call_count == count and not (pending or kwargs or torch.is_grad_enabled()) and run.replays:
            served = site._served_now(attention, function)
            key = (
                served and served.op,
                override.order,
                args,
                None,
                None,
                norms.signature(attention) if norms else (None,),
            )
            if served and served.may_replay and type(run.replayed(*key)) is tuple:
                expected = site._rotate(served, None, norms, attention, function, args, {})
                if not is_capturing(args[0].device):  # a capture has no values yet
                    torch.testing.assert_close(results, expected, rtol=0, atol=0, check_stride=True)
        return results

    monkeypatch.setattr(CallSite, "call", call_and_compare)
    monkeypatch.setattr(launch, "execute", record)
    return spy
