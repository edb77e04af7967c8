"""Norms that the call site applies itself, in calls that are validated, observed and then replayed."""

import copy

import pytest
import torch
from torch import nn
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm, apply_rotary_pos_emb

import rope_dispatch as rd

from .models import assert_same, with_random_norms


class Usual(nn.Module):
    """Takes as many tokens as heads, so that a shape cannot tell the two apart."""

    def __init__(self):
        super().__init__()
        self.q_norm, self.k_norm = Qwen3RMSNorm(16), Qwen3RMSNorm(16, eps=0.5)

    def forward(self, x, y, tables):
        q = self.q_norm(x).transpose(1, 2)
        k = self.k_norm(y).transpose(1, 2)
        cos, sin = tables
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        return q, k


class Crossed(Usual):
    def forward(self, x, y, tables):
        q = self.k_norm(x)
        k = self.q_norm(y)
        k, q = apply_rotary_pos_emb(k, q, *tables)
        return q, k


class OneNormForBoth(Usual):
    def forward(self, x, y, tables):
        q = self.q_norm(x)
        k = self.q_norm(y)
        q, k = apply_rotary_pos_emb(q, k, *tables, unsqueeze_dim=2)
        return q, k


class OnlyOneTransposed(Usual):
    def forward(self, x, y, tables):
        q = self.q_norm(x).transpose(1, 2)
        k = self.k_norm(y)
        q, k = apply_rotary_pos_emb(q, k, *tables)
        return q, k


class ShapeReadBetween(Usual):
    def forward(self, x, y, tables):
        q = self.q_norm(x[:, :2]).transpose(1, 2)
        k = self.k_norm(y[:, :2]).transpose(1, 2)
        length = q.shape[2]
        q, k = apply_rotary_pos_emb(q, k, tables[0][:, :length], tables[1][:, :length])
        return q, k


class SwappedResults(Usual):
    def forward(self, x, y, tables):
        q = self.q_norm(x)
        k = self.k_norm(y)
        k, q = apply_rotary_pos_emb(q, k, *tables)
        return q, k


IS_AT_THE_SITE = dict.fromkeys([Usual, Crossed, OneNormForBoth], True)
IS_AT_THE_SITE |= dict.fromkeys([OnlyOneTransposed, ShapeReadBetween, SwappedResults], False)


def assert_alike(layer, twin):
    for _ in range(4):
        inputs = *torch.randn(2, 2, 3, 3, 16), tuple(torch.randn(2, 2, 3, 16))
        found, expected = twin(*inputs), layer(*inputs)
        assert [result.dtype for result in found] == [result.dtype for result in expected]
        assert_same(found, expected)


@pytest.mark.parametrize("cls", IS_AT_THE_SITE)
@torch.no_grad()
def test_ways_to_write_the_method(cls, routed):
    twin = copy.deepcopy(layer := with_random_norms(cls()))
    assert rd.hf.patch(twin).fused == [""]
    assert (
        bool(type(twin)._rope_dispatch_switch.methods["forward"].replacement._usual.fusion.site_norms)
        == IS_AT_THE_SITE[cls]
    )
    routed.reset_mock()
    assert_alike(layer, twin)
    assert [None in (call.kwargs["q_norm"], call.kwargs["k_norm"]) for call in routed.call_args_list] == [False] * 4


CHANGES = {
    "eps": lambda layer: setattr(layer.q_norm, "variance_epsilon", 2.0),
    "an eps that is an int": lambda layer: setattr(layer.k_norm, "variance_epsilon", 2),
    "an eps that is a tensor": lambda layer: setattr(layer.k_norm, "variance_epsilon", torch.tensor(2.0)),
    "tied weights": lambda layer: setattr(layer.k_norm, "weight", layer.q_norm.weight),
    "swapped norms": lambda layer: layer._modules.update(q_norm=layer.k_norm, k_norm=layer.q_norm),
    "a weight for each head": lambda layer: setattr(layer.q_norm.weight, "data", torch.arange(48.0).view(3, 16)),
    "a strided weight": lambda layer: setattr(layer.k_norm.weight, "data", torch.arange(32.0)[::2]),
    "wider weights": lambda layer: layer.double(),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_after_a_replay(change):
    twin = copy.deepcopy(layer := with_random_norms(Usual()))
    rd.hf.patch(twin)
    assert_alike(layer, twin)
    for changed in (layer, twin):
        CHANGES[change](changed)
    assert_alike(layer, twin)
