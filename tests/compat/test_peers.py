"""The table against the real libraries. `--peers` demands them: see `support/peers.py`."""

import importlib

import numpy as np
import pytest
import torch

from ..support.harness import FP4, Target, as_array
from .cases import Dense, Stored
from .helpers import bare_signature
from .table import ROWS, bound, tensors_in

pytestmark = [pytest.mark.gpu, pytest.mark.nvidia]
GPU = Target("cuda", "cuda", defers_faults=True)


def outcomes_of(function, row):
    """Those of the call, and then of its gradients."""
    torch.manual_seed(0)
    case = row.build(GPU, 6)
    function, arguments = bound(function, case)
    leaves = {name: arguments[name].detach().requires_grad_() for name in case.learned}
    outcomes = list(case.outcomes(result := function(**arguments | leaves)))
    if not leaves:
        return outcomes
    incoming = [GPU.guarded(it.shape, it.dtype) for it in tensors_in(result)]
    exacts = case.gradients(*incoming)  # a peer may overwrite them
    return [*outcomes, *map(Dense, torch.autograd.grad(tensors_in(result), list(leaves.values()), incoming), exacts)]


def arrays_of(outcome):
    if isinstance(outcome, Stored):
        return outcome.part.arrays()
    return [as_array(outcome.tensor.flatten(), "d").reshape(outcome.tensor.shape)]


def allowed_difference(dtype, ours, lengths, roundings):
    """Copies are exact. Otherwise each rounding moves a value by at most half of eps, at its pair's length."""
    if dtype == FP4:  # a tie may get the neighbouring code, as docs/quantization.md says
        return np.maximum(abs(ours), 1) / 2
    if not dtype.is_floating_point:
        return 0
    info, count = torch.finfo(dtype), 2 if dtype.itemsize == 1 else 1 + roundings
    before_fp8 = roundings / 2 * torch.finfo(torch.bfloat16).eps if dtype.itemsize == 1 else 0
    return np.where(lengths == 0, 0, (count / 2 * info.eps + before_fp8) * np.maximum(lengths, info.tiny))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.peer(row.peer, row.adapter.__name__))
        for name, row in ROWS.items()
        if row.peer
    ],
)
def test_like_the_original(name):
    row = ROWS[name]
    original = getattr(importlib.import_module(row.peer), row.adapter.__name__)
    assert bare_signature(row.adapter) == bare_signature(original)
    outcomes_of(original, row)  # autotuning repeats a write in place
    for ours, theirs in zip(outcomes_of(row.adapter, row), outcomes_of(original, row), strict=True):
        assert [it.dtype for it in ours.tensors()] == [it.dtype for it in theirs.tensors()]
        for tensor, one, other, lengths in zip(
            ours.tensors(), arrays_of(ours), arrays_of(theirs), ours.lengths(), strict=True
        ):
            assert (abs(one - other) <= allowed_difference(tensor.dtype, one, lengths, row.roundings)).all()
            assert tensor.dtype != FP4 or (one != other).mean() <= 0.01
