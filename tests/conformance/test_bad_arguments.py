"""Each malformed call follows a valid one that differs in little, and must write nothing."""

import pytest
import torch

import rope_dispatch as rd

from ..support.harness import FP4, Snapshot


def valid_arguments(target, op):
    q, k, v = target.guarded([4, 8, 16]).split([4, 2, 2], dim=1)
    common = {"q": q, "table": target.table(16), "positions": target.positions(4), "inplace": True}
    if op is rd.rotary_embedding:
        return common | {"k": k}
    if op is rd.mla_rope:
        return common | {"kv": k, "k_pe": v[:, 0, :8], "table": target.table(8)}
    if op is rd.append_mla:
        cache = rd.MLACache(*target.guarded([2, 4, 24]).split([16, 8], dim=2))
        tensors = {"latent": k[:, 0], "k_pe": v[:, 0, :8], "slots": target.slots(4, below=8)}
        return common | tensors | {"cache": cache, "table": target.table(8)}
    cache = rd.KVCache(target.guarded([2, 4, 2, 16]), target.guarded([2, 4, 2, 16]))
    return common | {"k": k, "v": v, "cache": cache, "slots": target.slots(4, below=8)}


def inference_copy(tensor):
    with torch.inference_mode():
        return tensor.clone()


def computed(arguments, positions):
    table = rd.RopeTable.build(arguments["table"].rotary_dim, 64, stored=False, device=positions.device)
    return {"table": table, "positions": positions}


def codes(like):
    return torch.zeros(like.shape, dtype=torch.int8, device=like.device)


def ones(arguments, *shape):
    return arguments["q"].new_ones(shape)


def dynamic(arguments, *shape):
    return rd.DynamicScales(ones(arguments, *shape))


