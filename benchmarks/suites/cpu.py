"""The `torch` backend on the CPU, beside transformers' own function."""

import importlib

import torch

import rope_dispatch as rd

from .. import timing
from ..bench import Bench
from ..contestants import OURS, rotated
from ..verify import compare

PEER, IN_PLACE = "transformers", f"{OURS}, in place"


def cpu(bench: Bench) -> None:
    columns = {}
    for tokens in (1, 4096):
        times = columns[str(tokens)] = timing.eager_microseconds(
            _steps(bench, tokens), 200 if tokens == 1 else 1, False
        )
        for name in (OURS, IN_PLACE):
            bench.report.target(f"{name}, CPU, {tokens} tokens, over transformers", times[name] / times[PEER], 1)
    bench.report.table(f"`rotary_embedding` on the CPU, {torch.get_num_threads()} threads, µs by token count", columns)


def _steps(bench: Bench, tokens: int) -> dict[str, timing.Step]:
    """transformers gets its cos and sin already gathered."""
    model, table = bench.model, rd.RopeTable.build(bench.model.head_size, 8192)
    qkv = torch.randn(tokens, model.q_heads + 2 * model.kv_heads, model.head_size, dtype=torch.bfloat16)
    q, k, _ = qkv.split([model.q_heads, model.kv_heads, model.kv_heads], dim=1)
    positions = torch.randperm(table.max_positions)[:tokens]
    cos, sin = table.cos[positions], table.sin[positions]
    exact = [rotated(heads.double(), cos[:, None], sin[:, None], "half") for heads in (q, k)]
    for _ in range(2):  # the second is replayed
        compare(OURS, rd.rotary_embedding(q, k, table, positions), exact)

    peer = importlib.import_module("transformers.models.llama.modeling_llama").apply_rotary_pos_emb
    arguments = [it[None].transpose(1, 2) for it in (q, k)] + [it.repeat(1, 2)[None].bfloat16() for it in (cos, sin)]
    return {
        OURS: lambda: rd.rotary_embedding(q, k, table, positions),
        IN_PLACE: lambda: rd.rotary_embedding(q, k, table, positions, inplace=True),
        PEER: lambda: peer(*arguments),
    }
