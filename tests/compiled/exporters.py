"""The ways to a program that runs without rope_dispatch. Each gives a function from tensors to a list of tensors."""

import io
import re

import pytest
import torch
from torch.export import Dim

# For a module's `pytestmark`.
quiet = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Calling(torch.nn.Module):
    """Calls `function(self, *inputs)`, and has the keywords as members."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


class _TakingList(torch.nn.Module):
    """torch 2.9 cannot decompose a program that has guards on `*inputs`."""

    def __init__(self, module):
        super().__init__()
        self.inner = module
        self.eval()

    def forward(self, inputs):
        return self.inner(*inputs)


def our_ops(program):
    return set(re.findall(r"rope_dispatch\w*\.(\w+)", str(program.graph)))


def exported(module, inputs, dynamic=None, strict=False):
    """The program takes its inputs in one list. `dynamic` has each input's dynamic dimensions."""
    return torch.export.export(_TakingList(module), (list(inputs),), dynamic_shapes=_shapes(dynamic), strict=strict)


def _shapes(dynamic):
    return dynamic and ([dict.fromkeys(dims, Dim.DYNAMIC) for dims in dynamic],)


def decomposed(module, inputs, dynamic=None):
    program = exported(module, inputs, dynamic).run_decompositions()
    assert not our_ops(program)
    return lambda *inputs: list(program.module()(list(inputs)))


def onnx_by_dynamo(module, inputs, dynamic=None):
    shapes = _shapes(dynamic)
    program = torch.onnx.export(_TakingList(module), (list(inputs),), dynamo=True, dynamic_shapes=shapes, verbose=False)
    return _in_onnx_runtime(program.model_proto.SerializeToString(), [f"inputs_{at}" for at in range(len(inputs))])


def onnx_by_tracing(module, inputs, dynamic=None):
    file, names = io.BytesIO(), [f"inputs_{place}" for place in range(len(inputs))]
    axes = dynamic and {name: {at: f"{name}_{at}" for at in dims} for name, dims in zip(names, dynamic, strict=True)}
    torch.onnx.export(module, tuple(inputs), file, dynamo=False, input_names=names, dynamic_axes=axes)
    return _in_onnx_runtime(file.getvalue(), names)


def _in_onnx_runtime(serialized, names):
    # The machines of the GPU lanes collect these tests, and have no ONNX packages.
    import onnx
    import onnxruntime

    model = onnx.load_from_string(serialized)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""} and not model.functions
    session = onnxruntime.InferenceSession(serialized, providers=["CPUExecutionProvider"])

    def run(*inputs):
        feed = {it.name: inputs[names.index(it.name)].contiguous().numpy() for it in session.get_inputs()}
        return [torch.from_numpy(output) for output in session.run(None, feed)]

    return run


CAN_TRACE = hasattr(torch.jit, "trace")  # torch 2.16 cannot
TO_ONNX = [onnx_by_dynamo, onnx_by_tracing] if CAN_TRACE else [onnx_by_dynamo]
EXPORTERS = [decomposed, *TO_ONNX]
