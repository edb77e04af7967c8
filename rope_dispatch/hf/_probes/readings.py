"""Lists the ways in which tensors of given shapes could be the arguments of a rotation, the usual ones first."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, get_args

import torch

from ..._base.checks import FLOAT_DTYPES, INDEX_DTYPES, STYLES
from .._common.findings import CHANNEL_AXES, HEADLESS, Columns, Packing, Reading, Rows
from .._run.deferred import differ_only_along
from .._run.forms import TensorForm
from .._run.plans import rotary_dim_of

_LAYOUTS = {4: ("bhsd", "bshd", "sbhd"), 3: ("thd", HEADLESS)}
_COMPLEX_DTYPES = torch.complex64, torch.complex128


def arrangements(tensors: Sequence[TensorForm]) -> list[Reading]:
    """Readings that say which tensor is which, and which row each token gets, but nothing yet of the channels."""
    indices = [place for place, (_, dtype) in enumerate(tensors) if dtype in INDEX_DTYPES]
    others = [place for place in range(len(tensors)) if place not in indices]
    found = []
    for heads in (*itertools.permutations(others, 2), *itertools.permutations(others, 1)) if len(others) < 5 else ():
        tables = tuple(place for place in others if place not in heads)
        shapes = [tensors[place][0] for place in heads]
        if len({tensors[place] for place in tables}) != 1 or any(tensors[at][1] not in FLOAT_DTYPES for at in heads):
            continue
        for layout, (packing, leading) in itertools.product(_layouts(shapes), _packings(tables, *tensors[tables[0]])):
            sizes = _sizes_of_axes(layout, shapes)
            for place in indices if leading and max(leading) == torch.Size(leading).numel() else ():
                for axes, rows in _axes_and_rows(tensors[place][0], sizes):
                    if rows == "all" and not (layout == HEADLESS and "h" in axes):
                        lookups: tuple[Rows, ...] = "indexed", "selected"
                        found += [Reading(heads, tables, packing, layout, axes, lookup, place) for lookup in lookups]
            found += [Reading(heads, tables, packing, layout, *it, None) for it in _axes_and_rows(leading, sizes)]

    def oddity(reading: Reading) -> tuple[bool, ...]:
        """Where axes of size 1 let several layouts give the same result, the kernels are tuned for the usual one."""
        length = _sizes_of_axes(reading.layout, [tensors[reading.heads[0]][0]])["s"]
        return reading.heads[0] > 0, reading.rows not in ("all", "indexed"), "h" in reading.axes, length == 1

    return sorted(found, key=oddity)


def completions(reading: Reading, tensors: Sequence[TensorForm]) -> Iterator[Reading]:
    """With each way to pair the channels and the columns."""
    width, table = tensors[reading.heads[0]][0][-1], tensors[reading.tables[0]][0]
    fits: list[dict[str, Any]] = []
    for columns in ("each channel",) if reading.packing == "matrices" else get_args(Columns):
        if 0 < (rotary_dim := rotary_dim_of(reading._replace(columns=columns), table)) <= width:
            partials = (None,) if rotary_dim == width else ("leading", "trailing")
            fits += [{"columns": columns, "partial": partial} for partial in partials]
            if reading.layout == HEADLESS and rotary_dim < width:
                fits.append({"columns": columns, "repeats": "h" not in reading.axes})
    fits.sort(key=lambda fit: fit.get("partial") is not None)
    for swaps, negates_sin, fit, style in itertools.product((False, True), (False, True), fits, STYLES):
        yield reading._replace(style=style, swaps=swaps, negates_sin=negates_sin, **fit)


def _layouts(shapes: Sequence[torch.Size]) -> list[str]:
    q, k = shapes[0], shapes[-1]
    layouts = _LAYOUTS.get(len(q), ())
    return [layout for layout in layouts if q == k or ("h" in layout and differ_only_along(layout.index("h"), q, k))]


def _packings(tables: Sequence[int], shape: torch.Size, dtype: torch.dtype) -> list[tuple[Packing, Sequence[int]]]:
    """Each with the table's sizes before its columns."""
    packings: list[Packing] = []
    if dtype in _COMPLEX_DTYPES and len(tables) == 1:
        packings = ["complex"]
    elif dtype in FLOAT_DTYPES and len(tables) == 2:
        packings = ["apart"]
    elif dtype in FLOAT_DTYPES and len(tables) == 1:
        packings += ["matrices"] if shape[-2:] == (2, 2) else []
        packings += ["pairs"] if shape[-1:] == (2,) else []
        packings += ["stacked"] if len(shape) > 1 and shape[0] == 2 else []
        packings += "side by side", "angles", "alternating"
    counts = {packing: CHANNEL_AXES.get(packing, 1) for packing in packings}
    return [(it, shape[it == "stacked" : -counts[it]]) for it in packings if len(shape) >= counts[it]]


def _sizes_of_axes(layout: str, shapes: Sequence[torch.Size]) -> dict[str, int | None]:
    """Those that a table may have. None is any size."""
    sizes: dict[str, int | None] = dict(zip(layout[:-1].replace("t", "s"), shapes[0], strict=False))
    if layout == HEADLESS:
        sizes["h"] = None
    elif shapes[0] != shapes[-1]:
        del sizes["h"]
    return sizes


def _axes_and_rows(leading: Sequence[int], sizes: dict[str, int | None]) -> Iterator[tuple[str, Rows]]:
    """One axis has the rows. Only a single token may go without."""
    length = sizes["s"] or 0
    wide = [at for at, size in enumerate(leading) if size != 1]
    narrow: list[int | None] = [at for at, size in enumerate(leading) if size == 1]
    for row_axis in (*wide[::-1], *(narrow[-1:] or ([None] if length == 1 else []))):
        count = 1 if row_axis is None else leading[row_axis]
        kinds: Sequence[Rows] = ["all"]
        if count != length:
            kinds = ["first", "last"] if count > length else ["after a prefix", "before a suffix"]
        rest = [at for at in wide if at != row_axis]
        for letters in itertools.permutations([letter for letter in "bh" if letter in sizes], len(rest)):
            if all(sizes[letter] in (leading[at], None) for letter, at in zip(letters, rest, strict=True)):
                named = dict(zip((row_axis, *rest), ("s", *letters), strict=True))
                yield from (("".join(named.get(at, "1") for at in range(len(leading))), rows) for rows in kinds)
