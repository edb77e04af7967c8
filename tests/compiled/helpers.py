import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

# The graphs are the same for every backend, so one of each device's is enough.
on_cpu_and_gpu = [pytest.mark.slow, pytest.mark.targets("cpu-cpu", "cuda-gpu", "hip-gpu")]


def compiled(function, backend="inductor", **options):
    """In one graph, and with a count of the graphs made in `.graphs.frame_count`."""
    counter = CompileCounterWithBackend(backend)
    optimized = torch.compile(function, backend=counter, **{"fullgraph": True, "dynamic": True} | options)

    def call(*args, **kwargs):
        return optimized(*args, **kwargs)

    call.graphs = counter
    return call


def inductor_in_full(request):
    """For a test of Dynamo's guards or of AOTAutograd, whose ops also meet Inductor in another test."""
    return "inductor" if request.config.getoption("--full") else "aot_eager"


def outputs_and_gradients(function, tensors, *others):
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    outputs = function(*leaves, *others)
    weights = [torch.arange(it.numel(), device=it.device).view(it.shape).sin().to(it.dtype) for it in outputs]
    return [it.detach().clone() for it in (*outputs, *torch.autograd.grad(outputs, leaves, weights))]
