import pytest
import torch
import torch._inductor.config


@pytest.fixture(autouse=True)
def _fresh_compiler(tmp_path_factory, monkeypatch):
    # Inductor's cache is not keyed by a custom op's Python code.
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
    torch.compiler.reset()
    with torch._inductor.config.patch(compile_threads=1):
        yield
