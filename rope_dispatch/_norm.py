"""A reference to the caller's norm."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ._base.checks import wrong_type
from ._base.pytree import register_reference


@dataclass(frozen=True, eq=False)
class HeadNorm:
    """RMSNorm over each head, before the rotation: `x * rsqrt(mean(x^2) + eps) * (weight + weight_offset)`.

    Args:
        weight: `[head_size]`, in any float dtype. It is not copied, and may require grad.
        weight_offset: 1 for Gemma, which stores its weights less 1.
    """

    weight: Tensor
    eps: float = 1e-6
    weight_offset: float = 0.0


def norm_group(name: str, norm: HeadNorm | None) -> tuple[Any, ...] | None:
    """The fields of a `NormGroup`."""
    if norm is None:
        return None
    if not isinstance(norm, HeadNorm):
        raise wrong_type(name, norm, "a HeadNorm or None")
    if norm.weight is None:
        raise wrong_type(f"{name}.weight", None, "a tensor")
    return norm.weight, norm.eps, norm.weight_offset


# Exported programs hold this order, so a new leaf goes last, and those from before it load without it.
_LEAVES = "weight_offset", "weight", "eps"
register_reference(
    HeadNorm,
    lambda norm: ({name: getattr(norm, name) for name in _LEAVES}, None),
    lambda leaves, _: HeadNorm(**{_LEAVES[place]: leaf for place, leaf in enumerate(leaves)}),
)
