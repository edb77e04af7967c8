"""`keep_order` outlasts NVIDIA's assembler: a decoding step's SASS has the order that contributing/tuning.md gives."""

import re
import subprocess
from unittest import mock

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch.backends._abi.describe import kind_of
from rope_dispatch.backends._gpu.forms import compiled
from rope_dispatch.backends._gpu.tiling import moves_whole_vectors, tilings_for
from rope_dispatch.backends.cuda.toolchain import nvrtc
from rope_dispatch.backends.pytorch import backend

pytestmark = pytest.mark.slow
# In sm_90's SASS. After the wait, this kernel multiplies in 64 bits only to find an address.
WAIT, LOAD, SHUFFLE, STORE, ADDRESS = "ACQBULK", "LDG", "SHFL", "STG", "IMAD.WIDE"


def decoding_step():
    """The tiling for few tokens of an append with q and k norms, at Qwen3-8B's sizes."""
    q, k, v = (torch.ones(2, heads, 128, dtype=torch.bfloat16) for heads in (32, 8, 8))
    cache = rd.KVCache(*torch.zeros(2, 2, 16, 8, 128, dtype=torch.bfloat16))
    norm, table, indices = rd.HeadNorm(q[0, 0]), rd.RopeTable.build(128, 2), torch.arange(2)
    with mock.patch.object(backend, "run", wraps=backend.run) as run:
        rd.append_kv(k, v, cache, indices, table, indices, q=q, q_norm=norm, k_norm=norm, backend="torch")
    tiling = tilings_for(kind_of(run.call_args.args[0]))[1]
    assert tiling.chunk > 1 and not moves_whole_vectors(tiling)
    return tiling


@pytest.fixture(scope="module")
def steps(nvrtc_library, tmp_path_factory):
    """The kernel's instructions of those five kinds, in order."""
    nvdisasm = pytest.importorskip("triton").knobs.nvidia.nvdisasm.path
    cubin = tmp_path_factory.mktemp("sass") / "kernel.cubin"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROPE_DISPATCH_CACHE_DIR", str(cubin.parent))
        cubin.write_bytes(compiled(nvrtc(nvrtc_library, 90), decoding_step()))
    sass = subprocess.check_output([nvdisasm, "--print-code", cubin], text=True)
    return re.findall(rf"\b({'|'.join((WAIT, LOAD, SHUFFLE, STORE, ADDRESS))})\b", sass)


def test_the_sources_address_is_found_before_the_wait(steps):
    wait = steps.index(WAIT)
    assert ADDRESS in steps[:wait]
    assert steps[wait + 1] == LOAD


def test_every_load_goes_out_before_any_shuffle(steps):
    first_shuffle = steps.index(SHUFFLE)
    assert LOAD in steps[:first_shuffle]
    assert LOAD not in steps[first_shuffle:]


def test_the_sinks_addresses_are_found_before_the_norm(steps):
    after_loads = steps[steps.index(SHUFFLE) :]
    assert STORE in after_loads
    assert ADDRESS not in after_loads
