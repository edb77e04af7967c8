import torch


def assert_same_table(table, other):
    assert torch.equal(table.cos, other.cos) and torch.equal(table.sin, other.sin)
    for name in ("style", "axes", "attention_factor", "softmax_scale_factor"):
        assert getattr(table, name) == getattr(other, name), name
