"""GPU time of `append_kv` with norms, fp8 and M-RoPE, and of `append_mla`."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

import rope_dispatch as rd

from .. import contestants, timing
from ..bench import Bench
from ..contestants import FLASHINFER, FLOOR, OURS, SGLANG, rotated
from ..verify import compare
from ..workloads import Layer, Model, Step, random_bfloat16

FP8, NORMED, BY_AXIS = (
    f"{OURS}: {work}" for work in ("rotation + fp8", "norm + rotation + fp8", "the same with M-RoPE")
)
PLAIN_PEER, FP8_PEER = f"{SGLANG}: rotation + bf16", f"{FLASHINFER}: rotation + fp8"
MLA_HEADS, RANK, ROPE, MLA_TOKENS = 128, 512, 64, 16384


def fusion(bench: Bench) -> None:
    ours = functools.partial(contestants.ours_fused, backend=bench.backend, fp8=True)
    entries: contestants.Contestants = {
        FP8: ours,
        FP8_PEER: contestants.flashinfer_append,
        NORMED: functools.partial(ours, normed=True),
        BY_AXIS: functools.partial(ours, normed=True, by_axis=True),
        PLAIN_PEER: contestants.sglang_append,
    }
    if "torch.compile" not in bench.skipped:
        entries["torch.compile: norm + rotation + fp8"] = contestants.compiled_fused
    columns = {}
    for tokens in bench.tokens:
        step = Step(bench.model, tokens)
        times = columns[str(tokens)] = bench.graph_times(entries, step, step.bytes_moved(cache_bytes=1))
        if PLAIN_PEER in times and tokens >= 2048:
            what = f"norm + rotation + fp8, {tokens} tokens, over SGLang's plain store"
            bench.report.target(what, times[NORMED] / times[PLAIN_PEER], 1.1)
        if FP8_PEER in times and tokens >= 2048:
            bench.report.target(f"rotation + fp8, {tokens} tokens, over FlashInfer", times[FP8] / times[FP8_PEER], 1)
    bench.report.table("`append_kv` with q, GPU µs by token count", columns)
    call = entries[NORMED](Layer(Step(bench.model, 32))).run
    bench.report.target("norm + rotation + fp8, kernels in the profiler", len(timing.kernels(call, calls=1)), 1)


def append_mla(bench: Bench) -> None:
    step = Step(Model(MLA_HEADS, 1, ROPE, "interleaved_to_half"), MLA_TOKENS)
    columns: dict[str, dict[str, float]] = {"GPU µs": {}, FLOOR: {}}
    for q_width, inplace, cache_dtype in (
        (RANK + ROPE, True, torch.bfloat16),
        (RANK + ROPE, True, torch.float8_e4m3fn),
        (RANK + ROPE, False, torch.bfloat16),
        (128 + ROPE, True, torch.bfloat16),
        (ROPE, True, torch.bfloat16),
    ):
        name = f"q of {q_width}, {'in place' if inplace else 'out of place'}, {str(cache_dtype).removeprefix('torch.')}"
        calls = [_mla_layer(step, q_width, inplace, cache_dtype, bench.backend) for _ in range(2)]
        channels = 2 * MLA_HEADS * (ROPE if inplace else q_width) + RANK + 2 * ROPE
        floor = MLA_TOKENS * (2 * channels + (RANK + ROPE) * cache_dtype.itemsize + 4 * ROPE) / bench.bandwidth
        columns["GPU µs"][name], columns[FLOOR][name] = timing.graph_microseconds({OURS: calls})[OURS], floor
        bench.report.target(f"append_mla, {name}, over the floor", columns["GPU µs"][name] / floor, 1.25)
    bench.report.table(f"`append_mla`, {MLA_HEADS} heads, {RANK} + {ROPE}, {MLA_TOKENS} tokens", columns)


def _mla_layer(step: Step, q_width: int, inplace: bool, dtype: torch.dtype, backend: str) -> Callable[[], object]:
    """One layer's call, with a joined cache. It has been checked once."""
    q, (latent, k_pe) = (
        random_bfloat16(step.tokens, MLA_HEADS, q_width),
        random_bfloat16(step.tokens, RANK + ROPE).split([RANK, ROPE], dim=1),
    )
    joined = torch.zeros(step.slot_count, RANK + ROPE, dtype=dtype, device="cuda")
    cache = rd.MLACache(*joined.split([RANK, ROPE], dim=1))

    def call() -> tuple[Tensor, Tensor]:
        return rd.append_mla(
            latent, k_pe, cache, step.slots, step.table, step.positions, q=q, inplace=inplace, backend=backend
        )

    cos, sin = step.cos_sin[step.positions, None].double().chunk(2, dim=-1)
    q_pe, keys = (rotated(x.double(), cos, sin, step.model.style) for x in (q[..., -ROPE:], k_pe[:, None]))
    q_out, _ = call()
    stored = joined.view(torch.uint8)[step.slots].view(dtype)
    compare(OURS, (q_out[..., -ROPE:], stored[:, :RANK], stored[:, RANK:]), (q_pe, latent.double(), keys[:, 0]))
    if not torch.equal(q_out[..., :-ROPE], q[..., :-ROPE]):
        raise SystemExit(f"{OURS} changed channels of q that do not rotate")
    return call
