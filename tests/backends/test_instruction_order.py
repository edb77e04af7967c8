"""`keep_order` outlasts NVIDIA's assembler: the SASS has the order that contributing/tuning.md gives."""

import re
import subprocess

import pytest
import torch

import rope_dispatch as rd
from rope_dispatch.backends._gpu.forms import compiled
from rope_dispatch.backends._gpu.tiling import moves_whole_vectors
from rope_dispatch.backends.cuda.toolchain import nvrtc

from ..support.sample_kinds import recorded_tilings

pytestmark = pytest.mark.slow
# In sm_90's SASS. After the wait, this kernel multiplies in 64 bits only to find an address.
WAIT, LOAD, SHUFFLE, STORE, ADDRESS = "ACQBULK", "LDG", "SHFL", "STG", "IMAD.WIDE"


def decoding_step():
    """The tiling for few tokens of an append with q and k norms, at Qwen3-8B's sizes."""
    q, k, v = (torch.ones(2, heads, 128, dtype=torch.bfloat16) for heads in (32, 8, 8))
    cache = rd.KVCache(*torch.zeros(2, 2, 16, 8, 128, dtype=torch.bfloat16))
    norm, table, indices = rd.HeadNorm(q[0, 0]), rd.RopeTable.build(128, 2), torch.arange(2)
    with recorded_tilings() as tilings:
        rd.append_kv(k, v, cache, indices, table, indices, q=q, q_norm=norm, k_norm=norm)
    tiling = tilings[-1][1]
    assert tiling.chunk > 1 and not moves_whole_vectors(tiling)
    return tiling


@pytest.fixture(scope="module")
def sass_of(nvrtc_library, tmp_path_factory):
    nvdisasm = pytest.importorskip("triton").knobs.nvidia.nvdisasm.path
    cubin = tmp_path_factory.mktemp("sass") / "kernel.cubin"

    def disassembled(tiling):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("ROPE_DISPATCH_CACHE_DIR", str(cubin.parent))
            cubin.write_bytes(compiled(nvrtc(nvrtc_library, 90), tiling))
        return subprocess.check_output([nvdisasm, "--print-code", cubin], text=True)

    return disassembled


@pytest.fixture(scope="module")
def steps(sass_of):
    """A decoding step's instructions of those five kinds, in order."""
    return re.findall(rf"\b({'|'.join((WAIT, LOAD, SHUFFLE, STORE, ADDRESS))})\b", sass_of(decoding_step()))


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


@pytest.mark.parametrize("style", ["half", "interleaved"])
def test_a_long_call_loads_its_source_before_it_computes_angles(sass_of, style):
    q, k = torch.ones(2, 16, 64, dtype=torch.bfloat16).split([14, 2], dim=1)
    table = rd.RopeTable.build(64, 2, style=style, stored=False)
    with recorded_tilings() as tilings:
        rd.rotary_embedding(q, k, table, torch.arange(2), inplace=True)
    tiling = tilings[-1][0]
    assert moves_whole_vectors(tiling) and not tiling.shares_angles
    sass = sass_of(tiling)
    # In place, the source's addresses are those that the first two stores use.
    sources = re.findall(rf"{STORE}.*(\[R.*\])", sass)[:2]
    early = re.findall(rf"{LOAD}\.E\.128.*(\[R.*\])", sass[: sass.index("FFMA")])
    assert sorted(early[:2]) == sorted(sources)
