"""What the probes find: what a model's rotation function computes, and how it is called."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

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
