"""The vendor's RMSNorm with its backward pass, and its LayerNorm. Other norms are left to the reference."""

import torch
from torch import Tensor

from .._reference.norm import Norms
from ..job import Norm
from .vendor import FROM_A2, Chip, Vendor, VendorOp


class FusedNorms(VendorOp, Norms):
    name = "npu_rms_norm"
    chips = (*FROM_A2, Chip.INFERENCE_310P)

    def __init__(self, vendor: Vendor, dtype: torch.dtype) -> None:
        """`dtype` is that of a forward pass's input and result."""
        super().__init__(vendor)
        self._dtype = dtype

    def takes(self, norm: Norm, width: int) -> bool:
        """For a forward pass."""
        is_plain = (norm.centered or norm.bias is None) and (norm.across_heads or not norm.differs_by_head(width))
        is_wide_enough = self.vendor.chip in FROM_A2 or width >= 16  # the 310P needs 32 bytes
        return is_plain and is_wide_enough and self.absence(self._dtype) is None

    def normalized(self, heads: Tensor, norm: Norm) -> Tensor:
        if not self.takes(norm, heads.shape[3]):
            return super().normalized(heads, norm)
        heads = heads.to(torch.promote_types(heads.dtype, self._dtype))
        gamma = _gamma(norm, heads)
        if norm.centered:  # torch_npu gives PyTorch's own op a fused kernel
            bias = None if norm.bias is None else _in_shape(norm.bias, gamma.shape)
            if gamma.dtype != heads.dtype or (bias is not None and bias.dtype != heads.dtype):
                heads, gamma, bias = heads.float(), gamma.float(), None if bias is None else bias.float()
            return torch.layer_norm(heads, gamma.shape, gamma, bias, norm.eps)
        if gamma.dtype != heads.dtype:  # from A2 on, an fp32 weight goes with any input
            heads, gamma = heads if self.vendor.chip in FROM_A2 else heads.float(), gamma.float()
        result: Tensor = self.vendor.ops.npu_rms_norm(heads, gamma, norm.eps)[0]
        return result

    def gradients(self, gradient: Tensor, heads: Tensor, norm: Norm) -> tuple[Tensor, list[Tensor]]:
        if norm.centered or not self.takes(norm, heads.shape[3]):
            return super().gradients(gradient, heads, norm)
        gradient, heads = gradient.float(), heads.float()
        gamma = _gamma(norm, heads).float()
        _, inverse_rms = self.vendor.ops.npu_rms_norm(heads, gamma, norm.eps)  # the forward pass keeps only its input
        of_heads, of_gamma = self.vendor.ops.npu_rms_norm_backward(gradient, heads, gamma, inverse_rms)
        if (weight := norm.learned[0]) is None:
            return of_heads, []
        return of_heads, [(of_gamma if of_gamma.numel() == weight.numel() else of_gamma.sum(0)).reshape(weight.shape)]


def _gamma(norm: Norm, heads: Tensor) -> Tensor:
    """The factor, in the shape of the dimensions that the mean is over."""
    shape = heads.shape[2 if norm.across_heads else 3 :]
    if norm.weight is None:
        return heads.new_ones(shape)
    return _in_shape(norm.weight.float() + norm.weight_offset if norm.weight_offset else norm.weight, shape)


def _in_shape(parameter: Tensor, shape: torch.Size) -> Tensor:
    return parameter.reshape(shape) if parameter.numel() == shape.numel() else parameter.reshape(-1).expand(shape)
