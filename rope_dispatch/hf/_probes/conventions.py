"""Probes a function whose arguments go by their order."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._common.findings import UnprovenError, Variant
from .._run.packed_call import Convention, Packing
from .named import recognise

Literals = tuple[tuple[str, Any], ...]


def conventions_of(function: Callable[..., Any], literals: Literals) -> dict[Convention, Variant]:
    packings: tuple[Packing, ...] = "(cos, sin)", "cos, sin", "complex"
    shapes = (None, False), (2, False), (1, False), (None, True), (1, True)
    variants, reasons = {}, []
    for activations, packing, (axis, is_headless) in itertools.product((1, 2), packings, shapes):
        convention = Convention(activations, packing, axis, is_headless)
        try:
            variant = recognise(_adapted(functools.partial(function, **dict(literals)), convention))
        except UnprovenError as reason:
            reasons.append(str(reason))
            continue
        layouts = {key: layout for key, layout in variant.layouts.items() if layout == "bshd" or not is_headless}
        variants[convention] = variant._replace(layouts=layouts)
    if not variants:
        raise UnprovenError(min(reasons, key=lambda reason: reason.startswith("fails")))
    return variants


def _adapted(function: Callable[..., Any], convention: Convention) -> Callable[..., Any]:
    """The function under the parameters that `recognise` knows."""

    def call(activations: list[Tensor], tables: list[Tensor]) -> Any:
        if convention.table_head_axis is not None and tables[0].ndim != 3:
            raise ValueError("only tables with a batch axis have one for the heads")
        if convention.is_headless and (len(activations) > 1 or activations[0].ndim != 4):
            raise ValueError("only one tensor at a time is taken without its heads")
        if convention.is_headless and convention.table_head_axis is not None:
            return call_with_angles_by_head(activations[0], tables)
        if convention.table_head_axis is not None:
            tables = [table.unsqueeze(convention.table_head_axis) for table in tables]
        if not convention.is_headless:
            return function(*activations, *packed(tables))
        return torch.stack([function(head, *packed(tables)) for head in activations[0].unbind(2)], dim=2)

    def call_with_angles_by_head(heads: Tensor, tables: list[Tensor]) -> Tensor:
        """Head h has its tokens and its angles moved by h places, so another head's angles would be wrong for it."""
        places = range(heads.shape[2])
        moved = torch.cat([heads[:, :, head].roll(head, 1) for head in places], dim=2)
        by_head = [torch.stack([table.roll(head, 1) for head in places], dim=1) for table in tables]
        rotated = function(moved, *packed(by_head)).unflatten(2, (len(places), -1))
        return torch.stack([rotated[:, :, head].roll(-head, 1) for head in places], dim=2)

    def packed(tables: list[Tensor]) -> list[Any]:
        return [tuple(tables)] if convention.packing == "(cos, sin)" else tables

    adapters: dict[tuple[int, bool], Callable[..., Any]] = {
        (1, False): lambda q, cos, sin: call([q], [cos, sin]),
        (2, False): lambda q, k, cos, sin: call([q, k], [cos, sin]),
        (1, True): lambda q, freqs: call([q], [freqs]),
        (2, True): lambda q, k, freqs: call([q, k], [freqs]),
    }
    return adapters[convention.activations, convention.packing == "complex"]
