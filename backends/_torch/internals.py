"""Every private name of torch that the package's Python uses. Each exists in torch 2.9 to 2.16.

The C++ in `csrc/` also reads `Tensor._cdata`, and uses c10's `TensorImpl` and its thread's dispatch keys.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch._library import autograd as library_autograd
from torch._subclasses.fake_tensor import FakeTensor, UnsupportedFakeTensorException
from torch.autograd import forward_ad
from torch.nn.modules import module as all_modules
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

__all__ = ["FakeTensor", "UnsupportedFakeTensorException", "pytree"]

PLAIN_TENSORS = (Tensor, nn.Parameter)

# Tracers, transforms and modes.

in_functorch = torch._C._are_functorch_transforms_active
in_autocast = torch._C._is_any_autocast_enabled
# These three leave all that could change what kind of tensor an op makes.
without_dispatch_modes = _disable_current_modes
without_function_modes = torch._C.DisableTorchFunction
without_functorch = torch._C._DisableFuncTorch
without_autograd = torch._C._AutoDispatchBelowADInplaceOrView  # nor are views tracked, or versions moved
hidden_from_dynamo = _disable_dynamo  # unlike torch.compiler.disable, it imports Dynamo lazily


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_tracer_or_dispatch_mode() -> bool:
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    )


def raw_stream_getter() -> Callable[[int], int]:
    """The result maps a GPU's index to the handle of its current stream."""
    return torch._C._cuda_getCurrentRawStream


def device_getter() -> Callable[[], int]:
    """The result gives the index of this thread's current GPU."""
    return torch._C._cuda_getDevice


def bundled_library(name: str) -> ctypes.CDLL:
    """One of torch's own libraries. Except on Windows, the handle also finds the functions of those that it links to.

    So "caffe2_nvrtc" gives the NVRTC or hipRTC that torch uses, wherever that is installed.
    """
    file_name = f"{name}.dll" if sys.platform == "win32" else f"lib{name}.so"
    return ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / file_name))


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


# Tensors.

VERSION_ATTRIBUTE = "_version"
has_storage = torch._C._has_storage
is_functorch_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
is_batch_of_gradients = torch._C._functorch.is_legacy_batchedtensor


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def version_of(tensor: Tensor) -> int:
    return tensor._version


