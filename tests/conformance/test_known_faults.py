"""Faults that other RoPE libraries have shipped, each as a small input with a value worked out in float64."""

import ctypes
import mmap
import sys

import pytest
import torch

import rope_dispatch as rd

X = [1.0, 2.0, 3.0, 4.0]
HALF_AT_1 = [-1.9841, 1.9599, 2.4624, 4.0198]
HALF_AT_2 = [-3.1440, 1.9196, -0.3391, 4.0392]
INTERLEAVED_AT_1 = [-1.1426, 1.9221, 2.9599, 4.0298]


def assert_values(actual, expected, tolerance=1e-4):
    expected = torch.tensor(expected, dtype=torch.float32).expand(actual.shape)
    torch.testing.assert_close(actual.float().cpu(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("width", [6, 80, 96])
def test_widths_that_are_not_a_power_of_two(target, width):
    q = target.guarded([4, 8, width]).copy_(torch.arange(1, width + 1))
    target.check_rotary(q, None, target.table(width, style="interleaved"), target.tensor([1] * 4), inplace=True)
    assert_values(q[..., :2], INTERLEAVED_AT_1[:2])
    if width == 6:
        assert_values(q, [-1.1426, 1.9221, 2.8112, 4.1349, 4.9871, 6.0108])


def before_a_forbidden_page(tensor):
    memory = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    copy = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=mmap.PAGESIZE - tensor.nbytes)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(copy.data_ptr() + copy.nbytes), mmap.PAGESIZE, 0) == 0
    return copy.view(tensor.shape).copy_(tensor)


def test_the_last_row_of_the_table_is_not_overrun(target):
    """On the CPU an overrun kills the process. On a GPU it takes `ci/sanitize` to see one."""
    q, table = torch.randn(1, 1, 128, dtype=torch.bfloat16, device=target.device), target.table(128, 8, "interleaved")
    if target.device == "cpu" and sys.platform == "linux":
        table = rd.RopeTable(*map(before_a_forbidden_page, (table.cos, table.sin)), style=table.style)
    target.check_rotary(q, None, table, target.tensor([7]))


def test_slot_minus_one_is_not_the_last_slot(target):
    cache = rd.KVCache(*torch.full((2, 2, 4, 1, 4), 9.0, device=target.device))
    values = target.tensor([1.0, 2.0, 3.0]).view(3, 1, 1).repeat(1, 1, 4)
    for slots in ([2, -1, -1], [-1, 5, -1]):
        target.check_append(values, values, cache, target.tensor(slots))
    assert cache.k[..., 0].flatten().tolist() == [9, 9, 1, 9, 9, 2, 9, 9]


@pytest.mark.parametrize(("style", "expected"), [("half", HALF_AT_1), ("interleaved", INTERLEAVED_AT_1)])
def test_rotary_dim_reaches_the_fused_append(target, style, expected):
    k, one = target.tensor([[[*X, 5, 6, 7, 8]]]), target.tensor([1])
    cache = rd.KVCache(target.guarded([2, 1, 8]), target.guarded([2, 1, 8]))
    _, rotated = target.check_append(k, k, cache, one, target.table(4, style=style), one)
    assert_values(rotated, [*expected, 5, 6, 7, 8])
    assert_values(cache.k[1], [*expected, 5, 6, 7, 8])


def test_each_sequence_has_its_own_positions(target):
    q = target.tensor(X).repeat(2, 2, 1, 1)
    rotated, _ = target.check_rotary(q, None, target.table(4), target.tensor([[0, 1], [2, 0]]))
    assert_values(rotated.squeeze(2), [[X, HALF_AT_1], [HALF_AT_2, X]])


def test_the_rope_slices_of_mla_tensors_are_written_into_their_parents(target):
    q, latent = target.guarded([3, 4, 192], torch.bfloat16), target.guarded([3, 576], torch.bfloat16)
    target.check_rotary(q[..., 128:], latent[:, None, 512:], target.table(64), target.positions(3), inplace=True)


@pytest.mark.parametrize(("width", "misalign"), [(46, 0), (128, 1)])
def test_the_destination_decides_alignment_too(target, width, misalign):
    k, v = (target.guarded([2, 1, width], torch.bfloat16) for _ in "kv")
    cache = rd.KVCache(*(target.guarded([32, 1, width], torch.bfloat16, misalign) for _ in "kv"))
    target.check_append(k, v, cache, target.tensor([16, 17]))


def test_q_and_k_have_their_own_head_strides(target):
    q = target.guarded([3, 64, 256])[..., :64]
    k = target.guarded([3, 2624])[:, :128].view(3, 2, 64)
    assert (q.stride(), k.stride()) == ((16384, 256, 1), (2624, 64, 1))
    target.check_rotary(q, k, target.table(64), target.positions(3), inplace=True)


def test_angles_survive_autocast_and_tf32(target):
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(target.device, torch.bfloat16):
            table = target.table(2, 4096)
    finally:
        torch.set_float32_matmul_precision(precision)
    rotated, _ = target.check_rotary(target.tensor([[[1.0, 0.0]]] * 3), None, table, target.tensor([256, 257, 2049]))
    assert_values(rotated.squeeze(1), [[-0.0398, -0.9992], [0.8193, -0.5734], [0.7766, 0.6300]])


def test_a_table_built_on_meta_is_whole_after_loading(target):
    with torch.device("meta"):
        model = torch.nn.ModuleDict({"table": rd.RopeTable.build(4, 8), "linear": torch.nn.Linear(1, 1, bias=False)})
    model.to_empty(device=target.device).load_state_dict({"linear.weight": torch.ones(1, 1)})
    rotated, _ = target.check_rotary(target.tensor([[X]]), None, model["table"], target.tensor([1]))
    assert_values(rotated, HALF_AT_1)


@pytest.mark.slow
def test_offsets_past_2_to_the_31(target):
    """Few of these pages are touched, so on the CPU the buffer costs only address space."""
    buffer = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=target.device)
    for width in (4, 16):
        q = buffer.as_strided((3, 1, width), (2**30, width, 1))
        small = q.copy_(torch.arange(1, width + 1)).clone()
        arguments = None, target.table(width), target.tensor([1, 1, 1])
        rd.rotary_embedding(q, *arguments, inplace=True, backend=target.backend)
        assert torch.equal(q, target.check_rotary(small, *arguments)[0])

        cache = rd.KVCache(q, buffer.as_strided(q.shape, q.stride(), 32))
        rd.append_kv(small[:1], -small[:1], cache, target.tensor([2]), backend=target.backend)
        assert torch.equal(cache.k[2], small[0])
        assert torch.equal(cache.v[2], -small[0])
