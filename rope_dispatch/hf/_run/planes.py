"""Takes from a call's tables the cos and sin that a launch reads.

They are the very rows and columns that the model's function would read, as they are at that moment. So no value of a
table is checked or remembered.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._common.findings import CHANNEL_AXES, Reading

Planes = tuple[Tensor, Tensor]  # cos and sin: [sequence, column], [batch or 1, sequence, column], or in the layout


def sources_of(reading: Reading, tensors: Sequence[Any]) -> tuple[Any, Any, Any]:
    """The first three arguments of `planes_of`, out of a call's tensors."""
    places, positions = reading.tables, reading.positions
    second = tensors[places[1]] if len(places) == 2 else None
    return tensors[places[0]], second, None if positions is None else tensors[positions]


def planes_of(
    first: Tensor,
    second: Tensor | None,
    positions: Tensor | None,
    reading: Reading,
    length: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Planes:
    """For `length` tokens, whose heads have this dtype and device."""
    if reading.packing == "stacked":
        first, second = first.unbind()
    if reading.rows != "all" or reading.axes not in _AS_THEY_ARE[reading.layout]:
        first = _arranged(_rows_read(first, positions, reading, length), reading)
        second = None if second is None else _arranged(_rows_read(second, positions, reading, length), reading)
    if first.is_cpu and device.type != "cpu":  # CogView4 leaves it to the rotation function to move them
        first, second = first.to(device), None if second is None else second.to(device)
    if second is None:
        cos, sin = _unpacked(first, reading)
    else:
        cos, sin = (second, first) if reading.swaps else (first, second)
    if reading.columns != "each channel":
        cos, sin = _columns_read(cos, sin, reading)
    if cos.dtype is torch.float64 and dtype is not torch.float64:  # no kernel reads it
        cos, sin = cos.float(), sin.float()
    # Kernels read strided tables slowly, but a decoding step would lose more by the copy. An NPU has only tensor ops.
    if cos.stride(-1) != 1 and length > 1 and device.type != "npu":
        cos, sin = torch.stack((cos, sin)).unbind()
    if reading.negates_sin:
        sin = -sin
    if reading.rows in ("after a prefix", "before a suffix"):
        axis = _plane_axes(reading).index("s")
        missing = length - cos.shape[axis]
        return padded(cos, sin, *((missing, 0) if reading.rows == "after a prefix" else (0, missing)), axis)
    return cos, sin


def padded(cos: Tensor, sin: Tensor, before: int, after: int, axis: int = -2) -> Planes:
    """Between rows whose angle is zero."""
    widths = (0, 0) * (cos.ndim - 1 - axis % cos.ndim) + (before, after)
    return pad(cos, widths, value=1), pad(sin, widths, value=0)


_AS_THEY_ARE = dict.fromkeys(("bhsd", "bshd", "sbhd", "bsd"), ("s", "bs", "1s")) | {"thd": ("s",)}


def _plane_axes(reading: Reading) -> str:
    if reading.axes in _AS_THEY_ARE[reading.layout]:
        return reading.axes
    if "h" in reading.axes:
        return "bsh" if reading.layout == "bsd" else reading.layout[:-1].replace("t", "s")
    return "bs" if "b" in reading.axes else "s"


def _rows_read(table: Tensor, positions: Tensor | None, reading: Reading, length: int) -> Tensor:
    if positions is not None:
        table = table.flatten(0, table.ndim - CHANNEL_AXES.get(reading.packing, 1) - 1)
        if reading.rows == "indexed":
            return table[positions]
        return table.index_select(0, positions.flatten()).view(*positions.shape, *table.shape[1:])
    if reading.rows in ("first", "last"):
        axis = reading.axes.index("s")
        return table.narrow(axis, 0 if reading.rows == "first" else table.shape[axis] - length, length)
    return table


def _arranged(table: Tensor, reading: Reading) -> Tensor:
    axes, wanted = reading.axes, _plane_axes(reading)
    if axes == wanted:
        return table
    if "1" in axes:
        table, axes = table.squeeze([at for at, axis in enumerate(axes) if axis == "1"]), axes.replace("1", "")
    for axis in wanted:
        if axis not in axes:
            table, axes = table.unsqueeze(0), axis + axes
    if axes == wanted:
        return table
    return table.permute(*[axes.index(axis) for axis in wanted], *range(len(axes), table.ndim))


def _unpacked(table: Tensor, reading: Reading) -> Planes:
    packing = reading.packing
    if packing == "matrices":
        upper, lower = table.unbind(-1 if reading.swaps else -2)
        cos, sin = (upper[..., 0], lower[..., 1]), (-upper[..., 1], lower[..., 0])
        both = [torch.stack(channels, -1 if reading.style == "interleaved" else -2) for channels in (cos, sin)]
        return both[0].flatten(-2), both[1].flatten(-2)
    if packing == "complex":
        first, second = torch.view_as_real(table.resolve_conj()).unbind(-1)
    elif packing == "side by side":
        first, second = table.chunk(2, -1)
    elif packing == "alternating":
        first, second = table[..., ::2], table[..., 1::2]
    elif packing == "pairs":
        first, second = table.unbind(-1)
    else:
        table = table.to(torch.promote_types(table.dtype, torch.float32))
        first, second = table.cos(), table.sin()
    return (second, first) if reading.swaps else (first, second)


def _columns_read(cos: Tensor, sin: Tensor, reading: Reading) -> Planes:
    if reading.columns == "first half":
        return cos[..., : cos.shape[-1] // 2], sin[..., : sin.shape[-1] // 2]
    if reading.columns == "single":
        return cos, sin
    return cos[..., ::2], sin[..., 1::2] if reading.columns == "even and odd" else sin[..., ::2]
