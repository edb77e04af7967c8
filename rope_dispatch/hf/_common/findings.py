"""What the probes find: what a model's rotation function or norm computes, and how it is called."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from torch import nn

OF_EVERY_MODULE = {*vars(nn.Module()), "_is_hf_initialized"}  # the attributes that are no setting of a norm

# The columns of cos and sin that a function reads for pair j, out of P pairs:
#   "each channel"  one of 2P for each of the pair's channels. Models make the two equal, but nothing relies on that
#   "single"        column j of P
#   "first half"    column j of 2P
#   "even and odd"  column 2j of cos, and column 2j + 1 of sin
#   "complex"       column j of one table, cos + i sin
Columns = Literal["each channel", "single", "first half", "even and odd", "complex"]

# What tells a call's layout: `unsqueeze_dim`, q's rank, and cos's leading axes, which are "bs", "1s" or "s".
LayoutKey = tuple[int | None, int, str]


class UnprovenError(Exception):
    """Says why a module stays as it is."""


class Parameters(NamedTuple):
    """The names of a function's parameters, by role."""

    in_order: tuple[str, ...]
    q: str
    k: str | None
    cos: str
    sin: str | None  # None beside a complex table
    default_unsqueeze_dim: int | None


class Variant(NamedTuple):
    parameters: Parameters
    columns: Columns
    style: str
    negates_sin: bool
    layouts: dict[LayoutKey, str]
    partial: Literal["leading", "trailing"] | None = None  # which channels of a wider head rotate
    promotes: bool = False  # whether a wider table widens the results
    takes_q_alone: bool = False
    ignores_position_ids: bool = False

    def layout_of(self, q_rank: int, table: Sequence[int], unsqueeze_dim: int | None) -> str | None:
        if len(table) not in (2, 3):
            return None
        return self.layouts.get((unsqueeze_dim, q_rank, "s" if len(table) == 2 else "1s" if table[0] == 1 else "bs"))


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
