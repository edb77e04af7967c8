"""What the probes find: what a call of a model's rotation function computes."""

from typing import Literal, NamedTuple

import torch

# How the call's tables hold cos and sin:
#   "apart"         two tensors
#   "stacked"       one, along its first axis
#   "side by side"  one, as the halves of its last axis
#   "alternating"   one, as its even and its odd columns
#   "pairs"         one, [..., column, 2]
#   "complex"       one, cos + i sin
#   "matrices"      one, [..., pair, 2, 2]. Any such matrix is a rotation with a cos and a sin for each channel
#   "angles"        one, whose cos and sin the function takes
Packing = Literal["apart", "stacked", "side by side", "alternating", "pairs", "complex", "matrices", "angles"]
CHANNEL_AXES = {"pairs": 2, "matrices": 3}  # the others have one

# The columns of cos and sin that a function reads for pair j, out of P pairs:
#   "each channel"  one of 2P for each of the pair's channels. Models make the two equal, but nothing relies on that
#   "single"        column j of P
#   "first half"    column j of 2P
#   "even and odd"  column 2j of cos, and column 2j + 1 of sin
#   "even"          column 2j
Columns = Literal["each channel", "single", "first half", "even and odd", "even"]

# The rows of the tables that the tokens get:
#   "all"                one each
#   "first", "last"      those of a longer table
#   "indexed"            `table[positions]`, where a negative position counts from the end
#   "selected"           the same, but a negative position is an error
#   "after a prefix"     all those of a shorter table, and the tokens before them do not rotate
#   "before a suffix"    the same, for the tokens after them
Rows = Literal["all", "first", "last", "indexed", "selected", "after a prefix", "before a suffix"]

HEADLESS = "bsd"  # the layout of channels that are not yet split into heads


class UnprovenError(Exception):
    """Says why a module stays as it is."""


class NotNowError(UnprovenError):
    """A later call of the same form may be proven."""


class Reading(NamedTuple):
    """One way to read a call as a rotation. It holds no size.

    Attributes:
        heads, tables, positions: Places among the call's tensors.
        axes: What each axis of a table stands for, before its columns: "b", "s", "h", or "1" for nothing. With
            positions, these are their axes.
        swaps: Whether sin comes before cos, or the matrices are transposed.
        partial: Which channels of a wider head rotate.
        repeats: Whether headless channels are several heads, each as wide as the rotation.
        dtype: That of the results.
        is_contiguous: Whether they are so for transposed heads too. A launch's have their inputs' order.
    """

    heads: tuple[int, ...]
    tables: tuple[int, ...]
    packing: Packing
    layout: str
    axes: str
    rows: Rows
    positions: int | None
    columns: Columns = "each channel"
    style: str = "half"
    swaps: bool = False
    negates_sin: bool = False
    partial: Literal["leading", "trailing"] | None = None
    repeats: bool = False
    dtype: torch.dtype = torch.float32
    is_contiguous: bool = False
