"""The Hadamard transform of a table that has one."""

import torch
from torch import Tensor

from ..job import arithmetic_dtype


def transformed(heads: Tensor, size: int) -> Tensor:
    """Each run of `size` channels times Sylvester's matrix over sqrt(size). The transform is its own inverse.

    It takes sums and differences, since a matmul may round its inputs to TF32 or to autocast's dtype.
    """
    heads, distance = heads.to(arithmetic_dtype(heads.dtype)), 1
    while distance < size:
        first, second = heads.unflatten(-1, (heads.shape[-1] // (2 * distance), 2, distance)).unbind(-2)
        heads, distance = torch.stack([first + second, first - second], dim=-2).flatten(-3), 2 * distance
    scaled: Tensor = heads * size**-0.5
    return scaled