def storage_id(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def is_zero_tensor(tensor: Tensor) -> bool:
    """Autograd passes a gradient that it knows to be zero, such as that of `sgn`, as a tensor with no memory."""
    return tensor._is_zerotensor()


def is_unwritable_view(tensor: Tensor) -> bool:
    """Whether autograd refuses a write to this view because of how it was made."""
    return tensor._base is not None and torch._C._autograd._get_creation_meta(tensor).name != "DEFAULT"


def strided_shard_class() -> type:
    from torch.distributed.tensor.placement_types import _StridedShard  # slow to import

    return _StridedShard


# Dynamo's marks. These set the attributes that their namesakes in torch._dynamo do, whose import takes a second.


def mark_static(tensor: Tensor) -> None:
    vars(tensor).update(_dynamo_static_indices=set(range(tensor.ndim)), _has_dynamo_dim_marking=True)


def maybe_mark_dynamic(tensor: Tensor, dim: int) -> None:
    vars(tensor).update(_dynamo_weak_dynamic_indices={dim}, _has_dynamo_dim_marking=True)


def mark_static_address(tensor: Tensor) -> Tensor:
    """Without this, "reduce-overhead" gives up CUDA graphs for code that writes the tensor."""
    vars(tensor).setdefault("_dynamo_static_input_type", "unguarded")
    return tensor


def constant_while_compiling(function: Callable[..., bool]) -> Callable[..., bool]:
    """As `torch.compiler.assume_constant_result`."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant_while_compiling
def in_export() -> bool:
    """Up to torch 2.11, Dynamo takes `is_exporting` to be true under torch.compile too."""
    return torch.compiler.is_exporting()


@constant_while_compiling
def in_onnx_export() -> bool:
    """Dynamo takes `is_in_onnx_export` to be false."""
    return (is_jit_tracing() or torch.compiler.is_exporting()) and torch.onnx.is_in_onnx_export()


def node_being_lowered() -> torch.fx.Node | None:
    """In a fake kernel that Inductor calls: the op's node in the final graph."""
    inductor = sys.modules.get("torch._inductor.virtualized")
    node = None if inductor is None else getattr(inductor.V.graph, "current_node", None)
    return node if isinstance(node, torch.fx.Node) else None


@functools.cache
def copy_outside_inductors_kernels(dtype: torch.dtype) -> None:
    """For a dtype that Inductor has no code for: it calls PyTorch's `copy_` to write an input, where it would raise."""
    from torch._inductor import lowering

    copy = torch.ops.aten.copy_.default
    usual, eager = lowering.lowerings[copy], lowering.fallback_handler(copy, add_to_fallback_set=False)
    lowering.lowerings[copy] = lambda to, *rest, **more: (eager if to.dtype == dtype else usual)(to, *rest, **more)


def mark_static_while_compiling(tensor: Tensor) -> None:
    torch._dynamo.mark_static(tensor)


def untraced(function: Callable[..., Any], *arguments: Any) -> Any:
    """In code that Dynamo traces: calls the function now, and only now. Its result must be made of constants.

    It gets fake tensors, tuples for lists, and other objects as they are, but a bare object for a symbolic number or
    for a function that the traced code has made. Passing an object adds no guard, so like layers can share a graph.
    """
    from torch._dynamo.comptime import comptime

    answers: list[Any] = []
    comptime(_call_untraced)
    return answers[0] if answers else None  # after a graph break, this may run eagerly


def _call_untraced(frame: Any) -> None:
    from torch._dynamo.variables import ConstantVariable

    names = "function", "arguments", "answers"
    function, arguments, answers = (_variable(frame, name) for name in names)
    answers.items.append(ConstantVariable.create(_real(function)(*_real(arguments))))


def _variable(frame: Any, name: str) -> Any:
    return frame.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()


def _real(variable: Any) -> Any:
    from torch._dynamo import variables

    match variable := variable.realize():
        case variables.TensorVariable():
            return variable.as_proxy().node.meta["example_value"]
        case variables.BaseListVariable():
            return tuple(map(_real, variable.items))
        case variables.ConstDictVariable():
            return {_real(key.vt): _real(value) for key, value in variable.items.items()}
        case variables.UserDefinedObjectVariable():
            return variable.value
    return variable.as_python_constant() if variable.is_python_constant() else object()


# The graph that is being compiled, as a fake kernel sees it.


def example_value(number: int | torch.SymInt) -> int:
    """The value in the call being traced. Unlike `int`, this adds no guard."""
    return (number.node.hint or 0) if isinstance(number, torch.SymInt) else number


def free_symbols(*numbers: int | torch.SymInt) -> set[object]:
    return {symbol for size in numbers if isinstance(size, torch.SymInt) for symbol in size.node.expr.free_symbols}


def fix_symbols(number: int | torch.SymInt) -> bool:
    """Guards on its value in this trace. False if it has none, as it depends on a tensor's values."""
    if isinstance(number, torch.SymInt) and number.node.hint is None:
        return False
    int(number)
    return True


def traced_base(tensor: Tensor) -> tuple[Tensor, torch.fx.Node | None]:
    """The tensor that an op's write is charged to, and its node if AOTAutograd is making a graph."""
    from torch._higher_order_ops.auto_functionalize import get_base
    from torch._subclasses.functional_tensor import FunctionalTensor
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    if not isinstance(tensor, FunctionalTensor) or (mode := get_proxy_mode()) is None:
        return tensor, None
    if torch.is_inference_mode_enabled() and not torch._inductor.config.enable_auto_functionalized_v2:
        return tensor, None  # no base is recorded
    base = tensor if (base := get_base(tensor)) is None else base
    slot = get_proxy_slot(base.from_functional(), mode.tracer, None)
    return base, None if slot is None else slot.proxy.node


def tracked_inputs(fake: Tensor) -> list[Any]:
    """Each graph input's `.fake` and `.source`. Dynamo also tracks the base of each view, but for its guards alone."""
    shape_env = getattr(getattr(fake, "fake_mode", None), "shape_env", None)
    tracked = getattr(shape_env, "tracked_fakes", None) or ()
    return [entry for entry in tracked if getattr(entry.source, "member", None) != "_base"]


def when_dynamo_has_the_graph(callback: Callable[..., None], *arguments: object) -> None:
    """Calls back with the arguments and the whole graph module, if Dynamo is tracing."""
    tracing = getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None)
    if (translator := getattr(tracing, "current_tx", None)) is not None:
        translator.output.add_graph_finalizer(functools.partial(callback, *arguments))


