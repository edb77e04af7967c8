"""How much memory a tensor needs, and how much it has. A storage can be freed or shrunk under its tensors."""

from torch import Tensor


def bytes_needed(tensor: Tensor) -> int:
    """From the start of the tensor's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def bytes_held(tensor: Tensor) -> int:
    """From the start of the tensor's first element to the end of its storage."""
    return max(0, tensor.untyped_storage().nbytes() - int(tensor.storage_offset()) * tensor.element_size())
