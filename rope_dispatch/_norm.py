"""A reference to the caller's norm."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from ._base.checks import wrong_type
from ._base.pytree import register_reference


@dataclass(frozen=True, eq=False)
class HeadNorm:
    """An RMSNorm or LayerNorm: `(x - m) * rsqrt(mean((x - m)^2) + eps) * (weight + weight_offset) + bias`.

    Args:
        weight, bias: `[head_size]`, `[heads, head_size]`, `[heads * head_size]` or None, in any float dtype. They are
            not copied, and may require grad. Without a weight the factor is 1.
        weight_offset: 1 for Gemma, which stores its weights less 1.
        centered: m is the mean of x, as in LayerNorm, and not 0.
        across_heads: Take the means over all of a token's heads, and not over each.
        after_rotation: Rotate first.
    """

    weight: Tensor | None
    eps: float = 1e-6
    weight_offset: float = 0.0
    _: KW_ONLY
    # A stored norm may lack these, and then finds the defaults on the class.
    bias: Tensor | None = None
    centered: bool = False
    across_heads: bool = False
    after_rotation: bool = False


def _is_plain(norm: HeadNorm) -> bool:
    return norm.bias is None and norm.centered is False and norm.across_heads is False and norm.after_rotation is False


def norm_group(name: str, norm: HeadNorm | None) -> tuple[Any, ...] | None:
    """The fields of a `NormGroup`."""
    if norm is None:
        return None
    if not isinstance(norm, HeadNorm):
        raise wrong_type(name, norm, "a HeadNorm or None")
    if norm.eps is None:  # with no weight either, it would pass for no norm
        raise wrong_type(f"{name}.eps", None, "a number")
    if _is_plain(norm):
        return norm.weight, norm.eps, norm.weight_offset
    return norm.weight, norm.eps, norm.weight_offset, norm.bias, norm.centered, norm.across_heads, norm.after_rotation


# Exported programs hold the order and the count of leaves. So a new leaf goes last, and a plain norm keeps three.
_LEAVES = "weight_offset", "weight", "eps", "bias", "centered", "across_heads", "after_rotation"
register_reference(
    HeadNorm,
    lambda norm: ({name: getattr(norm, name) for name in (_LEAVES[:3] if _is_plain(norm) else _LEAVES)}, None),
    lambda leaves, _: HeadNorm(**{_LEAVES[place]: leaf for place, leaf in enumerate(leaves)}),
)
