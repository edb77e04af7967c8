"""A backend that serves two fields of a job apart must serve them together, or decline."""

import dataclasses

import pytest
import torch

from rope_dispatch._dispatch.registry import BACKENDS, load_backend
from rope_dispatch.backends.job import ABSENT, ROWS, GroupScales, Job, Norm, Operand, Segment, Sink, Source
from rope_dispatch.backends.pytorch import blocks

TOKENS, HEADS, WIDTH = 5, 2, 32


def packed(tensor):
    return Operand(tensor, (ABSENT, 0, 1))


def job_of(source, sink, device="cpu"):
    return Job(torch.device(device), torch.float32, 1, TOKENS, (Segment(HEADS, WIDTH, source, (sink,)),))


def quantising(values):
    codes, scales = torch.zeros_like(values, dtype=torch.int8), values.new_zeros(TOKENS, HEADS, 1)
    sink = Sink(packed(codes), group_scales=GroupScales(packed(scales), 1e-12, False))
    return job_of(Source(packed(values)), sink), codes, scales


@pytest.mark.parametrize("tokens_per_block", [2, TOKENS])
def test_torch_finds_an_outputs_dynamic_scales(monkeypatch, tokens_per_block):
    monkeypatch.setattr(blocks, "_BLOCK_ELEMENTS", tokens_per_block * HEADS * WIDTH)
    expected_codes = torch.randint(-127, 128, (TOKENS, HEADS, WIDTH), dtype=torch.int8)
    expected_codes[..., 0] = 127
    expected_scales = 2.0 ** torch.arange(TOKENS * HEADS).view(TOKENS, HEADS, 1)
    job, codes, scales = quantising(expected_codes * expected_scales)
    assert load_backend("torch").declines(job) is None
    load_backend("torch").run(job)
    assert torch.equal(codes, expected_codes)
    torch.testing.assert_close(scales, expected_scales)


@pytest.mark.parametrize("name", BACKENDS)
def test_what_only_one_kind_of_job_has_is_declined_in_the_other(name):
    values, output = (packed(torch.ones(TOKENS, HEADS, WIDTH)) for _ in range(2))
    scaled = job_of(Source(values, scale=torch.ones(1)), Sink(output))
    assert load_backend(name).declines(scaled) == "it does not support scaled or paged sources without source slots"

    gather = job_of(Source(values, by_slot=True), Sink(output))
    gather = dataclasses.replace(gather, source_slots=Operand(torch.arange(TOKENS), ROWS))
    gather.segments[0].norm = Norm(None, 1e-6, 0.0)
    assert load_backend(name).declines(gather) == "it does not support more than a rotation of what a cache holds"