# (a change to the arguments `a`, the error, part of its message)
EVERY_OP = [
    (lambda a: {"q": [1.0]}, TypeError, "q must be a tensor, got list"),
    (lambda a: {"q": a["q"].view(torch.int32)}, TypeError, "q must have dtype torch.float16.*got torch.int32"),
    (lambda a: {"q": a["q"].half()}, TypeError, "must have .*'s dtype"),
    (lambda a: {"q": a["q"].cpu().to_sparse()}, TypeError, "q must be a dense tensor"),
    (lambda a: {"q": a["q"].to("meta")}, ValueError, "is on meta"),
    (lambda a: {"q": a["q"][:3]}, ValueError, r"must have shape \[., heads, channels\]"),
    (lambda a: {"q": a["q"].flatten(1)}, ValueError, r"q must .*got \[4, 64\]"),
    (lambda a: {"q": a["q"][..., :4]}, ValueError, "q must have at least .* got 4"),
    (lambda a: {"q": a["q"][:, :1].expand(4, 4, 16)}, ValueError, "q is written, but its elements overlap"),
    (lambda a: {"q": a["q"].as_strided((4, 6, 16), (128, 16, 1))}, ValueError, "q is written, but overlaps (k|latent)"),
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
    (lambda a: {"layout": "bshd"}, ValueError, "must have [34] dimensions in layout 'bshd'"),
    (lambda a: {"inplace": "no"}, TypeError, "inplace must be True or False"),
    (lambda a: {"backend": "cudnn"}, ValueError, "cuda.*torch.*got 'cudnn'"),
    (lambda a: computed(a, a["positions"].double()), TypeError, "torch.int64 or torch.float32, got torch.float64"),
    (lambda a: computed(a, a["positions"].float().requires_grad_()), ValueError, "positions have no gradient"),
]
WITH_Q_OUT = [
    (lambda a: {"q_out": a["q"]}, ValueError, "q_out is written, but overlaps q "),
    (lambda a: {"q_out": a["q"][:3].clone()}, ValueError, r"q_out must have the shape of q's result, \[4, 4, 16\]"),
    (lambda a: {"q_out": a["q"].int()}, TypeError, "q_out must have dtype"),
    (lambda a: {"q_out": codes(a["q"])}, ValueError, "q_out has dtype torch.int8 and no scale.*pass q_scale"),
    (lambda a: {"q_out": codes(a["q"]).view(FP4), "q_scale": ones(a)}, ValueError, r"result, \[4, 4, 8\]"),
    (lambda a: {"q_scale": ones(a)}, ValueError, "q_scale is for an fp8 q_out, int8 or fp4, but there is none"),
    (lambda a: {"q_out": a["q"].half(), "q_scale": dynamic(a, 4, 4, 1)}, ValueError, "but it is torch.float16"),
    (lambda a: {"q_out": codes(a["q"]), "q_scale": 0.5}, TypeError, "q_scale must be a tensor, got float"),
    (lambda a: {"q_out": codes(a["q"]), "q_scale": ones(a, 3)}, ValueError, "n divides q's 4 heads"),
    (lambda a: {"q_out": codes(a["q"]), "q_scale": dynamic(a, 4, 4, 3)}, ValueError, r"shape \[4, 4, groups\]"),
    (lambda a: {"q_out": codes(a["q"]), "q_scale": dynamic(a, 3, 4, 1)}, ValueError, r"shape \[4, 4, groups\]"),
    (
        lambda a: {"q_out": codes(a["q"]), "q_scale": rd.DynamicScales(ones(a).expand(4, 4, 1))},
        ValueError,
        "q_scale.scales is written, but its elements overlap",
    ),
    (
        lambda a: {"q_out": codes(a["q"]), "q_scale": rd.DynamicScales(a["q"][..., :1])},
        ValueError,
        "q_scale.scales is written, but overlaps q",
    ),
    (lambda a: {"q_factor": 2.0}, TypeError, "q_factor must be a tensor, got float"),
    (lambda a: {"q_factor": ones(a, 4).half()}, TypeError, "q_factor must have dtype torch.float32"),
    (lambda a: {"q_factor": ones(a, 4, 4)}, ValueError, r"q_factor must have shape \[4\]"),
    (lambda a: {"q_factor": ones(a, 4).to("meta")}, ValueError, "q_factor is on meta"),
    (lambda a: {"q_factor": ones(a, 4).requires_grad_()}, ValueError, "q_factor has no gradient"),
    (lambda a: {"q_factor": a["q"][:, 0, 0]}, ValueError, "q is written, but overlaps q_factor"),
    (lambda a: {"q_out": a["q"].to("meta")}, ValueError, "q_out is on meta"),
    (lambda a: {"q_out": a["q"].clone()[:1].expand(4, 4, 16)}, ValueError, "q_out is written, but its elements"),
    (lambda a: {"q_out": a["q"].clone().requires_grad_()}, RuntimeError, "q_out requires grad"),
    (lambda a: {"q_out": a["q"].clone(), "q": a["q"].clone().requires_grad_()}, RuntimeError, "q requires grad"),
]
WITH_K_OUT = [
    (lambda a: {"k_out": codes(a["k"])}, ValueError, "k_out has dtype torch.int8 and no scale.*pass k_scale"),
    (lambda a: {"k_scale": ones(a)}, ValueError, "k_scale is for an fp8 k_out"),
    (
        lambda a: {"q_out": codes(a["q"]), "q_scale": ones(a), "q": a["q"].clone().requires_grad_()},
        RuntimeError,
        "q_out cannot record a gradient",
    ),
    (lambda a: {"k_out": a["k"].clone(), "k": None}, ValueError, "k_out is given, but k is None"),
    (lambda a: {"k_out": a["q"][:, :2]}, ValueError, "k_out is written, but overlaps q"),
    (
        lambda a: {"k_out": a["k"].clone(), "k_norm": rd.HeadNorm(None, bias=a["k"][0, 0].clone().requires_grad_())},
        RuntimeError,
        "k_out cannot record a gradient.*k_norm.bias requires grad",
    ),
]
EVERY_APPEND = [
    (lambda a: {"q_factor": ones(a, 4), "q": None}, ValueError, "q_factor is given, but q is None"),
    (lambda a: {"cache": None}, ValueError, "slots are given, but cache is None"),
    (lambda a: dict.fromkeys(["cache", "slots", "table", "positions"]), ValueError, "layout is needed"),
    (lambda a: {"return_k": None}, TypeError, "return_k must be True or False"),
    (lambda a: {"q_out": a["q"].clone(), "q": None}, ValueError, "q_out is given, but q is None"),
    (
        lambda a: {"table": None, "positions": None, "q_norm": rd.HeadNorm(None, after_rotation=True)},
        ValueError,
        "this call does not rotate q",
    ),
]
WITH_K = [
    (lambda a: {"k": a["q"][:, :2]}, ValueError, "q is written, but overlaps k"),
    (lambda a: {"k": a["q"].as_strided((4, 2, 16), (128, 16, 1), a["k"].storage_offset() - 1)}, ValueError, "overlaps"),
    (lambda a: {"rotary_offset": 2}, ValueError, r"rotary_offset \+ rotary_dim = 2 \+ 16"),
    (lambda a: {"rotary_offset": -2}, ValueError, "rotary_offset must be at least 0, got -2"),
    (lambda a: {"rotary_offset": 0.0}, TypeError, "rotary_offset must be an int, got float"),
    (lambda a: {"rotary_offset": False}, TypeError, "rotary_offset must be an int, got bool"),
    (lambda a: {"table": a["table"].with_hadamard(32)}, ValueError, "hadamard = 32 must divide the 16 channels"),
    (lambda a: {"q_norm": torch.nn.Identity()}, TypeError, "q_norm must be a HeadNorm.*got Identity"),
    (lambda a: {"k_norm": rd.HeadNorm([1.0])}, TypeError, "k_norm.weight must be a tensor, got list"),
    (
        lambda a: {"k_norm": rd.HeadNorm(a["q"].new_ones(64))},
        ValueError,
        r"k_norm.weight must have shape \[16\], \[2, 16\] or \[32\].*\[64\]",
    ),
    (lambda a: {"k_norm": rd.HeadNorm(a["q"].new_ones(4, 16))}, ValueError, r"k_norm.weight must have shape \[16\]"),
    (lambda a: {"k_norm": rd.HeadNorm(None, bias=a["q"].new_ones(16, 2))}, ValueError, "k_norm.bias must have shape"),
    (lambda a: {"q_norm": rd.HeadNorm(None, bias=a["q"][0, 0])}, ValueError, "q is written, but overlaps q_norm.bias"),
    (lambda a: {"q_norm": rd.HeadNorm(None, centered=1)}, TypeError, "q_norm.centered must be True or False"),
    (lambda a: {"q_norm": rd.HeadNorm(None, None)}, TypeError, "q_norm.eps must be a number"),
    (lambda a: {"q_norm": rd.HeadNorm(a["q"].new_ones(16).int())}, TypeError, "q_norm.weight must have dtype"),
    (lambda a: {"q_norm": rd.HeadNorm(torch.ones(16, device="meta"))}, ValueError, "q_norm.weight is on meta"),
    (lambda a: {"q_norm": rd.HeadNorm(a["q"][0, 0])}, ValueError, "q is written, but overlaps q_norm.weight"),
    (
        lambda a: {"q_norm": rd.HeadNorm(a["q"].new_ones(16), -1e-6)},
        ValueError,
        "q_norm.eps must be finite and at least 0",
    ),
    (lambda a: {"q_norm": rd.HeadNorm(a["q"].new_ones(16), None)}, TypeError, "q_norm.eps must be a number"),
    (lambda a: {"q_norm": rd.HeadNorm(a["q"].new_ones(16), 0, torch.nan)}, ValueError, "weight_offset must be finite"),
]
UNCONFIRMED_LAYOUT = [
    (lambda a: {"positions": None}, ValueError, "layout is needed"),
    (lambda a: {"positions": 3}, ValueError, "layout is needed"),
]
APPEND = [
    (lambda a: {"k_out": a["k"].half()}, TypeError, "k_out must have k's dtype"),
    (lambda a: {"k_out": a["k"].clone(), "return_k": False}, ValueError, "return_k=False asks for no k"),
    (lambda a: {"k_out": a["cache"].k[0]}, ValueError, "cache.k is written, but overlaps k_out"),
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
    (
        lambda a: {"k_norm": rd.HeadNorm(a["q"].new_ones(16).requires_grad_())},
        RuntimeError,
        "k_norm.weight requires grad",
    ),
    (lambda a: {"q": None, "q_norm": rd.HeadNorm(a["q"].new_ones(16))}, ValueError, "q_norm is given, but q is None"),
    (lambda a: {"v_norm": rd.HeadNorm(None, after_rotation=True)}, ValueError, "this call does not rotate v"),
]
APPEND_MLA = [
    (lambda a: {"positions": 0}, TypeError, "positions must be a tensor when append_mla is given a table"),
    (lambda a: {"table": None}, ValueError, "need a table"),
    (lambda a: {"cache": rd.KVCache(a["cache"].latent, a["cache"].rope)}, TypeError, "cache must be an MLACache"),
    (lambda a: {"slots": a["slots"][:3]}, ValueError, r"slots must have shape \[4\].*got \[3\]"),
    (lambda a: {"latent": a["latent"][:, :8]}, ValueError, "latent must have 16 channels to fit cache.latent.*got 8"),
    (lambda a: {"latent": a["q"][:, :2]}, ValueError, "latent is shared by all heads"),
    (lambda a: {"k_pe": a["k_pe"][:, :6]}, ValueError, "k_pe must have 8 channels to fit cache.rope"),
    (lambda a: {"k_pe": a["latent"][:, 8:]}, ValueError, "k_pe is written, but overlaps latent"),
    (
        lambda a: {"table": rd.RopeTable.build(4, 64, device=a["q"].device)},
        ValueError,
        "k_pe must have table.rotary_dim",
    ),
    (
        lambda a: {"cache": rd.MLACache(a["cache"].latent, a["cache"].latent[..., 8:])},
        ValueError,
        "overlaps cache.rope",
    ),
    (lambda a: {"latent": a["latent"].clone().requires_grad_()}, RuntimeError, "append_mla is for inference"),
    (lambda a: {"q_nope": a["q"].clone()}, ValueError, "inplace=True needs q_out"),
    (lambda a: {"q_nope": a["q"][:, :2].clone()}, ValueError, "q_nope must have q's 4 heads"),
    (lambda a: {"q_nope": a["q"].clone(), "q": None}, ValueError, "q_nope is given, but q is None"),
    (lambda a: {"q_nope": a["q"].clone(), "q_out": a["q"].clone()}, ValueError, r"q's result, \[4, 4, 32\]"),
    (lambda a: {"latent_norm": rd.HeadNorm(a["q"].new_ones(24))}, ValueError, r"latent_norm.weight must have shape"),
]
MLA = [
    (lambda a: {"k_pe": a["k_pe"][:, :6]}, ValueError, "k_pe must have table.rotary_dim = 8 channels, got 6"),
    (lambda a: {"k_pe": a["k_pe"][:1]}, ValueError, r"k_pe must have shape \[4, channels\]"),
    (lambda a: {"k_pe": a["kv"][..., :8]}, ValueError, "k_pe is shared by all heads"),
    (lambda a: {"kv": a["kv"][..., :7]}, ValueError, "kv must have at least the 8 channels"),
]
EVERY_MLA = [(lambda a: {"table": a["table"].with_hadamard(8)}, ValueError, "MLA takes no table with a Hadamard")]
CASES = {
    rd.rotary_embedding: EVERY_OP + WITH_K + UNCONFIRMED_LAYOUT + WITH_Q_OUT + WITH_K_OUT,
    rd.append_kv: EVERY_OP + WITH_K + APPEND + WITH_Q_OUT + EVERY_APPEND,
    rd.append_mla: EVERY_OP + APPEND_MLA + WITH_Q_OUT + EVERY_APPEND + EVERY_MLA,
    rd.mla_rope: EVERY_OP + UNCONFIRMED_LAYOUT + MLA + EVERY_MLA,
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
