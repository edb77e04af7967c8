"""Each malformed call follows a valid one that differs in little, and must write nothing."""

import pytest
import torch

import rope_dispatch as rd

from ..harness import Snapshot


def valid_arguments(target, op):
    q, k, v = target.guarded([4, 8, 16]).split([4, 2, 2], dim=1)
    common = {"q": q, "table": target.table(16), "positions": target.positions(4), "inplace": True}
    if op is rd.rotary_embedding:
        return common | {"k": k}
    if op is rd.mla_rope:
        return common | {"kv": k, "k_pe": v[:, 0, :8], "table": target.table(8)}
    cache = rd.KVCache(target.guarded([2, 4, 2, 16]), target.guarded([2, 4, 2, 16]))
    return common | {"k": k, "v": v, "cache": cache, "slots": target.slots(4, below=8)}


def inference_copy(tensor):
    with torch.inference_mode():
        return tensor.clone()


# (a change to the arguments `a`, the error, part of its message)
EVERY_OP = [
    (lambda a: {"q": [1.0]}, TypeError, "q must be a tensor, got list"),
    (lambda a: {"q": a["q"].view(torch.int32)}, TypeError, "q must have dtype torch.float16.*got torch.int32"),
    (lambda a: {"q": a["q"].half()}, TypeError, "must have .'s dtype"),
    (lambda a: {"q": a["q"].cpu().to_sparse()}, TypeError, "q must be a dense tensor"),
    (lambda a: {"q": a["q"].to("meta")}, ValueError, "is on meta"),
    (lambda a: {"q": a["q"][:3]}, ValueError, r"must have shape \[., heads, channels\]"),
    (lambda a: {"q": a["q"].flatten(1)}, ValueError, r"q must .*got \[4, 64\]"),
    (lambda a: {"q": a["q"][..., :4]}, ValueError, "q must have at least .* got 4"),
    (lambda a: {"q": a["q"][:, :1].expand(4, 4, 16)}, ValueError, "q is written, but its elements overlap"),
    (lambda a: {"q": a["q"].as_strided((4, 6, 16), (128, 16, 1))}, ValueError, "q is written, but overlaps k"),
    (lambda a: {"q": a["q"].clone().requires_grad_()}, RuntimeError, "q .*requires grad"),
    (lambda a: {"q": inference_copy(a["q"])}, RuntimeError, "q was made under torch.inference_mode"),
    (lambda a: {"table": a["table"].cos}, TypeError, "table must be a RopeTable"),
    (lambda a: {"positions": a["positions"].float()}, TypeError, "positions must have dtype torch.int32 or"),
    (lambda a: {"positions": a["positions"][:1]}, ValueError, r"positions must have shape \[4\].*got \[1\]"),
    (lambda a: {"positions": a["positions"][0]}, ValueError, r"positions must have shape \[4\].*got \[\]"),
    (lambda a: {"positions": a["positions"][None]}, ValueError, r"positions must have shape \[4\]"),
    (lambda a: {"positions": a["positions"].to("meta")}, ValueError, "positions is on meta"),
    (lambda a: {"positions": [0, 1, 2, 3], "layout": "thd"}, TypeError, "positions must be a tensor.*got list"),
    (lambda a: {"positions": True, "layout": "thd"}, TypeError, "positions must be .*got bool"),
    (lambda a: {"layout": "htd"}, ValueError, "layout must be 'thd', 'bshd', 'bhsd' or 'sbhd', got 'htd'"),
    (lambda a: {"layout": "bshd"}, ValueError, "must have 4 dimensions in layout 'bshd'"),
    (lambda a: {"inplace": "no"}, TypeError, "inplace must be True or False"),
    (lambda a: {"backend": "cudnn"}, ValueError, "cuda.*torch.*got 'cudnn'"),
]
WITH_K = [
    (lambda a: {"k": a["q"][:, :2]}, ValueError, "q is written, but overlaps k"),
    (lambda a: {"k": a["q"].as_strided((4, 2, 16), (128, 16, 1), a["k"].storage_offset() - 1)}, ValueError, "overlaps"),
    (lambda a: {"rotary_offset": 2}, ValueError, r"rotary_offset \+ rotary_dim = 2 \+ 16"),
    (lambda a: {"rotary_offset": -2}, ValueError, "rotary_offset must be at least 0, got -2"),
    (lambda a: {"rotary_offset": 0.0}, TypeError, "rotary_offset must be an int, got float"),
    (lambda a: {"rotary_offset": False}, TypeError, "rotary_offset must be an int, got bool"),
    (lambda a: {"q_norm": object()}, NotImplementedError, "q_norm and k_norm"),
    (lambda a: {"k_norm": object()}, NotImplementedError, "q_norm and k_norm"),
]
UNCONFIRMED_LAYOUT = [
    (lambda a: {"positions": None}, ValueError, "layout is needed"),
    (lambda a: {"positions": 3}, ValueError, "layout is needed"),
]
APPEND = [
    (lambda a: {"positions": None}, TypeError, "positions must be a tensor when append_kv is given a table"),
    (lambda a: {"positions": 0}, TypeError, "positions must be a tensor when append_kv is given a table"),
    (lambda a: {"table": None}, ValueError, "positions and rotary_offset need a table"),
    (lambda a: {"cache": (a["cache"].k, a["cache"].v)}, TypeError, "cache must be a KVCache, got tuple"),
    (lambda a: {"slots": None}, TypeError, "slots must be a tensor"),
    (lambda a: {"slots": a["slots"][:3]}, ValueError, r"slots must have shape \[4\].*got \[3\]"),
    (lambda a: {"slots": a["slots"].short()}, TypeError, "slots must have dtype"),
    (lambda a: {"v": a["v"][:, :1]}, ValueError, "v must have 2 heads of 16 to fit cache.v.*got 1 heads of 16"),
    (lambda a: {"v": a["k"]}, ValueError, "k is written, but overlaps v"),
    (lambda a: {"v": a["cache"].v[0]}, ValueError, "cache.v is written, but overlaps v"),
    (
        lambda a: {"cache": rd.KVCache(a["cache"].k, a["cache"].k)},
        ValueError,
        "cache.k is written, but overlaps cache.v",
    ),
    (lambda a: {"cache": rd.KVCache(a["cache"].k, a["cache"].v, layout="hnd")}, ValueError, "k must have 4 heads"),
    (
        lambda a: {"cache": rd.KVCache(a["cache"].k.to("meta"), a["cache"].v.to("meta"))},
        ValueError,
        "cache.k is on meta",
    ),
    (
        lambda a: {"cache": rd.KVCache(a["cache"].k[:1].expand(2, 4, 2, 16), a["cache"].v)},
        ValueError,
        "elements overlap",
    ),
    (lambda a: {"v": a["v"].clone().requires_grad_()}, RuntimeError, "append_kv is for inference"),
]
MLA = [
    (lambda a: {"k_pe": a["k_pe"][:, :6]}, ValueError, "k_pe must have table.rotary_dim = 8 channels, got 6"),
    (lambda a: {"k_pe": a["k_pe"][:1]}, ValueError, r"k_pe must have shape \[4, channels\]"),
    (lambda a: {"k_pe": a["kv"][..., :8]}, ValueError, "k_pe is shared by all heads"),
    (lambda a: {"kv": a["kv"][..., :7]}, ValueError, "kv must have at least the 8 channels"),
]
CASES = {
    rd.rotary_embedding: EVERY_OP + WITH_K + UNCONFIRMED_LAYOUT,
    rd.append_kv: EVERY_OP + WITH_K + APPEND,
    rd.mla_rope: EVERY_OP + UNCONFIRMED_LAYOUT + MLA,
}


@pytest.mark.parametrize(
    ("op", "change", "error", "message"),
    [pytest.param(op, *case, id=f"{op.__name__}-{i}") for op, cases in CASES.items() for i, case in enumerate(cases)],
)
def test_malformed_calls(target, op, change, error, message):
    arguments = valid_arguments(target, op) | {"backend": target.backend}
    op(**arguments)
    arguments |= change(arguments)
    before = Snapshot(*arguments.values())
    with pytest.raises(error, match=message):
        op(**arguments)
    before.assert_unchanged()


def test_bhsd_is_not_taken_for_bshd(target):
    with pytest.raises(ValueError, match="pass layout="):
        rd.rotary_embedding(target.guarded([2, 4, 7, 16]), None, target.table(16), target.positions(2, 7))
