"""A head's RMSNorm and its gradients, for backends that are written in tensor ops."""

from torch import Tensor

from .job import Norm, Segment, arithmetic_dtype


def _factors(heads: Tensor, norm: Norm) -> tuple[Tensor, Tensor, Tensor]:
    """The heads at unit mean square, what made them so, and the weight."""
    heads = heads.to(arithmetic_dtype(heads.dtype))
    inverse_rms = (heads.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    return heads * inverse_rms, inverse_rms, norm.weight.to(heads.dtype) + norm.weight_offset


def normalized(heads: Tensor, norm: Norm) -> Tensor:
    """Not yet rounded."""
    unit, _, weight = _factors(heads, norm)
    return unit * weight


def norm_gradients(gradient: Tensor, heads: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """Those of [batch, sequence, head, channel] heads and of the weight, from that of the norm's result."""
    unit, inverse_rms, weight = _factors(heads, norm)
    weighted = gradient * weight
    along_unit = (weighted * unit).mean(-1, keepdim=True)
    return inverse_rms * (weighted - unit * along_unit), (gradient * unit).sum((0, 1, 2))


def with_rotated(heads: Tensor, offset: int, rotated: Tensor) -> Tensor:
    """The heads in the dtype of `rotated`, which takes the place of their channels from `offset` on."""
    if rotated.shape[3] == heads.shape[3]:
        return rotated
    return heads.to(rotated.dtype).slice_scatter(rotated, 3, offset, offset + rotated.shape[3])


def finish_backward(segment: Segment, gradient: Tensor) -> None:
    """Write the results of a norm's backward segment, given its rotated source."""
    assert segment.norm is not None and segment.norm_gradient is not None and segment.output is not None
    heads, sums = segment.norm_gradient.input.view(segment.width), segment.norm_gradient.weight_sums
    gradient, weight_gradient = norm_gradients(gradient, heads, segment.norm)
    segment.output.view(segment.width).copy_(gradient)
    sums.zero_()[0].copy_(weight_gradient)
