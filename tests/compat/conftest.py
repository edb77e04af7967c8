from types import SimpleNamespace

import pytest

import rope_dispatch as rd
from rope_dispatch.compat._shared import replay


@pytest.fixture(autouse=True)
def _on_the_targets_backend(request):
    """The peers' signatures have no `backend`."""
    if "target" not in request.fixturenames:
        yield
        return
    with rd.use_backend(request.getfixturevalue("target").backend):
        yield


def forgo_replays(monkeypatch):
    """For a test that changes what an adapter takes to be fixed, so that no earlier test's plan answers."""
    monkeypatch.setattr(replay, "run", SimpleNamespace(replays=()))
