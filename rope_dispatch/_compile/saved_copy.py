"""A copy for a backward pass to read after the original has been overwritten."""

import torch
from torch import Tensor

from .._base.tracing import may_be_transformed
from .library import LIBRARY, register

_opaque_copy = register(
    "saved_copy(Tensor tensor) -> Tensor", lambda tensor: tensor.clone(), torch.empty_like, plain=torch.clone
)
torch.library.register_autograd(_opaque_copy, lambda ctx, gradient: gradient, lib=LIBRARY)


def saved_copy(tensor: Tensor) -> Tensor:
    """The compiler would drop a clone, and save the original in its place."""
    copy: Tensor = (
        _opaque_copy(tensor) if torch.compiler.is_compiling() and not may_be_transformed() else tensor.clone()
    )
    return copy