def guard_storage_offset(source: Any) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import TensorProperty, TensorPropertySource

    install_guard(TensorPropertySource(source, TensorProperty.STORAGE_OFFSET).make_guard(GuardBuilder.EQUALS_MATCH))


def guard_by_call(owner: object, name: str) -> None:
    """In code that Dynamo traces: calls a method now, and before each run of the graph, which needs the same answer.

    Nothing in the method is traced. An owner that was made inside the graph gets no call.
    """
    from torch._dynamo.comptime import comptime

    comptime(_install_call_guard)


def _install_call_guard(frame: Any) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource

    owner = _variable(frame, "owner").realize()
    name = frame.get_local("name").as_python_constant()
    if owner.source is not None:
        getattr(owner.value, name)()
        if not torch.compiler.is_exporting():
            source = CallFunctionNoArgsSource(AttrSource(owner.source, name))
            install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))


def guard_aliasing(first: Tensor, second: Tensor) -> None:
    """In code that Dynamo traces: the graph runs only while the two share a buffer as they do now, or share none."""
    from torch._dynamo.comptime import comptime

    comptime(_install_aliasing_guard)


def _install_aliasing_guard(frame: Any) -> None:
    from torch._dynamo.guards import install_guard

    first, second = (_input_behind(frame.get_local(name).as_proxy().node) for name in ("first", "second"))
    if first is None or second is None:
        return
    starts = [example_value(it.fake.storage_offset()) * it.fake.element_size() for it in (first, second)]
    check = "{}.untyped_storage() is not {}.untyped_storage()"
    if first.fake.untyped_storage() is second.fake.untyped_storage():
        check = f"{{}}.data_ptr() - {{}}.data_ptr() == {starts[0] - starts[1]}"

    def aliasing(builder: Any, guard: Any) -> None:
        code = [check.format(builder.arg_ref(guard), builder.arg_ref(second.source.make_guard(aliasing)))]
        builder.add_python_lambda_leaf_guard_to_root(code, code)

    install_guard(first.source.make_guard(aliasing))


def _input_behind(view: Any) -> Any:
    """The entry of `tracked_inputs` that a node is taken from, or None if the graph makes its tensor."""
    while view.all_input_nodes:
        view = view.all_input_nodes[0]
    fake = view.meta.get("example_value")
    return next((entry for entry in tracked_inputs(fake) if entry.fake is fake), None)


# A module's own members. The public accessors leave out those that are None, and are slow.

own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Tensor | None]] = attrgetter("_buffers")
own_modules: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")


def saved_metadata(state_dict: dict[str, Any], prefix: str) -> dict[str, Any]:
    """What a state dict that is being made notes of the module at `prefix`. Loading hands it back to that module."""
    metadata: dict[str, Any] = getattr(state_dict, "_metadata", {}).get(prefix[:-1], {})
    return metadata


