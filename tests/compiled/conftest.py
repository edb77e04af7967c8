import pytest
import torch
import torch._inductor.config


@pytest.fixture(autouse=True)
def _fresh_compiler(shared_folder, monkeypatch, request):
    # Inductor's cache is not keyed by a custom op's Python code.
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(shared_folder / "inductor"))
    torch.compiler.reset()
    # The C++ compiler takes half as long without Inductor's vector headers.
    quick = {} if request.config.getoption("--full") else {"cpp.vec_isa_ok": False}
    with torch._inductor.config.patch({"compile_threads": 1} | quick):
        yield
