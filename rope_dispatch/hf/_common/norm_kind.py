"""What a probe finds that a norm module computes."""

from typing import Any, NamedTuple

from torch import nn

OF_EVERY_MODULE = {*vars(nn.Module()), "_is_hf_initialized"}  # the attributes that are no setting of a norm


class NormKind(NamedTuple):
    """A module that computes a `HeadNorm`. `weight`, `eps` and `bias` are the names of its attributes."""

    cls: type[nn.Module]
    weight: str | None
    eps: str
    weight_offset: float
    settings: tuple[tuple[str, Any], ...]  # its other attributes, as they were when it was probed
    bias: str | None = None
    centered: bool = False
    across_heads: bool = False  # whether the means cover both axes of `shape`
    shape: tuple[int, ...] = ()  # the last axes of its input, if it fixes them
    unset: tuple[str, ...] = ()  # its parameters that were None

    @property
    def parameter_names(self) -> list[str]:
        return [name for name in (self.weight, self.bias) if name is not None]
