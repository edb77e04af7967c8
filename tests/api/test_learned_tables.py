"""A table over parameters is trained and saved."""

import pytest
import torch
from torch import nn

import rope_dispatch as rd

ANGLES = torch.arange(8.0)[:, None] * torch.tensor([1.0, 0.3, 0.1, 0.03])
MAKERS = {
    "planes": lambda: rd.RopeTable(nn.Parameter(ANGLES.cos()), nn.Parameter(ANGLES.sin())),
    "joined": lambda: rd.RopeTable.from_cos_sin_cache(nn.Parameter(torch.cat([ANGLES.cos(), ANGLES.sin()], 1))),
    "complex": lambda: rd.RopeTable.from_freqs_cis(nn.Parameter(torch.polar(torch.ones(8, 4), ANGLES))),
}


def rotated(table):
    return rd.rotary_embedding(torch.ones(8, 2, 8), None, table, torch.arange(8))[0]


@pytest.mark.parametrize("form", MAKERS)
def test_an_optimiser_trains_it_and_a_checkpoint_holds_it(form):
    model, fresh = (nn.ModuleDict({"table": MAKERS[form]()}) for _ in range(2))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    rotated(model.table).sum().backward()
    optimiser.step()
    assert rotated(model.table).sum() < rotated(fresh.table).sum() - 1
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(rotated(fresh.table), rotated(model.table))


class Owner(nn.Module):
    def __init__(self):
        super().__init__()
        self.cos, self.sin = nn.Parameter(ANGLES.cos()), nn.Parameter(ANGLES.sin())
        self.table = rd.RopeTable(self.cos, self.sin)


@pytest.mark.parametrize("assign", [False, True])
def test_a_table_over_its_owners_parameters_adds_no_key(assign):
    model = Owner()
    assert list(model.state_dict()) == [name for name, _ in model.named_parameters()] == ["cos", "sin"]
    trained = Owner().requires_grad_(False)
    trained.cos.fill_(1), trained.sin.zero_()
    model.load_state_dict(trained.state_dict(), assign=assign)
    assert torch.equal(rotated(model.table), torch.ones(8, 2, 8))


def test_a_bare_checkpoint_loads_unless_it_would_leave_the_table_behind():
    model, bare = Owner(), {"cos": torch.ones(8, 4), "sin": torch.zeros(8, 4)}
    model.load_state_dict(bare)
    assert torch.equal(rotated(model.table), torch.ones(8, 2, 8))
    with pytest.raises(RuntimeError, match=r"Missing key.*table\.cos"):
        model.load_state_dict(bare, assign=True)


def test_plain_tensors_stay_out_of_the_state():
    assert rd.RopeTable(ANGLES.cos(), ANGLES.sin()).state_dict() == {}
