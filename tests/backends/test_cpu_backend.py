"""What is particular to the `cpu` backend: threads, instruction sets, and its build."""

import platform
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils import cpp_extension

import rope_dispatch as rd
from rope_dispatch.backends import cpu
from rope_dispatch.backends._build import build
from rope_dispatch.backends._replay import compiled
from rope_dispatch.backends.cpu import toolchain

from ..support.harness import Snapshot, bits
from ..support.processes import ROTATE, run_forked, run_python

on_the_cpu = pytest.mark.targets("cpu-cpu")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it is about x86-64")
TOKENS = 301  # enough for five threads


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def every_kind_of_result():
    """Of a training step, an append in which many tokens share a slot, a move that does too, and a gather."""
    torch.manual_seed(0)
    q, k, weight = (torch.randn(shape).requires_grad_() for shape in ([TOKENS, 8, 128], [TOKENS, 4, 128], [128]))
    table, positions, slots = rd.RopeTable.build(128, 64), torch.randint(64, [TOKENS]), torch.randint(-1, 40, [TOKENS])
    norms = {
        "q_norm": rd.HeadNorm(weight),
        "k_norm": rd.HeadNorm(weight, bias=weight, centered=True, across_heads=True),
    }
    outputs = rd.rotary_embedding(q, k, table, positions, **norms, backend="cpu")
    results = [*outputs, *torch.autograd.grad(outputs, (q, k, weight), (q.detach(), k.detach()))]
    codes, scales = torch.zeros(2, 2, 40, 4, 128, dtype=torch.int8), torch.zeros(2, 2, 40, 4, 2)
    caches = [
        rd.KVCache(*own, k_scale=rd.DynamicScales(k_scales), v_scale=rd.DynamicScales(v_scales))
        for own, (k_scales, v_scales) in zip(codes, scales, strict=True)
    ]
    with torch.no_grad(), rd.use_backend("cpu"):
        for cache, v in zip(caches, q.chunk(2, dim=1), strict=True):
            rd.append_kv(k, v, cache, slots, table, positions)
        rd.move_tokens(caches, slots, slots.roll(1), table=table, shift=-3)
        return [*results, codes, scales, *caches[1].gather(slots)]


@pytest.mark.parametrize("threads", [2, 5])
def test_results_do_not_depend_on_the_thread_count(set_threads, threads):
    set_threads(1)
    alone = every_kind_of_result()
    set_threads(threads)
    for one, many in zip(alone, every_kind_of_result(), strict=True):
        assert torch.equal(bits(one.detach()), bits(many.detach()))


@on_the_cpu
def test_many_threads_meet_the_oracle(target, set_threads):
    set_threads(3)
    q, k, v = target.guarded([TOKENS, 12, 128], torch.bfloat16).split([8, 2, 2], dim=1)
    cache, slots = rd.KVCache(*target.guarded([2, 20, 16, 2, 128], torch.bfloat16)), target.slots(TOKENS, below=320)
    rotation = target.table(128), target.positions(TOKENS)
    target.check_append(k, v, cache, slots, *rotation, q, q_norm=target.norm(128), inplace=True)


def test_of_the_tokens_that_share_a_slot_the_last_is_stored(set_threads):
    set_threads(3)
    new, cache = torch.randn(TOKENS, 8, 128), rd.KVCache(torch.zeros(7, 8, 128), None)
    rd.append_kv(new, None, cache, torch.arange(TOKENS) % 7, backend="cpu")
    assert torch.equal(cache.k, new[-7:])


def test_flushing_denormals_on_the_calling_thread_changes_nothing(set_threads):
    set_threads(2)
    q, table = torch.full((TOKENS, 8, 128), 1e-40), rd.RopeTable.build(128, 1)
    positions = torch.zeros(TOKENS, dtype=torch.int64)
    torch.set_flush_denormal(True)
    try:
        rotated, _ = rd.rotary_embedding(q, None, table, positions, backend="cpu")
        assert q[0, 0, 0] * 1 == 0  # the caller's setting is back
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(rotated, q)


