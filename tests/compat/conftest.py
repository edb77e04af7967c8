import pytest

import rope_dispatch as rd


@pytest.fixture(autouse=True)
def _on_the_targets_backend(request):
    """The peers' signatures have no `backend`."""
    if "target" not in request.fixturenames:
        yield
        return
    with rd.use_backend(request.getfixturevalue("target").backend):
        yield
