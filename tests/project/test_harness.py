"""The comparison that the conformance suite rests on must itself refuse wrong numbers."""

import math

import numpy as np
import pytest
import torch

from ..support import oracle
from ..support.harness import Part, assert_accurate

SHAPE = (1, 1, 1, 1)


def compare(result, exact):
    assert_accurate(torch.full(SHAPE, result), "bshd", exact)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [(1.0, 1 + 2.0**-20), (1.0, math.nan), (math.nan, 1.0), (math.inf, 3e38), (math.inf, -math.inf)],
)
def test_a_wrong_result_is_refused(right, wrong):
    exact = oracle.Exact(np.full(SHAPE, right), np.full(SHAPE, abs(right)))
    compare(right, exact)
    with pytest.raises(AssertionError, match="1 wrong"):
        compare(wrong, exact)


def test_an_infinite_code_must_be_read_as_infinity():
    exact = Part(torch.full(SHAPE, math.inf).to(torch.float8_e5m2), "bshd", torch.tensor(1.0)).decoded()
    compare(math.inf, exact)
    with pytest.raises(AssertionError, match="1 wrong"):
        compare(torch.finfo(torch.float8_e5m2).max, exact)
