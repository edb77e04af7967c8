"""The kernels as they are compiled for each kind of job, on the emulator. `test_build.py` covers their files."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch.backends._build.build import BuildError

from ..conformance.test_generated import SHARDS, check_generated_calls
from ..conftest import started
from ..support import emulator
from ..support.covering import only_in_full
from ..support.harness import Target

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def backend(emulated_toolkit, copy_launcher, tmp_path_factory):
    cache = copy_launcher(tmp_path_factory.mktemp("cache"))
    return started(emulator.EmulatedBackend(emulated_toolkit, has_jit=True), "cpu", ROPE_DISPATCH_CACHE_DIR=cache)


@pytest.fixture
def specialized(backend, monkeypatch, tmp_path):
    monkeypatch.setenv("ROPE_DISPATCH_CACHE_DIR", str(tmp_path))
    emulator.install(monkeypatch, backend)
    return Target("cuda", "cpu", defers_faults=True)


@pytest.fixture
def compiles(capsys):
    """Counts the compilations since it was last called."""
    return lambda: capsys.readouterr().err.count("emulated nvrtc compiles")


@pytest.mark.parametrize("shard", only_in_full([SHARDS, SHARDS + 1], but=[SHARDS]))
@pytest.mark.ci
def test_generated_calls(specialized, shard, request):
    wanted = 140 if request.config.getoption("--full") else 8
    assert check_generated_calls(specialized, wanted, shard) >= wanted


def test_no_new_token_count_address_stride_or_layer_compiles(specialized, compiles):
    def layer(tokens, misalign=0, spacing=1, page_size=4, eps=1e-6):
        qkv = specialized.guarded([tokens, 7, 32 * spacing], torch.bfloat16, misalign=misalign)[..., ::spacing]
        q, k, v = qkv.split([5, 1, 1], dim=1)
        cache = rd.KVCache(*specialized.guarded([2, tokens, page_size, 1, 32], torch.bfloat16))
        norm, table = rd.HeadNorm(torch.rand(32).bfloat16(), eps), specialized.table(32, 64 + tokens)
        specialized.check_append(k, v, cache, torch.arange(tokens), table, torch.arange(tokens), q, q_norm=norm)

    layer(3)
    assert compiles() == 3  # one for each width of chunk
    for changes in ({}, {"misalign": 1}, {"misalign": 4}, {"spacing": 2}, {"page_size": 3}, {"eps": 0.1}):
        for tokens in (1, 2, 70):
            layer(tokens, **changes)
    assert compiles() == 0


@pytest.mark.ci
def test_threads_may_race_for_a_kind_and_its_file(specialized, tmp_path):
    q, table, start = torch.randn(3, 13, 8), rd.RopeTable.build(8, 8), threading.Barrier(3)

    def rotate(_):
        start.wait()
        return rd.rotary_embedding(q, None, table, layout="thd", backend="cuda")[0]

    expected, _ = rd.rotary_embedding(q, None, table, layout="thd", backend="torch")
    with ThreadPoolExecutor(3) as threads:
        torch.testing.assert_close(list(threads.map(rotate, range(3))), [expected] * 3)
    assert len(list(tmp_path.glob("kernels/*"))) == 3


def test_a_kind_that_cannot_be_compiled_is_declined_alone(specialized):
    def resolution(heads):
        return rd.explain(rd.rotary_embedding, torch.ones(1, heads, 8), None, table, layout="thd", backend="cuda,torch")

    table = rd.RopeTable.build(8, 8)
    with (
        mock.patch.object(emulator.EmulatedCompiler, "compile", side_effect=BuildError("a bug")) as build,
        pytest.warns(RuntimeWarning, match="could not build the native kernel.*a bug") as warned,
    ):
        resolutions = [resolution(heads=211) for _ in range(2)]
    assert build.call_count <= 3  # the widths of chunk, and only for the first call
    assert len(warned) == 1
    assert all(it.backend == "torch" and "a bug" in it.rejected["cuda"] for it in resolutions)
    assert resolution(heads=223).backend == "cuda"
