"""The samples of docs/mla.md that quantise, against the plain formulas in float64."""

import torch

from ..support.processes import ROOT
from .test_docs import blocks


def run_sample(word):
    exec(next(code for code in blocks(ROOT / "docs/mla.md", "python") if word in code), names := {})
    return names


def turned(x, y, positions):
    angles = positions[:, None, None] * 10000.0 ** (torch.arange(32, dtype=torch.float64) / -32)
    return x * angles.cos() - y * angles.sin(), y * angles.cos() + x * angles.sin()


def assert_fp8(codes, scales, exact):
    """With a power-of-two scale for each 128 channels. A value near a tie may get either code."""
    groups = exact.unflatten(-1, (-1, 128))
    expected_scales = (groups.abs().amax(-1) / 448).log2().ceil().exp2()
    assert torch.equal(scales.double(), expected_scales)
    quotients = (groups / expected_scales[..., None]).flatten(-2)
    low, high = ((quotients + error).float().to(codes.dtype).float() for error in (-1e-3, 1e-3))
    assert ((low <= codes.float()) & (codes.float() <= high)).all()


def test_the_indexers_step():
    names = run_sample("k_norm")
    hadamard = torch.ones(1, 1, dtype=torch.float64)
    for _ in range(7):
        hadamard = torch.kron(hadamard.new_tensor([[1, 1], [1, -1]]) / 2**0.5, hadamard)

    def expected(heads):
        x, y, rest = heads.split([32, 32, 64], -1)
        return torch.cat([*turned(x, y, names["positions"]), rest], -1) @ hadamard

    assert_fp8(names["q_out"], names["q_scale"].scales, expected(names["q"].double()))
    stored = (it.flatten(0, 1).index_select(0, names["slots"]) for it in (names["keys"], names["k_scale"].scales))
    assert_fp8(*stored, expected(torch.layer_norm(names["k"].double(), [128], eps=1e-6)))


def test_v4s_output():
    names = run_sample("deepseek_v4")
    rest, pairs = names["output"].double().split([448, 64], -1)
    back = torch.stack(turned(pairs[..., 0::2], pairs[..., 1::2], -names["positions"]), -1).flatten(-2)
    assert_fp8(names["codes"], names["scale"].scales, torch.cat([rest, back], -1))