PRE_HOOKS_WITH_KWARGS, BACKWARD_HOOKS_ARE_FULL = "_forward_pre_hooks_with_kwargs", "_is_full_backward_hook"
HOOK_ATTRIBUTES = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
MEMBER_ATTRIBUTES = "_buffers", "_modules"
CALL_ATTRIBUTES = "forward", "_call_impl", "_compiled_call_impl"  # what a call of a module goes through


def has_global_hooks() -> bool:
    forward = all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks
    return bool(forward or all_modules._global_backward_hooks or all_modules._global_backward_pre_hooks)


# Autograd.


def register_autograd(
    library: torch.library.Library, op: Any, backward: Any, setup_context: Any, shortcut: Callable[..., Any]
) -> None:
    """As `torch.library.register_autograd`, whose kernel passes all the arguments through the dispatcher once more.

    Without grad mode, `shortcut` gets them first, and gives the results or None.
    """
    usual = library_autograd.make_autograd_impl(op, library_autograd.Info(backward, setup_context))

    def kernel(keys: Any, *arguments: Any) -> Any:
        return (not torch.is_grad_enabled() and shortcut(*arguments)) or usual(keys, *arguments)

    library.impl(op, hidden_from_dynamo(kernel), "Autograd", with_keyset=True)


def saved_results(node: Any) -> list[Any]:
    """What an autograd node has saved that may be its own result. Unpacking could run a checkpoint's forward pass."""
    names = [name for name in dir(node) if name.startswith(("_raw_saved_result", "_raw_saved_tensors"))]

    def members(name: str) -> tuple[Any, ...]:
        return slot if isinstance(slot := getattr(node, name), tuple) else (slot,)

    if hasattr(torch._C._autograd.SavedTensor, "data"):
        return [entry.data for name in names for entry in members(name) if entry is not None]
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:  # torch 2.9 can only unpack
        return []
    try:
        unpacked = ["saved_tensors" if name == "_raw_saved_tensors" else name.removeprefix("_raw") for name in names]
        return [entry for name in unpacked for entry in members(name)]
    except RuntimeError:  # the backward pass will raise this too
        return []


# Export.

is_jit_tracing = torch._C._is_tracing
# For a module's class. Without it, strict export in torch 2.9 cannot find a method through a descriptor.
INLINED_MODULE = {"torchdynamo_force_dynamic": True}


def trace_as(tensor: Tensor, other: Tensor) -> None:
    """From now on, the JIT's tracer records a use of the tensor as a use of the other."""
    torch._C._set_value_trace(tensor, torch._C._get_value_trace(other))  # type: ignore[attr-defined]


class without_jit_tracing:
    def __enter__(self) -> None:
        self._state = torch._C._get_tracing_state()
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]

    def __exit__(self, *error: object) -> None:
        torch._C._set_tracing_state(self._state)  # type: ignore[attr-defined]


def decompose_in_export(op: Any, decomposition: Callable[..., Any]) -> None:
    """Puts the op in `torch.export.default_decompositions()`, which lists those with a composite kernel in Python.

    The compilers and fake tensors try such a kernel too. So it declines outside `run_decompositions`, which alone gives
    the op a CPU kernel in Python.
    """

    def kernel(*arguments: Any, **keywords: Any) -> Any:
        if torch._C.DispatchKey.CPU in op.py_kernels:
            return decomposition(*arguments, **keywords)
        # Inductor copies that table, and would then refuse to call the op of its own accord.
        if (inductor := sys.modules.get("torch._inductor.lowering")) is not None and op not in inductor.lowerings:
            strides = inductor.tag_to_layout_constraint(torch.Tag.needs_exact_strides)
            inductor.make_fallback(op, strides, warn=False, override_decomp=True)
        return NotImplemented

    op.py_impl(torch._C.DispatchKey.CompositeImplicitAutograd)(kernel)
