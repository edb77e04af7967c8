"""The Hadamard transform, by butterflies. Each result has the same bits in any layout of the block."""

import triton
import triton.language as tl

from .access import log2


@triton.jit
def _butterflies(values: "tl.tensor", distance: tl.constexpr) -> "tl.tensor":
    """Each two columns that lie `distance` apart become their sum and their difference."""
    couples = tl.reshape(values, (values.shape[0], values.shape[1] // (2 * distance), 2, distance))
    bits = couples.to(tl.int32, bitcast=True)
    # This compiles to one shuffle, or to nothing within a thread. A `split` would move the block to another layout.
    partners = (tl.sum(bits, 2, keep_dims=True) - bits).to(tl.float32, bitcast=True)
    signs = tl.where(tl.arange(0, 2) == 0, 1.0, -1.0)[None, None, :, None]
    return tl.reshape(tl.fma(couples, signs, partners), values.shape)


@triton.jit
def transformed(values: "tl.tensor", size: tl.constexpr) -> "tl.tensor":
    """Each run of `size` columns times Sylvester's matrix over sqrt(size)."""
    for stage in tl.static_range(log2(size)):
        values = _butterflies(values, 1 << stage)
    return values * size**-0.5
