"""A call like an earlier valid one skips validation, and no other call does."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch._ops import run as running
from rope_dispatch._routes import training
from rope_dispatch.backends._replay.python import PythonReplayer

from ..conformance.test_append_mla import make_cache
from ..conformance.test_norm import check_gradients, learned_norm
from ..support import formats
from ..support.reading import check_move

NATIVE = "cpu-cpu", "cuda-emulated", "cuda-gpu", "hip-gpu", "triton-gpu"
IN_PYTHON = "cuda-python", "torch-cpu", "torch-deferred", "torch-gpu", "ascend-modelled", "ascend-npu"
pytestmark = pytest.mark.targets(*NATIVE, *IN_PYTHON)
any_token_count = pytest.mark.compiled_launcher  # a replay in Python is for one count of tokens


@pytest.fixture(autouse=True)
def _on_the_target(target, monkeypatch):
    monkeypatch.setattr(running, "replays", ())
    with rd.use_backend(target.backend):
        yield


@pytest.fixture
def validations():
    with mock.patch.object(running, "run_checked", wraps=running.run_checked) as validate:
        yield validate


def test_new_tensors_and_int_positions_are_replayed(target, validations):
    table, counts = target.table(16), []
    for first in (0, 60, 7):
        target.check_rotary(target.guarded([4, 3, 16]), None, table, first, layout="thd")
        validations.reset_mock()
        rd.rotary_embedding(target.guarded([4, 3, 16]), None, table, 60 - first, layout="thd")
        counts.append(validations.call_count)
    assert counts == [0, 0, 0]
    with pytest.raises(IndexError, match="61"):
        rd.rotary_embedding(target.guarded([4, 3, 16]), None, table, 61, layout="thd")


@pytest.mark.targets(*NATIVE)
@any_token_count
def test_fewer_tokens_are_replayed(target, validations):
    table = target.table(16)
    rd.rotary_embedding(target.guarded([40, 3, 16]), None, table, 0, layout="thd")
    validations.reset_mock()
    for tokens in range(2, 25):
        q = target.guarded([tokens, 3, 16])
        rotated, _ = rd.rotary_embedding(q, None, table, tokens, layout="thd")
        assert not validations.called
        torch.testing.assert_close(
            rotated, rd.rotary_embedding(q, None, table, tokens, layout="thd", backend="torch")[0]
        )
        validations.reset_mock()


@pytest.mark.targets(*NATIVE[1:])
@pytest.mark.compiled_launcher  # the `cpu` backend has no other
def test_backends_that_take_turns_are_all_replayed(target, validations):
    table, q = target.table(16), target.guarded([4, 3, 16])
    cpu_table, cpu_q = rd.RopeTable(table.cos.cpu(), table.sin.cpu(), style=table.style), q.cpu()
    validated = []
    for _ in range(3):
        validations.reset_mock()
        rotated, _ = rd.rotary_embedding(q, None, table, 0, layout="thd")
        wanted, _ = rd.rotary_embedding(cpu_q, None, cpu_table, 0, layout="thd", backend="cpu")
        validated.append(validations.call_count)
        torch.testing.assert_close(rotated.cpu(), wanted)
    assert validated[1:] == [0, 0]


def test_a_replay_returns_the_very_tensors_that_it_was_given(target):
    k, v, slots = target.guarded([4, 2, 16]), target.guarded([4, 2, 16]), target.slots(4, below=8)
    cache, table = rd.KVCache(*target.guarded([2, 8, 2, 16])), target.table(16)
    for q in (k, k.view_as(k), None, None):
        outputs = rd.append_kv(k, v, cache, slots, q=q)
        assert outputs[0] is q
        assert outputs[1] is k
    for _ in range(2):
        q, k = target.guarded([4, 3, 16]), target.guarded([4, 2, 16])
        outputs = rd.append_kv(k, v, cache, slots, table, slots, q=q, inplace=True)
        assert outputs[0] is q
        assert outputs[1] is k


def test_a_training_step_is_replayed_forward_and_backward(target):
    q, kv, k_pe = (target.guarded(shape).requires_grad_() for shape in ([4, 2, 24], [4, 2, 32], [4, 8]))
    table, positions = target.table(8), target.positions(4)

    def step():
        for outputs in (rd.rotary_embedding(q, kv, table, positions), rd.mla_rope(q, kv, k_pe, table, positions)):
            torch.autograd.grad(outputs, (q, kv), [output.detach() for output in outputs])

    step()
    with mock.patch(
        "rope_dispatch._ops.tokens.TokenGrid.__init__", side_effect=AssertionError("it was validated again")
    ):
        step()


@pytest.mark.targets(*NATIVE)
@any_token_count
def test_a_training_plan_serves_other_weights_positions_and_token_counts(target):
    table, routed = target.table(16), []
    with mock.patch.object(training, "run", wraps=training.run) as route:
        for tokens, first in ((9, 0), (9, 5), (4, 60), (12, 1)):
            q, k = (target.guarded([tokens, heads, 16]).requires_grad_() for heads in (3, 2))
            norms = learned_norm(target, 16), target.norm(16)
            outputs = rd.rotary_embedding(q, k, table, first, layout="thd", q_norm=norms[0], k_norm=norms[1])
            gradients = [torch.randn_like(q), torch.randn_like(k)]
            check_gradients(target, outputs, [q, k], norms, gradients, "thd", table, first)
            routed.append(route.call_count)
    assert routed[0] == routed[-1]


def test_a_training_plan_in_place_still_refuses_a_leaf(target):
    table, positions, leaf = target.table(16), target.positions(4), target.guarded([4, 2, 16]).requires_grad_()
    for _ in range(2):
        rd.rotary_embedding(leaf * 1, None, table, positions, inplace=True)
    leaf = leaf.detach().clone().requires_grad_()
    before = leaf.detach().clone()
    with pytest.raises(RuntimeError, match="q is a leaf"):
        rd.rotary_embedding(leaf, None, table, positions, inplace=True)
    assert torch.equal(leaf, before)


def test_a_training_plan_keeps_no_tensor_alive(target):
    q, norm = target.guarded([4, 2, 16]).requires_grad_(), learned_norm(target, 16)
    released = [torch.multiprocessing.reductions.StorageWeakRef(it.untyped_storage()) for it in (q, norm.weight)]
    for _ in range(2):
        rd.rotary_embedding(q, None, target.table(16), target.positions(4), q_norm=norm)[0].sum().backward()
    del q, norm
    assert all(it.expired() for it in released)


@pytest.mark.parametrize("name", ["bf16", "fp8 by head", "nvfp4", "fp8_ds_mla"])
@pytest.mark.parametrize(("moves", "shifts"), [(True, None), (True, int), (False, int), (True, list)])
def test_moves_of_other_caches_counts_and_shifts_are_replayed(target, validations, name, moves, shifts):
    table = shifts and target.table(64)
    for count, shift in ((9, 3), (9, -63), (5, 63), (1, -1)):
        count = 9 if running.replays and isinstance(running.replays[0], PythonReplayer) else count
        caches, (source, destination) = (
            [formats.make_cache(target, name) for _ in range(3)],
            target.slots(2, count, below=24),
        )
        shift = shifts and (shift if shifts is int else target.tensor([shift] * count))
        check_move(target, caches, source.clone(), destination.clone() if moves else None, table, shift)
        assert validations.call_count <= 1


def test_a_move_is_replayed_for_layers_with_other_strides(target, validations):
    for _ in range(2):
        caches = [rd.KVCache(*target.guarded([2, 24, 2, width])[..., :16]) for width in (16, 32, 16)]
        check_move(target, caches, target.tensor([1, 2, 3]), target.tensor([2, 3, 4]), target.table(16), -2)
    assert validations.call_count <= 1


def test_a_replayed_move_refuses_a_shift_past_the_table(target):
    caches, slots, table = [formats.make_cache(target, "bf16")], target.tensor([1, 2]), target.table(64)
    for shift in (63, -63):
        rd.move_tokens(caches, slots, table=table, shift=shift)
    for shift in (64, -64):
        with pytest.raises(IndexError, match=f"shift is {shift}"):
            rd.move_tokens(caches, slots, table=table, shift=shift)


def test_a_replayed_move_leaves_the_originals_of_lazy_clones(target):
    originals, source, destination = (
        [torch.randn(8, 2, 16).to(target.device) for _ in range(3)],
        *target.tensor([[1], [5]]),
    )
    before = [it.clone() for it in originals]
    for _ in range(3):
        caches = [rd.KVCache(it.clone(), None) for it in originals]
        for cache, original in zip(caches, originals, strict=True):
            cache.k.data = torch._lazy_clone(original)
        rd.move_tokens(caches, source, destination)
        assert all(torch.equal(cache.k[5], cache.k[1]) for cache in caches)
    assert all(map(torch.equal, originals, before))


def test_more_tokens_may_overlap_where_fewer_did_not(target):
    buffer, table = target.guarded([16, 1, 16]), target.table(16)

    def rotate(tokens):
        q, k = (buffer.as_strided((tokens, 1, 16), (32, 16, 1), buffer.storage_offset() + at) for at in (0, 128))
        rd.rotary_embedding(q, k, table, layout="thd", inplace=True)

    rotate(4)
    with pytest.raises(ValueError, match="overlaps"):
        rotate(5)


def test_a_changed_table_or_tensor_is_seen(target):
    q, table, positions = target.guarded([4, 4, 16]), target.table(16), target.positions(4)
    target.check_rotary(q, None, table, positions)
    table.style = "interleaved"
    target.check_rotary(q, None, table, positions)
    target.check_rotary(q.transpose_(0, 1), None, table, positions)


@pytest.mark.backends("cpu", "cuda", "hip", "triton")
def test_the_choice_of_backend_is_not_replayed(target, validations):
    arguments = target.guarded([4, 2, 16]), None, target.table(16), target.positions(4)
    rd.rotary_embedding(*arguments)
    validations.reset_mock()
    with rd.use_backend("torch"):
        rd.rotary_embedding(*arguments)
    assert validations.called


def test_no_tensor_is_kept_alive(target):
    q = target.guarded([4, 2, 16])
    released = torch.multiprocessing.reductions.StorageWeakRef(q.untyped_storage())
    for _ in range(2):
        rd.rotary_embedding(q, None, target.table(16), target.positions(4), inplace=True)
    del q
    assert released.expired()


def test_fewer_tokens_with_other_strides_of_the_output_or_another_alignment(target):
    heads_first, table = target.guarded([3, 9, 40]), target.table(32)
    for tokens, first in ((9, 0), (5, 0), (5, 1), (1, 1), (9, 4)):
        q = heads_first[:, :tokens, first : first + 32].transpose(0, 1)
        target.check_rotary(q, None, table, target.positions(tokens))


def test_fewer_tokens_in_appends_and_in_a_norms_backward(target):
    table, cache = target.table(32), make_cache(target, torch.float8_e4m3fn)
    norm = learned_norm(target, 48)
    for tokens in (20, 3, 17, 1):
        tensors = target.guarded([tokens, 64]), target.guarded([tokens, 32]), cache, target.slots(tokens, below=24)
        q, positions = target.guarded([tokens, 3, 48]), target.positions(tokens)
        target.check_append_mla(*tensors, table, positions, q=q)
        outputs = rd.rotary_embedding(q.requires_grad_(), None, table, positions, q_norm=norm)[:1]
        check_gradients(target, outputs, [q], [norm], [torch.randn_like(q)], "thd", table, positions)


@pytest.mark.targets("cpu-cpu")
def test_a_small_rotation_on_the_cpu_is_replayed_with_its_indices_still_checked(target, validations):
    table, q = target.table(16), target.guarded([1, 3, 16])
    rd.rotary_embedding(q, None, table, target.tensor([3]))
    validations.reset_mock()
    rd.rotary_embedding(q.clone(), None, table, target.tensor([63]))
    assert not validations.called
    target.check_rotary(q, None, table, target.tensor([-1]))
    with pytest.raises(IndexError, match=r"positions\[0\] is 64"):
        rd.rotary_embedding(q, None, table, target.tensor([64]))


@pytest.mark.targets("cpu-cpu")
@pytest.mark.parametrize("style", ["half", "interleaved"])
@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_a_replay_on_the_cpu_has_the_first_calls_bits_and_its_own_memory(validations, style, inverse, dtype, mode):
    def rotate(qk):
        return rd.rotary_embedding(qk[:, :3], qk[:, 3:], table, 7, layout="thd", rotary_offset=4, inverse=inverse)

    table, (qk, other) = rd.RopeTable.build(16, 64, style=style), torch.randn(2, 5, 4, 28, dtype=dtype)
    with mode():
        first, replayed, _ = rotate(qk), rotate(qk), rotate(other)
    assert validations.call_count == 1
    torch.testing.assert_close(replayed, first, atol=0, rtol=0)


@pytest.mark.targets("cpu-cpu")
def test_threads_replay_on_the_cpu_at_once(target):
    table, positions = target.table(128), target.positions(16)

    def is_steady(q):
        first, _ = rd.rotary_embedding(q, None, table, positions)
        return all(torch.equal(rd.rotary_embedding(q, None, table, positions)[0], first) for _ in range(300))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_steady, torch.randn(4, 16, 8, 128)))
