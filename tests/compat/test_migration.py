"""A file that changes its import, as docs/migration.md says, keeps the calls that have no adapter."""

import sys
from types import ModuleType

import pytest
import torch

from rope_dispatch import compat

from ..compiled.conftest import _fresh_compiler  # noqa: F401
from ..project.test_docs import blocks
from ..support.processes import ROOT

ORIGINALS = {
    "flash_attn": "flash_attn.layers.rotary",
    "flashinfer": "flashinfer",
    "liger": "liger_kernel.transformers.rope",
    "megatron": "megatron.core.fusions.fused_mla_yarn_rope_apply",
    "sglang": "sglang.kernels.ops.attention.rope",
    "vllm": "vllm._custom_ops",
}


def install(monkeypatch, name, **members):
    vars(module := ModuleType(name)).update(members)
    monkeypatch.setitem(sys.modules, name, module)


def rms_norm(out, x, weight, epsilon):
    out.copy_(torch.rms_norm(x, x.shape[-1:], weight, epsilon))


def test_the_documented_import_leaves_vllms_other_ops_working(monkeypatch):
    install(monkeypatch, "vllm._custom_ops", rms_norm=rms_norm, rotary_embedding=pytest.fail)
    names = {}
    exec(next(code for code in blocks(ROOT / "docs/migration.md", "python") if "vllm as ops" in code), names)
    ops, query = names["ops"], names["query"]

    def layer(query):
        normed = torch.empty_like(query)
        ops.rms_norm(normed, query, None, 1e-6)
        ops.rotary_embedding(names["positions"], normed, None, 64, names["cos_sin_cache"], True)
        return normed

    normed = torch.rms_norm(query, query.shape[-1:], None, 1e-6).unflatten(1, (-1, 64))
    expected = names["rd"].rotary_embedding(normed, None, names["table"], names["positions"])[0].flatten(1)
    torch.testing.assert_close(layer(query), expected)
    torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="eager")(query), expected)


@pytest.mark.parametrize("peer", ORIGINALS)
def test_other_names_come_from_the_original(peer, monkeypatch):
    install(monkeypatch, ORIGINALS[peer], other=rms_norm)
    names = {}
    exec(f"from rope_dispatch.compat.{peer} import other", names)
    assert names["other"] is rms_norm
    assert not hasattr(getattr(compat, peer), "unknown")


def test_without_the_library_the_error_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm._custom_ops", None)
    with pytest.raises(AttributeError, match=r"no attribute 'rms_norm', and vllm\._custom_ops cannot be imported"):
        _ = compat.vllm.rms_norm
