"""What the adapters' own autograd Functions share. They serve eager training, and the native routes serve all else."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._base.tracing import has_address, is_traced, may_be_transformed
from .._dispatch import override


def is_plain_eager(*tensors: Tensor) -> bool:
    return not (is_traced() or may_be_transformed()) and all(map(has_address, tensors))


def save_arguments(ctx: Any, arguments: Sequence[Any]) -> None:
    """Also saves `ctx.order`, since a backward pass keeps its forward's backend."""
    tensors = [it if isinstance(it, Tensor) else None for it in arguments]
    ctx.save_for_backward(*(it.clone() if it is not None and it.is_inference() else it for it in tensors))
    ctx.others, ctx.order = [None if isinstance(it, Tensor) else it for it in arguments], override.order


def saved_arguments(ctx: Any) -> list[Any]:
    return [other if it is None else it for it, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