def test_it_takes_torchs_threads_for_large_calls_alone_even_in_a_forked_worker():
    """OpenMP starts its threads at their first work, so their count shows who asked for them."""
    program = """
        import os
        torch.set_num_threads(1)
        table, q, positions = rd.RopeTable.build(128, 1), torch.ones(4096, 8, 128), torch.zeros(4096, dtype=torch.int64)

        def new_threads(tokens):
            before = len(os.listdir("/proc/self/task"))
            rd.rotary_embedding(q[:tokens], None, table, positions[:tokens], inplace=True, backend="cpu")
            print(len(os.listdir("/proc/self/task")) - before, flush=True)

        new_threads(4096)
        if (child := os.fork()) == 0:
            torch.set_num_threads(3)
            new_threads(16)
            new_threads(4096)
            os._exit(0)
        os.waitpid(child, 0)
    """
    assert run_forked(program).stdout.split() == ["0", "0", "2"]


def test_python_threads_make_large_calls_at_once(set_threads):
    set_threads(2)
    table, positions, inputs = rd.RopeTable.build(128, 64), torch.randint(64, [TOKENS]), torch.randn(4, TOKENS, 8, 128)

    def rotate(q):
        return rd.rotary_embedding(q, None, table, positions, backend="cpu")[0]

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(rotate, 8 * list(inputs)))
    assert all(map(torch.equal, results, 8 * list(map(rotate, inputs))))


def test_a_worker_forked_after_the_threads_started_serves_large_calls():
    program = """
        import os, signal
        torch.set_num_threads(2)
        q, table = torch.ones(512, 8, 128), rd.RopeTable.build(128, 512)

        def rotated():
            return rd.rotary_embedding(q, None, table, 0, layout="thd", backend="cpu")[0].numpy().tobytes()

        wanted = rotated()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(rotated() != wanted)
        print(os.waitpid(child, 0)[1])
    """
    assert run_forked(program).stdout == "0\n"


def test_a_worker_forked_during_a_build_does_not_wait_for_its_parents_thread():
    program = """
        import os, signal
        from rope_dispatch.backends.cpu import backend
        with backend._starts._lock:
            if (child := os.fork()) == 0:
                signal.alarm(120)
                os._exit(rd.available_backends("cpu") != ["cpu", "torch"])
        print(os.waitpid(child, 0)[1])
    """
    assert run_forked(program).stdout == "0\n"


@pytest.mark.parametrize("bad", ["positions", "slots"])
def test_a_bad_index_in_the_last_token_of_a_replayed_call_leaves_all_as_it_was(bad):
    q, k, v = torch.randn(TOKENS, 12, 128).split([8, 2, 2], dim=1)
    cache, table = rd.KVCache(*torch.zeros(2, TOKENS, 2, 128)), rd.RopeTable.build(128, TOKENS)
    indices = {"positions": torch.arange(TOKENS), "slots": torch.arange(TOKENS)}
    rd.append_kv(k, v, cache, table=table, q=q, inplace=True, backend="cpu", **indices)
    indices[bad][-1] = TOKENS
    before, versions = Snapshot(q, cache), (q._version, cache.k._version)
    with pytest.raises(IndexError, match=rf"{bad}\[{TOKENS - 1}\] is {TOKENS}"):
        rd.append_kv(k, v, cache, table=table, q=q, inplace=True, backend="cpu", **indices)
    before.assert_unchanged()
    assert (q._version, cache.k._version) == versions


