"""Each row of the table against the oracle: eager, differentiated, compiled and in a CUDA graph."""

import pytest
import torch

from rope_dispatch import compat
from rope_dispatch._ops import run as running
from rope_dispatch.compat._shared import constants, replay

from ..compiled.conftest import _fresh_compiler  # noqa: F401
from ..compiled.helpers import compiled, inductor_in_full, on_cpu_and_gpu
from ..support.covering import only_in_full
from ..support.harness import Snapshot
from .cases import Dense
from .conftest import forgo_replays
from .table import ROWS, bound, tensors_in

LEARNING = [name for name in ROWS if name.startswith(("flash_attn.", "megatron.", "liger."))]
on_gpus = pytest.mark.targets("triton-gpu", "cuda-gpu", "hip-gpu")


def assert_outcomes(target, case, before, result):
    outcomes = case.outcomes(result)
    for outcome in outcomes:
        outcome.check(target)
    before.assert_unchanged(but=[tensor.detach() for it in outcomes for tensor in it.tensors()])
    return outcomes


def check_call(target, name, tokens, wrap=lambda function: function):
    case = ROWS[name].build(target, tokens)
    function, arguments = bound(ROWS[name].adapter, case)
    before = Snapshot(*tensors_in(arguments))
    assert_outcomes(target, case, before, wrap(function)(**arguments))


def check_gradients(target, name, wrap=lambda function: function):
    """The learned arguments are leaves, which flash-attn and Megatron overwrite all the same."""
    case = ROWS[name].build(target, 6)
    function, arguments = bound(ROWS[name].adapter, case)
    arguments |= {it: arguments[it].detach().requires_grad_() for it in case.learned}
    before = Snapshot(*tensors_in(arguments))
    result = wrap(function)(**arguments)
    assert_outcomes(target, case, before, result)

    incoming = [target.guarded(it.shape, it.dtype) for it in tensors_in(result)]
    before = Snapshot(*incoming)
    gradients = torch.autograd.grad(tensors_in(result), [arguments[it] for it in case.learned], incoming)
    before.assert_unchanged()
    for gradient, exact in zip(gradients, case.gradients(*incoming), strict=True):
        Dense(gradient, exact).check(target)


def test_the_table_has_every_adapter():
    modules = [getattr(compat, name) for name in compat.__all__]
    exported = {getattr(module, name) for module in modules for name in module.__all__}
    assert exported - {row.adapter for row in ROWS.values()} == {compat.sglang.FusedSetKVBufferArg}


@pytest.mark.parametrize("name", ROWS)
def test_against_the_oracle(target, name):
    """A backend may replay the second call, with its fewer tokens, from the first."""
    for tokens in (6, 4, 0):
        check_call(target, name, tokens)


@pytest.mark.parametrize("name", LEARNING)
def test_gradients(target, name):
    check_gradients(target, name)


# These share all that the compiler sees with another first row.
_ALIKE = "rope_inplace-", "llama31_rope-", "ids-", "mla_rope_quantize", "cos_sin_cache-", "sglang.rotary_embedding"
_FIRSTS = [name for name in ROWS if name.endswith("-0") and not any(part in name for part in _ALIKE)]
_FIRSTS.append("vllm.fused_qk_norm_rope-2")  # the norm alone is another op


@on_cpu_and_gpu[0]
@on_cpu_and_gpu[1]
@pytest.mark.parametrize("name", only_in_full(ROWS, but=_FIRSTS))
def test_compiled(target, name, request):
    # Symbolic sizes triple the time. Only the scales that lie in their cache have code of their own for them.
    dynamic = request.config.getoption("--full") or "fp8_token_head" in name

    def wrap(function):
        return compiled(lambda **arguments: function(**arguments), inductor_in_full(request), dynamic=dynamic)

    if name in LEARNING:
        check_gradients(target, name, wrap)
    else:
        check_call(target, name, 6, wrap)


@on_gpus
@pytest.mark.parametrize("name", ROWS)
def test_in_a_cuda_graph(target, name, monkeypatch):
    """The first graph has to make the call's constants itself. The others find those of an eager call."""
    check_call(target, name, 6)  # compiles the kernel
    forgo_replays(monkeypatch)
    monkeypatch.setattr(constants, "_kept", {})
    for turn in range(3):
        if turn == 2:  # the last graph captures the adapter's replay, where it has one
            monkeypatch.setattr(replay, "run", running)
            for _ in range(3):
                check_call(target, name, 6)
        case = ROWS[name].build(target, 6)
        function, arguments = bound(ROWS[name].adapter, case)
        before, graph = Snapshot(*tensors_in(arguments)), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):  # it raises if the call waits for the device
            result = function(**arguments)
        before.assert_unchanged()
        check_call(target, name, 6)
        graph.replay()
        assert_outcomes(target, case, before, result)


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.targets("torch-cpu")
@pytest.mark.parametrize("name", _FIRSTS)
def test_exported(target, name):
    def wrap(function):
        def call(**arguments):
            tensors = {key: it for key, it in arguments.items() if isinstance(it, (torch.Tensor, tuple))}

            class Model(torch.nn.Module):
                def forward(self, **tensors):
                    return function(**arguments | tensors)

            return torch.export.export(Model(), (), tensors).module()(**tensors)

        return call

    check_call(target, name, 6, wrap)
