"""Each `npu` storage borrows the memory of a CPU storage, and each op runs on CPU aliases of its arguments.

The tensors are plain `torch.Tensor`s with real addresses, as on the hardware.
"""

import contextlib

import torch
from torch.utils import backend_registration

IS_POSSIBLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
aten = torch.ops.aten
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_METADATA_OPS = [
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.view_as_real.default,
    aten.view_as_complex.default,
    aten.set_.source_Storage,
    aten.set_.source_Storage_storage_offset,
]
_WAITING_OPS = {"aten::_local_scalar_dense", "aten::nonzero", "aten::equal"}
_libraries = []
waits = []  # the ops that would have made the host wait for the device
copied_whole = []  # the sizes of strided tensors that `index_put_` wrote: the real op copies them out and back


def on_cpu(value):
    if isinstance(value, torch.device) and value.type == "npu":
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor) or value.device.type != "npu":
        return value
    storage = getattr(value.untyped_storage(), "lender", None) or torch.UntypedStorage()
    return torch.empty(0, dtype=value.dtype, device="cpu").set_(storage, *_geometry(value))


def on_npu(value):
    if not isinstance(value, torch.Tensor):
        return value
    return _point_at(torch._C._acc.create_empty_tensor((0,), value.dtype), value)


def _geometry(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _point_at(npu_tensor, cpu_tensor):
    lender = cpu_tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(lender.data_ptr(), torch.device("npu", 0), lender.nbytes())
    storage.lender = lender
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, npu_tensor, storage, *_geometry(cpu_tensor))
    return npu_tensor


def _as_declared(value, declared):
    """Python gets a number where the dispatcher held a tensor made from one."""
    if isinstance(value, int | float) and declared.type == torch.TensorType.get():
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")
    return value


def _mapped(function, value):
    """`tree_map` for an op's arguments and results, at a fraction of its cost."""
    if isinstance(value, list | tuple):
        return type(value)([_mapped(function, it) for it in value])
    return {name: _mapped(function, it) for name, it in value.items()} if isinstance(value, dict) else function(value)


def _fallback(op, *args, **kwargs):
    args = [_as_declared(value, declared) for value, declared in zip(args, op._schema.arguments, strict=False)]
    leaves = []
    _mapped(leaves.append, (args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if any(tensor.device.type == "cpu" and tensor.ndim > 0 for tensor in tensors):
        raise RuntimeError(f"{op} got tensors on both cpu and npu")
    if op.name() in _WAITING_OPS:
        waits.append(op.name())
    if "index_put" in op.name() and not args[0].is_contiguous():
        copied_whole.append(args[0].numel())
    aliases = {id(tensor): on_cpu(tensor) for tensor in tensors}
    args, kwargs = _mapped(lambda leaf: aliases[id(leaf)] if id(leaf) in aliases else on_cpu(leaf), (args, kwargs))
    originals = {id(aliases[id(tensor)]): tensor for tensor in tensors}

    def back(result):
        original = originals.get(id(result))
        if original is None:
            return on_npu(result)
        return original if _geometry(original) == _geometry(result) else _point_at(original, result)  # a resized out=

    return _mapped(back, op(*args, **kwargs))


def _copy_from(source, target, non_blocking=False):
    if target.device.type == "cpu":
        waits.append("a copy to the host")
    on_cpu(target).copy_(on_cpu(source))
    return target


def install():
    module = backend_registration._DummyBackendModule()
    module._lazy_init = lambda: None
    module.device = lambda device: contextlib.nullcontext()
    module.is_current_stream_capturing = lambda: False
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    backend_registration._setup_privateuseone_for_python_backend("npu", module)
    everything, operators = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([everything, operators])
    everything.fallback(_fallback, "PrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    operators.impl("_copy_from", _copy_from, "PrivateUse1")
    for op in _METADATA_OPS:
        operators.impl(op, lambda *args, op=op: op.redispatch(_CPU_KERNEL, *args), "PrivateUse1")
    torch.accelerator.synchronize = lambda device=None: waits.append("synchronize")
