"""What the adapters' own autograd Functions share. They serve eager training, and the native routes serve all else."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._base.tracing import has_address, is_traced, may_be_transformed
from ..._dispatch import override


def is_plain_eager(*tensors: Tensor) -> bool:
    return not (is_traced() or may_be_transformed()) and all(map(has_address, tensors))


def save_arguments(ctx: Any, arguments: Sequence[Any]) -> None:
    """Also saves `ctx.order`, since a backward pass keeps its forward's backend."""
    tensors = [value if isinstance(value, Tensor) else None for value in arguments]
    ctx.save_for_backward(
        *(tensor.clone() if tensor is not None and tensor.is_inference() else tensor for tensor in tensors)
    )
    ctx.others, ctx.order = [None if isinstance(value, Tensor) else value for value in arguments], override.order


def saved_arguments(ctx: Any) -> list[Any]:
    return [other if tensor is None else tensor for tensor, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
