"""Every kind of job through a recent hipRTC, which knows chips that Debian's does not. `ci/compile-hiprtc` runs it."""

import ctypes
import os
from unittest import mock

import pytest

from rope_dispatch.backends import hip, pytorch
from rope_dispatch.backends._abi.describe import kind_of
from rope_dispatch.backends._gpu.forms import INDEX_KERNEL_NAMES, INDEX_SOURCE, compiled, compiled_source, kernel_name
from rope_dispatch.backends._gpu.tiling import tilings_for
from rope_dispatch.backends.features import features_of
from rope_dispatch.backends.hip.toolchain import hiprtc

from ..conformance.test_generated import check_generated_calls
from ..support.harness import Target
from ..support.sample_kinds import sample_tilings

CHIPS = ["gfx90a", "gfx942", "gfx1100"]
GENERATED_CALLS = 900  # about 30 calls share a kind


@pytest.fixture(params=CHIPS)
def chip(request, monkeypatch, tmp_path):
    monkeypatch.setenv("ROPE_DISPATCH_CACHE_DIR", str(tmp_path))
    return request.param


def compiler_for(chip):
    return hiprtc(ctypes.CDLL(os.environ["HIPRTC"]), chip)


def assert_holds(image, chip, *kernels):
    assert image.startswith(b"\x7fELF") and f"amdgcn-amd-amdhsa--{chip}".encode() in image
    assert [name for name in kernels if f"{name}.kd".encode() not in image] == []


def test_each_sample_kind_at_each_width(chip):
    for tilings in sample_tilings():
        for tiling in tilings:
            assert_holds(compiled(compiler_for(chip), tiling), chip, kernel_name(tiling))


def test_the_index_kernels(chip):
    assert_holds(compiled_source(compiler_for(chip), INDEX_SOURCE), chip, *INDEX_KERNEL_NAMES)


def test_the_kinds_of_generated_calls(chip):
    """Each chip gets calls of its own, and the widths of chunk take turns."""
    with mock.patch.object(pytorch.backend, "run", wraps=pytorch.backend.run) as run:
        check_generated_calls(Target("torch", "cpu", defers_faults=False), GENERATED_CALLS, shard=CHIPS.index(chip))
    jobs = [call.args[0] for call in run.call_args_list if features_of(call.args[0]) <= hip.backend.serves]
    kinds = {bytes(kind): kind for kind in map(kind_of, jobs)}
    assert len(kinds) >= 20
    for turn, tilings in enumerate(map(tilings_for, kinds.values())):
        tiling = tilings[turn % len(tilings)]
        assert_holds(compiled(compiler_for(chip), tiling), chip, kernel_name(tiling))
