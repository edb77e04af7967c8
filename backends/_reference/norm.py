"""A norm and its backward pass, on [batch, sequence, head, channel] tensors."""

from torch import Tensor

from ..job import Norm, arithmetic_dtype


class Norms:
    """A backend overrides these for the norms that its vendor has ops for."""

    def normalized(self, heads: Tensor, norm: Norm) -> Tensor:
        result = _weighted(_standardized(heads, norm)[0], norm)
        return result if norm.bias is None else result + _by_head(norm.bias, result)

    def gradients(self, gradient: Tensor, heads: Tensor, norm: Norm) -> tuple[Tensor, list[Tensor]]:
        """From the result's gradient to that of the heads, and to those of the learned parameters."""
        unit, inverse_std = _standardized(heads, norm)
        gradient = gradient.to(unit.dtype)
        weighted = _weighted(gradient, norm)
        along_unit = _mean(weighted * unit, norm)
        if norm.centered:
            weighted = weighted - _mean(weighted, norm)

        sums = []
        for parameter, factor in zip(norm.learned, (unit, None), strict=True):
            if parameter is not None:
                terms = gradient if factor is None else gradient * factor
                dims = (0, 1, 2) if parameter.numel() == heads.shape[3] else (0, 1)
                sums.append(terms.sum(dims).reshape(parameter.shape))
        return inverse_std * (weighted - unit * along_unit), sums


def _standardized(heads: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """The heads at unit mean square, and the factor that made them so."""
    heads = heads.to(arithmetic_dtype(heads.dtype))
    if norm.centered:
        heads = heads - _mean(heads, norm)
    inverse_std = (_mean(heads.square(), norm) + norm.eps).rsqrt()
    return heads * inverse_std, inverse_std


def _mean(heads: Tensor, norm: Norm) -> Tensor:
    return heads.mean((2, 3) if norm.across_heads else 3, keepdim=True)


def _weighted(heads: Tensor, norm: Norm) -> Tensor:
    if norm.weight is None:
        return heads
    weight = _by_head(norm.weight, heads)
    return heads * (weight + norm.weight_offset if norm.weight_offset else weight)


def _by_head(parameter: Tensor, heads: Tensor) -> Tensor:
    is_shared = parameter.numel() == heads.shape[3]
    return (parameter if is_shared else parameter.reshape(heads.shape[2:])).to(heads.dtype)
