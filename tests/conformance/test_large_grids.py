"""The native kernels that only many tokens reach."""

import pytest
import torch

import rope_dispatch as rd

from ..support.harness import DTYPES, STYLES, as_if_many_tokens
from .test_bad_indices import expect_fault
from .test_fusion import OPTIONS, step
from .test_gradients import check_mla, leaves, like

pytestmark = [pytest.mark.backends("cuda", "hip"), pytest.mark.slow]
every_style = pytest.mark.parametrize("style", STYLES)
TOKENS = 301


@pytest.fixture(autouse=True)
def _many_tokens(target):
    with as_if_many_tokens():
        yield


@every_style
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64, None], ids=str)
def test_rotation(target, index_dtype, dtype, style):
    q, k = target.guarded([TOKENS, 1, 48], dtype), target.guarded([TOKENS, 1, 32], dtype)
    positions = 3 if index_dtype is None else target.positions(TOKENS, dtype=index_dtype)
    flipped = index_dtype is torch.int32
    table = target.table(32, TOKENS + 3, style)
    target.check_rotary(q, k, table, positions, layout="thd", inverse=flipped, inplace=flipped)


@every_style
@pytest.mark.parametrize(
    "options",
    [["partial"], ["inplace"], ["fp8"], ["norm"], ["norm", "fp8", "partial", "inplace"], OPTIONS],
    ids="+".join,
)
def test_an_append_with_padding_and_bad_indices(target, options, style):
    arguments = step(target, options, style, tokens=TOKENS, heads=(1, 1))
    arguments["slots"][1], arguments["positions"][..., -1] = 3 * TOKENS, 2**32
    expect_fault(target, target.check_append, r"position.*slot", **arguments)


@every_style
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", [[], ["fp8", "partial", "inplace"]], ids="+".join)
def test_norms_in_the_dtype_of_the_heads(target, options, dtype, style):
    arguments = step(target, options, style, tokens=TOKENS, dtype=dtype, heads=(1, 1))
    width = arguments["q"].shape[-1]
    norms = {"q_norm": target.norm(width, dtype), "k_norm": target.norm(width, dtype, weight_offset=1.0)}
    arguments["slots"][1], arguments["positions"][-1] = 3 * TOKENS, 64
    expect_fault(target, target.check_append, r"position.*slot", **arguments, **norms)


def test_an_append_without_a_table(target):
    target.check_append(**step(target, [], tokens=TOKENS, heads=(1, 1)) | dict.fromkeys(["q", "table", "positions"]))


# Enough threads that the first tokens prefetch later ones' table rows. The emulator cannot prefetch.
@pytest.mark.places("gpu")
class TestLookahead:
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
    @pytest.mark.parametrize("options", [["inplace"], ["fp8"], ["norm"], OPTIONS], ids="+".join)
    def test_bad_positions_in_the_tokens_ahead(self, target, options, dtype):
        arguments = step(target, options, tokens=3501, dtype=dtype, heads=(28, 2))
        arguments["positions"][..., -3:] = target.tensor([2**31 - 1, -(2**40), 64])
        expect_fault(target, target.check_append, "position", **arguments)

    @pytest.mark.parametrize("table_dtype", [torch.bfloat16, torch.float32], ids=str)
    def test_batches_and_a_row_longer_than_is_prefetched(self, target, table_dtype):
        table = rd.RopeTable(*target.guarded([2, 64, 160], table_dtype))
        positions = target.positions(499, 7, dtype=torch.int32).T
        target.check_rotary(target.guarded([7, 499, 3, 320], torch.bfloat16), None, table, positions, layout="bshd")

    def test_mla_and_its_sum(self, target):
        inputs = leaves(target, [2101, 6, 192], [2101, 3, 256], [2101, 64], dtype=torch.bfloat16)
        table, positions = target.table(64, style="interleaved_to_half"), target.positions(2101)
        target.check_mla(*(it.detach() for it in inputs), table, positions)
        outputs = rd.mla_rope(*inputs, table, positions, backend=target.backend)
        check_mla(target, outputs, inputs, like(target, outputs), "thd", table, positions)
