"""Axial tables, and tables without rows. `conformance/test_computed_angles.py` runs them."""

import copy
import pickle

import pytest
import torch

import rope_dispatch as rd

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def turned(table, positions):
    q = torch.ones(positions.shape[-1], 1, table.rotary_dim, dtype=torch.float64)
    return rd.rotary_embedding(q, None, table, positions)[0]


def test_a_table_without_rows_is_the_stored_one():
    stored, computed = (rd.RopeTable.build(16, 256, scaling=YARN, stored=it) for it in (True, False))
    assert (computed.cos, computed.sin, computed.rotary_dim, computed.max_positions) == (None, None, 16, 256)
    assert computed.attention_factor == stored.attention_factor > 1
    assert (computed.frequencies.dtype, computed.frequencies.tolist()) == (torch.float64, stored.frequencies.tolist())
    assert "stored=False" in repr(computed)
    torch.testing.assert_close(
        turned(computed, torch.arange(256)), turned(stored, torch.arange(256)), rtol=0, atol=2e-7
    )
    assert rd.RopeTable(stored.cos, stored.sin).frequencies is None


def test_the_longest_context_takes_no_memory():
    config = {"model_type": "llama", "hidden_size": 256, "num_attention_heads": 2}
    table = rd.RopeTable.from_config(config, max_positions=2**31 - 1, stored=False)
    assert table.max_positions == 2**31 - 1
    assert len(pickle.dumps(table)) < 4000


@pytest.mark.parametrize("stored", [True, False])
def test_each_axis_has_its_own_ladder(stored):
    table = rd.RopeTable.axial([2, 6, 4], 9, theta=64.0, stored=stored)
    assert (table.style, table.axes, table.max_positions) == ("interleaved", (0, 1, 1, 1, 2, 2), 9)
    assert table.frequencies.tolist() == pytest.approx([1, 1, 1 / 4, 1 / 16, 1, 1 / 8], rel=1e-15)
    angles = torch.tensor([3, 8, 2, 0.5, 4, 0.5], dtype=torch.float64)
    expected = torch.stack([angles.cos() - angles.sin(), angles.sin() + angles.cos()], dim=1).view(1, 1, 12)
    torch.testing.assert_close(turned(table, torch.tensor([[3], [8], [4]])), expected, rtol=0, atol=2e-7)


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize("empty", range(3))
def test_an_axis_may_own_no_channels(empty, stored):
    q, positions, others = torch.randn(5, 2, 12), torch.randint(9, (3, 5)), [it for it in range(3) if it != empty]
    widths = [4, 8]
    widths.insert(empty, 0)
    rotated, _ = rd.rotary_embedding(q, None, rd.RopeTable.axial(widths, 9, stored=stored), positions)
    expected, _ = rd.rotary_embedding(q, None, rd.RopeTable.axial([4, 8], 9, stored=stored), positions[others])
    assert torch.equal(rotated, expected)


@pytest.mark.parametrize("batch", [1, 2, 3])
def test_an_axial_table_refuses_positions_that_lack_a_batch_axis(batch):
    q, positions = torch.randn(batch, 5, 1, 12), torch.randint(9, (2, 5))
    with pytest.raises(ValueError, match="positions"):
        rd.rotary_embedding(q, None, rd.RopeTable.axial([4, 8], 9), positions, layout="bshd")


def test_frequencies_are_copied_in_and_out():
    frequencies = torch.tensor([0.5, -2.0], dtype=torch.float64)
    table = rd.RopeTable.from_frequencies(frequencies, style="interleaved", axes=[1, 0], attention_factor=2)
    before = turned(table, torch.tensor([[1.5], [2.5]]))
    frequencies.zero_()
    table.frequencies.zero_()
    assert (table.frequencies.tolist(), table.max_positions, table.attention_factor) == ([0.5, -2], 2**31 - 1, 2)
    assert torch.equal(turned(table, torch.tensor([[1.5], [2.5]])), before)


@pytest.mark.parametrize(
    "convert",
    [
        lambda model: model.half(),
        lambda model: model.type(torch.float32),
        lambda model: model.to("meta").to_empty(device="cpu"),
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
    ],
)
def test_it_survives_what_happens_to_its_model(convert):
    def table():
        return rd.RopeTable.axial([4, 4], 2**30, stored=False)

    with torch.device("meta"), torch.inference_mode():
        model = torch.nn.Sequential(table())
    model, positions = convert(model), torch.randint(2**30, (2, 5))
    assert torch.equal(turned(model[0], positions), turned(table(), positions))
    assert not model.state_dict()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: rd.RopeTable.build(8, 2**31, stored=False), ValueError, r"max_positions must be below 2\^31"),
        (lambda: rd.RopeTable.build(8, 2**30), ValueError, "or pass stored=False"),
        (lambda: rd.RopeTable.build(8, 8, stored=None), TypeError, "stored must be True or False"),
        (lambda: rd.RopeTable.build(8, 8, stored=False, style="neox"), ValueError, "style must be"),
        (lambda: rd.RopeTable.axial(8, 8), TypeError, "widths must be a sequence of ints"),
        (lambda: rd.RopeTable.axial([], 8), ValueError, "widths must be 1 to 16 even counts"),
        (lambda: rd.RopeTable.axial([4, 3], 8), ValueError, "widths must be 1 to 16 even counts"),
        (lambda: rd.RopeTable.axial([4, -2], 8), ValueError, r"widths\[1\] must be at least 0"),
        (lambda: rd.RopeTable.axial([0, 0], 8), ValueError, "not all 0"),
        (lambda: rd.RopeTable.axial([4], 8, theta=0), ValueError, "theta"),
        (lambda: rd.RopeTable.from_frequencies([1.0]), TypeError, "frequencies must be a tensor"),
        (
            lambda: rd.RopeTable.from_frequencies(torch.ones(2, 2)),
            ValueError,
            r"frequencies must be \[rotary_dim / 2\]",
        ),
        (lambda: rd.RopeTable.from_frequencies(torch.tensor([torch.nan])), ValueError, "must be finite"),
        (lambda: rd.RopeTable.from_frequencies(torch.ones(2).requires_grad_()), ValueError, "require grad"),
        (lambda: rd.RopeTable.from_frequencies(torch.ones(2, device="meta")), ValueError, "must have values"),
        (lambda: rd.RopeTable.from_frequencies(torch.ones(2), axes=[0]), ValueError, "axes must name"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()
