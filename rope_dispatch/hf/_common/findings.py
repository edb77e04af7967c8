"""What the probes find: what a model's rotation function or norm computes, and how it is called."""

from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

OF_EVERY_MODULE = {*vars(nn.Module()), "_is_hf_initialized"}  # the attributes that are no setting of a norm

# Where cos and sin hold the angle of pair j, out of P pairs:
#   "single"      column j of P
#   "first half"  column j of 2P; the others are not read
#   "halves"      columns j and j + P, one for each channel of the pair
#   "neighbours"  columns 2j and 2j + 1, likewise
#   "complex"     column j of one table, cos + i sin
Columns = Literal["single", "first half", "halves", "neighbours", "complex"]
# These are a rotation only if a pair's two columns are equal.
REPEATED_COLUMNS = ("halves", "neighbours")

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

    def layout_of(self, q_rank: int, cos: Tensor, unsqueeze_dim: int | None) -> str | None:
        if cos.ndim not in (2, 3):
            return None
        return self.layouts.get((unsqueeze_dim, q_rank, "s" if cos.ndim == 2 else "1s" if cos.shape[0] == 1 else "bs"))


def twin_columns(table: Tensor, columns: str) -> tuple[Tensor, Tensor]:
    """The two views that are equal if the table has these repeated columns."""
    first, second = table.chunk(2, -1) if columns == "halves" else (table[..., ::2], table[..., 1::2])
    return first, second


def one_column_a_pair(columns: Columns, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Views, as `apply_cos_sin` takes them."""
    if columns == "single":
        return cos, sin
    if columns == "complex":
        return cos.real, sin.imag
    if columns == "neighbours":
        return cos[..., ::2], sin[..., ::2]
    pairs = cos.shape[-1] // 2
    return cos[..., :pairs], sin[..., :pairs]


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
