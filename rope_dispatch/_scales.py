"""A reference to the scales that a kernel finds."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from ._base.pytree import register_reference
from ._paging.sinks import check_dynamic_scales


@dataclass(frozen=True, eq=False)
class DynamicScales:
    """Makes a call find a scale for each group of channels, `max(amax / the largest code, min_scale)`, and store it.

    Args:
        scales: Shaped as its cache tensor or output, but for a last dimension that counts each head's equal groups.
            It is fp32, `float8_e8m0fnu`, or NVFP4's `float8_e4m3fn`, and is not copied.
        min_scale: The least that a scale may be.
        power_of_two: Round each scale up to a power of two. e8m0 scales always are.
        global_scale: An fp32 tensor of one entry. e4m3 scales are stored divided by it.

    Raises:
        TypeError, ValueError: An argument has the wrong type, dtype or value. The cache, or the call, checks the shape.

    Example:
        >>> scales = torch.zeros(32, 2, 1)  # one for each slot and head
        >>> cache = rd.KVCache(torch.zeros(32, 2, 64, dtype=torch.int8), None, k_scale=rd.DynamicScales(scales))
        >>> _ = rd.append_kv(torch.full((1, 2, 64), 254.0), None, cache, torch.tensor([0]))
        >>> cache.k[0, 0, 0], scales[0, 0, 0]
        (tensor(127, dtype=torch.int8), tensor(2.))
    """

    scales: Tensor
    _: KW_ONLY
    min_scale: float = 1e-12
    power_of_two: bool = False
    global_scale: Tensor | None = None

    def __post_init__(self) -> None:
        check_dynamic_scales(self.scales, self.min_scale, self.power_of_two, self.global_scale)


def scale_fields(scale: Any) -> tuple[Any, ...]:
    """One tensor's scale, scales, min_scale and power_of_two in a `CacheGroup`."""
    if not isinstance(scale, DynamicScales):
        return scale, None, None, None
    min_scale = float(scale.min_scale) if isinstance(scale.scales, Tensor) else scale.min_scale
    return scale.global_scale, scale.scales, min_scale, scale.power_of_two


def finishing_options(q_scale: Any, k_scale: Any, q_factor: Any) -> tuple[Any, ...]:
    """The fields of `Options` from `q_scale` on."""
    q_fixed, q_scales, q_min_scale, q_power_of_two = scale_fields(q_scale)
    k_fixed, k_scales, k_min_scale, k_power_of_two = scale_fields(k_scale)
    return (
        q_fixed,
        None,
        q_min_scale,
        q_power_of_two,
        k_fixed,
        k_min_scale,
        k_power_of_two,
        q_factor,
        q_scales,
        k_scales,
    )


def scale_of(scale: Any, scales: Any, min_scale: Any, power_of_two: Any) -> Tensor | DynamicScales | None:
    """The inverse of `scale_fields`."""
    if scales is None:
        return scale  # type: ignore[no-any-return]
    return DynamicScales(scales, min_scale=min_scale, power_of_two=power_of_two, global_scale=scale)


# Exported programs hold the order of the leaves.
_LEAVES = "scales", "min_scale", "power_of_two", "global_scale"


def _rebuild(leaves: Any, _: object) -> DynamicScales:
    rebuilt = DynamicScales.__new__(DynamicScales)  # unchecked, as torch.export also builds trees of placeholders
    vars(rebuilt).update(zip(_LEAVES, leaves, strict=True))
    return rebuilt


register_reference(DynamicScales, lambda scales: ({name: getattr(scales, name) for name in _LEAVES}, None), _rebuild)
