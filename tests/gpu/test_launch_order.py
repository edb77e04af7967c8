"""From sm_90 on, a kernel may start before the one ahead of it ends, but never before the one ahead of that."""

import ctypes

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


@triton.jit
def nvjet_stand_in(flag):
    tl.store(flag, 1)


@triton.jit
def splitKreduce_stand_in(flag):
    tl.store(flag, 1)


def overlapped_launches(graph):
    """The count of its edges that are programmatic."""
    get_edges, handle = ctypes.CDLL("libcuda.so.1").cuGraphGetEdges_v2, ctypes.c_void_p(graph.raw_cuda_graph())
    sources, sinks, count = (ctypes.c_void_p * 8)(), (ctypes.c_void_p * 8)(), ctypes.c_size_t(8)
    edges = (ctypes.c_uint8 * 8 * 8)()  # a CUgraphEdgeData has its type in the third byte
    assert get_edges(handle, sources, sinks, edges, ctypes.byref(count)) == 0
    return sum(edge[2] for edge in edges[: count.value])


@pytest.mark.parametrize(
    ("previous", "tokens", "overlaps"),
    [
        (lambda flag: nvjet_stand_in[(1,)](flag), 1, False),
        (lambda flag: splitKreduce_stand_in[(1,)](flag), 512, True),
        (lambda flag: flag.add_(1), 1, True),
        (lambda flag: flag.add_(1), 512, False),
        (lambda flag: flag[:1].copy_(flag[1:]), 512, False),
        (lambda flag: None, 1, False),
    ],
    ids=["a matmul", "a split matmul", "another kernel, few tokens", "another kernel", "a copy", "nothing"],
)
def test_a_captured_launch_overlaps_according_to_what_it_follows(previous, tokens, overlaps):
    q, table = torch.randn(tokens, 4, 128, device="cuda").bfloat16(), rd.RopeTable.build(128, 64, device="cuda")
    positions, flag = torch.arange(1, tokens + 1, device="cuda") % 64, torch.zeros(2, dtype=torch.int32, device="cuda")
    previous(flag)
    expected, _ = rd.rotary_embedding(q, None, table, positions, backend="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(keep_graph=True)):
        previous(flag)
        rotated, _ = rd.rotary_embedding(q, None, table, positions, backend="cuda")
    assert overlapped_launches(graph) == (overlaps and torch.cuda.get_device_capability() >= (9, 0))
    graph.replay()
    assert torch.equal(rotated, expected)
