"""From sm_90 on, a kernel may start before the one ahead of it ends, but never before the one ahead of that."""

import pytest
import torch

import rope_dispatch as rd

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = [pytest.mark.gpu, pytest.mark.nvidia, pytest.mark.compiled_launcher]


@triton.jit
def write_slowly(flag, overlaps: tl.constexpr):
    if overlaps:
        tl.extra.cuda.gdc_launch_dependents()
    start = tl.extra.cuda.globaltimer()
    now = start
    while now - start < 2_000_000:
        now = tl.extra.cuda.globaltimer()
    tl.store(flag, 1)


@triton.jit
def read_without_waiting(flag, seen):
    tl.store(seen, tl.load(flag, volatile=True))


backends = pytest.mark.parametrize("backend", ["cuda", "triton"])
sizes = pytest.mark.parametrize("tokens", [1, 4096])  # only a large grid of `cuda` releases the next kernel early
norms = pytest.mark.parametrize("has_norm", [False, True])


@backends
@sizes
@norms
def test_the_next_kernel_cannot_overtake_the_one_before_ours(backend, tokens, has_norm):
    """An attention kernel reads the sequences' lengths in this way, before it waits for q."""
    overlaps = torch.cuda.get_device_capability() >= (9, 0)
    q, table = torch.randn(tokens, 4, 128, device="cuda").bfloat16(), rd.RopeTable.build(128, 64, device="cuda")
    positions, norm = torch.arange(tokens, device="cuda") % 64, rd.HeadNorm(q[0, 0].clone()) if has_norm else None
    flag, seen = (torch.zeros(1, dtype=torch.int32, device="cuda") for _ in range(2))
    for _ in range(4):  # the first round compiles, so only the later ones race
        flag.zero_()
        write_slowly[(1,)](flag, overlaps)
        rd.rotary_embedding(q, None, table, positions, q_norm=norm, inplace=True, backend=backend)
        read_without_waiting[(1,)](flag, seen, launch_pdl=overlaps)
        assert seen.item() == 1


@backends
@sizes
@norms
def test_a_position_that_the_previous_kernel_is_still_to_write_is_not_taken_early(backend, tokens, has_norm):
    overlaps = torch.cuda.get_device_capability() >= (9, 0)
    q, table = torch.randn(tokens, 4, 128, device="cuda").bfloat16(), rd.RopeTable.build(128, 64, device="cuda")
    positions = torch.ones(tokens, dtype=torch.int32, device="cuda")
    options = {"q_norm": rd.HeadNorm(q[0, 0].clone()) if has_norm else None, "backend": backend}
    expected, _ = rd.rotary_embedding(q, None, table, positions, **options)
    for _ in range(4):
        positions[:1].zero_()
        write_slowly[(1,)](positions, overlaps)
        assert torch.equal(rd.rotary_embedding(q, None, table, positions, **options)[0], expected)
