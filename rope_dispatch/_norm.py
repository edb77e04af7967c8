"""A reference to the caller's norm."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ._base.checks import wrong_type
from ._base.pytree import register_reference
from .backends._torch.internals import HOOK_ATTRIBUTES


@dataclass(frozen=True, eq=False)
class HeadNorm:
    """An RMSNorm or LayerNorm: `(x - m) * rsqrt(mean((x - m)^2) + eps) * (weight + weight_offset) + bias`.

    Pass it as a norm argument, such as `q_norm`. That call checks its fields, and applies it in the same kernel.

    Args:
        weight, bias: `[head_size]`, `[heads, head_size]`, `[heads * head_size]` or None, in any float dtype. They are
            not copied, and may require grad. Without a weight the factor is 1.
        eps: A finite number, at least 0.
        weight_offset: 1 for Gemma, which stores its weights less 1.
        centered: m is the mean of x, as in LayerNorm, and not 0.
        across_heads: Take the means over all of a token's heads, and not over each.
        after_rotation: Rotate first.

    Example:
        >>> table, norm = rd.RopeTable.build(2, max_positions=8), rd.HeadNorm(torch.tensor([1.0, 2.0]))
        >>> q, _ = rd.rotary_embedding(torch.full((1, 1, 2), 5.0), None, table, torch.tensor([0]), q_norm=norm)
        >>> q.round(decimals=4)
        tensor([[[1., 2.]]])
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


AnyNorm = HeadNorm | nn.RMSNorm | nn.LayerNorm


def _is_plain(norm: HeadNorm) -> bool:
    return norm.bias is None and norm.centered is False and norm.across_heads is False and norm.after_rotation is False


def norm_group(name: str, norm: AnyNorm | None, *inputs: Tensor | None) -> tuple[Any, ...] | None:
    """The fields of a `NormGroup`. The norm takes the channels of its `inputs` side by side."""
    if norm is None:
        return None
    if not isinstance(norm, HeadNorm):
        return _module_group(name, norm, [tensor for tensor in inputs if isinstance(tensor, Tensor) and tensor.ndim])
    if norm.eps is None:  # with no weight either, it would pass for no norm
        raise wrong_type(f"{name}.eps", None, "a number")
    if _is_plain(norm):
        return norm.weight, norm.eps, norm.weight_offset
    return norm.weight, norm.eps, norm.weight_offset, norm.bias, norm.centered, norm.across_heads, norm.after_rotation


def _module_group(name: str, norm: object, inputs: list[Tensor]) -> tuple[Any, ...]:
    if not isinstance(norm, (nn.RMSNorm, nn.LayerNorm)):
        raise wrong_type(name, norm, "a HeadNorm, a torch.nn.RMSNorm, a torch.nn.LayerNorm or None")
    centered, remedy = isinstance(norm, nn.LayerNorm), "pass a HeadNorm of its parameters, or call it yourself"
    if type(norm) is not (nn.LayerNorm if centered else nn.RMSNorm):
        raise TypeError(f"{name} is a {type(norm).__name__}, and a subclass may compute anything; {remedy}")
    if "forward" in norm.__dict__ or any(getattr(norm, hooks) for hooks in HOOK_ATTRIBUTES):
        raise ValueError(f"{name} has hooks or a replaced forward, which the kernel would not run; {remedy}")
    eps, weight, channels = norm.eps, norm.weight, math.prod(norm.normalized_shape)
    if eps is None:  # torch takes that of the dtype that it computes in
        eps = 2.0**-52 if inputs and inputs[0].dtype == torch.float64 else 2.0**-23
    across_heads = bool(channels != sum([tensor.shape[-1] for tensor in inputs]))
    bias = norm.bias if centered else None
    return weight, eps, 0.0, bias, centered, across_heads, False, None, None, channels if weight is None else None


# Exported programs hold the order and the count of leaves. So a new leaf goes last, and a plain norm keeps three.
_LEAVES = "weight_offset", "weight", "eps", "bias", "centered", "across_heads", "after_rotation"
register_reference(
    HeadNorm,
    lambda norm: ({name: getattr(norm, name) for name in (_LEAVES[:3] if _is_plain(norm) else _LEAVES)}, None),
    lambda leaves, _: HeadNorm(**{_LEAVES[place]: leaf for place, leaf in enumerate(leaves)}),
)
