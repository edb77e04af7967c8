"""Where tensors lie, how much memory they need, and how much they have. A storage can be freed or shrunk."""

from typing import Any

from torch import Tensor

from .internals import example_value, tracked_inputs


def bytes_needed(tensor: Tensor) -> int:
    """From the start of the tensor's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def bytes_held(tensor: Tensor) -> int:
    """From the start of the tensor's first element to the end of its storage."""
    return max(0, tensor.untyped_storage().nbytes() - int(tensor.storage_offset()) * tensor.element_size())


def joined_view(first: Tensor, second: Tensor) -> Tensor | None:
    """One view of both, if each row of `second` follows that of `first` in memory."""
    (*leading, width), strides = first.shape, first.stride()
    are_adjacent = (
        first.untyped_storage() is second.untyped_storage()
        and second.storage_offset() == first.storage_offset() + width * strides[-1]
        and second.stride(-1) == strides[-1]
        and all(size == 1 or second.stride(dim) == strides[dim] for dim, size in enumerate(leading))
    )
    return first.as_strided((*leading, width + second.shape[-1]), strides) if are_adjacent else None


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