@on_the_cpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_fp32_is_rounded_as_torch_rounds_it(target, dtype):
    """Every value of the dtype, the ties between them, and their neighbours; in whole vectors, and one at a time."""
    values = torch.arange(2**16).short().view(dtype).float()
    ties = bits(values) + (1 << (15 if dtype == torch.bfloat16 else 12))
    new = torch.cat([bits(values), ties - 1, ties, ties + 1]).view(torch.float32)
    for width in (64, 2):
        cache = rd.KVCache(torch.zeros(1, len(new) // width, width, dtype=dtype), None)
        rd.append_kv(new.view(cache.k.shape), None, cache, torch.tensor([0]), backend="cpu")
        torch.testing.assert_close(cache.k.flatten(), new.to(dtype), rtol=0, atol=0, equal_nan=True)


@on_x86
def test_each_instruction_set_has_a_build_of_its_own(monkeypatch):
    names = {}
    for capability in ("AVX512", "AVX2", "DEFAULT", "NO AVX"):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda own=capability: own)
        own = toolchain.cpu_toolchain(toolchain.instruction_set())
        flags = own.host_flags
        assert "-march=x86-64" in flags
        assert [any(name in it for it in flags) for name in ("avx512", "avx")] == [
            "512" in capability,
            capability[0] == "A",
        ]
        names[capability] = build._library_of(own, [])
    assert len({names["AVX512"], names["AVX2"], names["DEFAULT"]}) == 3


@on_x86
@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize(("compiler", "name"), [("c++", "AVX512"), ("clang++-19", "AVX2"), ("clang++-19", "SSE2")])
def test_other_instruction_sets_and_compilers_take_the_source(compiler, name):
    folders = {*(path.parent for path in (*cpu.CPU_SOURCES, *compiled.HEADERS)), sysconfig.get_path("include")}
    includes = [f"-I{it}" for it in folders] + [f"-isystem{it}" for it in cpp_extension.include_paths()]
    (source,) = (path for path in cpu.CPU_SOURCES if path.suffix == ".cpp")
    flags = "-std=c++20", "-fsyntax-only", "-Wall", "-Werror", "-DTORCH_EXTENSION_NAME=trial"
    command = [compiler, *flags, *toolchain.INSTRUCTION_SETS[name], *includes, source]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "cause"), [(None, "there is no C++ compiler"), ("echo out of cheese; exit 1", "out of cheese")]
)
def test_without_a_working_compiler_auto_warns_once_and_forcing_names_the_cause(tmp_path, script, cause):
    compiler = tmp_path / "c++"
    if script is not None:
        compiler.write_text(f'#!/bin/sh\ncase "$*" in *main.cpp*) {script};; esac\nexec c++ "$@"\n')
        compiler.chmod(0o755)
    program = f"""{ROTATE}
    rotate()
    try:
        rotate(backend="cpu")
    except rd.BackendUnavailableError as error:
        print(error)
    """
    result = run_forked(program, {"CXX": compiler, "ROPE_DISPATCH_CACHE_DIR": tmp_path / "cache"})
    assert result.stdout.startswith("torch -1.9841\n" * 2)
    assert cause in result.stdout
    assert result.stderr.count("rope_dispatch falls back to its torch backend") == 1


def test_another_processor_is_told_why(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    assert "x86-64 or aarch64" in cpu.CpuBackend().unavailable(torch.device("cpu"))


@pytest.mark.slow
@pytest.mark.ci
def test_an_unwritable_home_builds_for_the_process_alone_and_for_the_oldest_instructions(tmp_path):
    (tmp_path / "home").touch()
    variables = {"HOME": tmp_path / "home", "XDG_CACHE_HOME": None, "ROPE_DISPATCH_CACHE_DIR": None}
    program = f"""{ROTATE}
    from rope_dispatch._cli import selfcheck
    print(max(selfcheck.worst_error(op, "cpu", torch.device("cpu"), torch.float16) for op in selfcheck.OPS) <= 1)
    """
    result = run_python(program, variables | {"ATEN_CPU_CAPABILITY": "default"})
    assert result.stdout == "cpu -1.9841\nTrue\n"
    assert result.stderr.count("set ROPE_DISPATCH_CACHE_DIR") == 1
