"""Where tensors lie, how much memory they need, and how much they have. A storage can be freed or shrunk."""

from torch import Tensor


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
