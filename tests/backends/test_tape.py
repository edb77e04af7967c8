"""On an accelerator, the `torch` backend replays a call from a tape of its ops. `test_ascend.py` has `ascend`'s."""

import weakref
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

import rope_dispatch as rd
from rope_dispatch.backends._replay.tape import Recorder
from rope_dispatch.backends._torch.devices import outside_modes

from ..support.harness import FP4, forget_faults

pytestmark = pytest.mark.targets("torch-deferred", "torch-gpu", "torch-npu")


def step(target, dtype, positions, slots):
    """Every tensor is new, so only a tape that follows its arguments passes."""
    q, k, v = target.guarded([4, 8, 32], torch.bfloat16).split([4, 2, 2], dim=1)
    width, is_coded = 16 if dtype == FP4 else 32, dtype.itemsize == 1
    scales = {name: rd.DynamicScales(target.guarded([3, 2, 4, 2])) for name in ("k_scale", "v_scale") if is_coded}
    cache = rd.KVCache(*(target.guarded([3, 2, 4, width], dtype) for _ in "kv"), layout="hnd", **scales)
    arguments = k, v, cache, target.tensor(slots), target.table(16, style="interleaved"), target.tensor(positions), q
    target.check_append(*arguments, k_norm=target.norm(32), inplace=True)
    forget_faults()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, FP4], ids=str)
def test_a_tape_follows_new_tensors_and_indices(target, dtype):
    step(target, dtype, [0, 1, 2, 3], [0, 1, 2, 3])
    with mock.patch("rope_dispatch.backends.pytorch._run_block", side_effect=AssertionError("no tape ran")):
        step(target, dtype, [9, -1, 64, 3], [-1, 7, 2, 12])
        step(target, dtype, [9, 8, 7, 6], [-1, -1, -1, -1])


def launches_of(call):
    """The ops of a replay, but for its views."""
    for _ in range(2):
        call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    names = [event.name for event in profile.events() if event.cpu_parent is None]
    return [name for name in names if name.startswith("aten::") and name != "aten::as_strided"]


@pytest.mark.targets("torch-deferred")
@pytest.mark.parametrize(("tokens", "budget"), [(1, 29), (4096, 26)])
def test_the_launches_of_a_serving_step(target, tokens, budget):
    q, k, v = target.guarded([tokens, 4, 8], torch.bfloat16).split([2, 1, 1], dim=1)
    cache = rd.KVCache(*(target.guarded([256, 16, 1, 8], torch.bfloat16) for _ in "kv"), layout="nhd")
    table = rd.RopeTable.from_cos_sin_cache(target.guarded([64, 8]))
    arguments = k, v, cache, target.slots(tokens, below=4096), table, target.positions(tokens)
    assert 0 < len(launches_of(lambda: rd.append_kv(*arguments, q=q, inplace=True, backend="torch"))) <= budget


@pytest.mark.parametrize("style", ["half", "interleaved"])
@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("inverse", [False, True])
def test_a_tape_joins_only_tensors_that_still_lie_together(target, style, tokens, inverse):
    def check(q, k, cos, sin):
        table, positions = rd.RopeTable(cos, sin, style=style), target.positions(tokens, below=tokens)
        target.check_rotary(q, k, table, positions, inplace=True, inverse=inverse, rotary_offset=2)

    def neighbours():
        return *target.guarded([tokens, 4, 12]).split([2, 2], dim=1), *target.guarded([tokens, 8]).chunk(2, dim=1)

    for _ in range(2):
        check(*neighbours())
    check(*(neighbours()[place] for place in range(4)))


@pytest.mark.targets("torch-deferred", "torch-gpu")
def test_neighbours_with_storages_of_their_own_do_not_take_the_tape(target):
    source, table, positions = target.guarded([3, 4, 8]), target.table(8), target.positions(3)

    def rotated(wrap):
        q, k = map(wrap, (both := source.clone()).split([2, 2], dim=1))
        rd.rotary_embedding(q, k, table, positions, inplace=True, backend="torch")
        return both

    expected = [rotated(lambda part: part) for _ in range(3)][-1]
    torch.testing.assert_close(rotated(torch.from_dlpack), expected)


def test_a_k_that_is_rotated_with_q_gets_a_new_version(target):
    q, k = (part.data for part in target.guarded([3, 4, 8]).split([2, 2], dim=1))
    table, positions = target.table(8), target.positions(3)
    for _ in range(3):
        version = k._version
        rd.rotary_embedding(q, k, table, positions, inplace=True, backend="torch")
        assert k._version > version


def test_a_tape_records_a_fault_and_stops_at_an_earlier_one(target):
    q, table = target.guarded([2, 1, 8]), target.table(8)
    for position in (0, 1, 2, 64):
        rd.rotary_embedding(q, None, table, target.tensor([position, 0]), backend="torch")[0].cpu()
    with pytest.raises(IndexError, match="position"):
        rd.rotary_embedding(q, None, table, target.tensor([0, 0]), backend="torch")
        rd.check_indices()


def test_another_int_position_does_not_take_the_tape(target):
    q, table = target.guarded([2, 1, 8]), target.table(8)
    for position in (3, 3, 4, 3):
        target.check_rotary(q, None, table, position, layout="thd")


def test_a_tape_holds_no_tensor_and_frees_each_result_after_its_last_use():
    source, output = torch.arange(6.0), torch.zeros(2)
    with Recorder([source, output]) as recorder:
        output.copy_(source.view(3, 2)[1].add(1).add(1).add(1).add(1))
    tape, held, results = recorder.tape(), weakref.ref(source), []
    del source

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            assert sum(result() is not None for result in results) <= 1
            if isinstance(result := function(*args, **(kwargs or {})), torch.Tensor):
                results.append(weakref.ref(result))
            return result

    inputs = [torch.arange(10.0)[4:], output]
    with Watcher():
        tape.run(inputs)
    assert (output.tolist(), held(), len(results)) == ([10, 11], None, 6)


def test_code_that_reads_another_tensor_gets_no_tape():
    given, other = torch.zeros(2), torch.ones(2)
    with Recorder([given]) as recorder:
        given.add_(other)
    assert recorder.tape() is None


def test_code_that_the_recorder_cannot_see_gets_no_tape():
    given = torch.zeros(2)
    with outside_modes(), Recorder([given]) as recorder:
        given.add_(1)
    assert recorder.tape() is None
