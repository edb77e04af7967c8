from unittest import mock

import pytest

import rope_dispatch as rd


@pytest.fixture
def routed(monkeypatch):
    """Records the calls that reach `apply_cos_sin`. `patch`'s own probes are among them."""
    spy = mock.Mock(wraps=rd.apply_cos_sin)
    monkeypatch.setattr(rd, "apply_cos_sin", spy)
    return spy
