"""Index arithmetic that checks values. Registered as ops, since a compiler would drop or refuse the checks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base.tracing import is_traced
from .._dispatch.bad_indices import check_after_call, check_positions_on_host
from ..backends import faults
from ..backends._reference.indexing import table_rows, valid_rows
from .library import LIBRARY, register


def registered_when_traced(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    op = register(schema, kernel, fake)
    return lambda *arguments: (op if is_traced() else kernel)(*arguments)


def _checked_rows(positions: Tensor, row_count: int) -> tuple[Tensor, Tensor]:
    if faults.checked_on_host(positions.device):
        check_positions_on_host(positions, row_count)
    rows, bad = table_rows(positions.contiguous(), row_count)
    check_after_call(positions.device)
    return rows, torch.zeros_like(rows, dtype=torch.bool) if bad is None else bad


def plain_rows(positions: Tensor, row_count: int) -> tuple[Tensor, Tensor]:
    """For a program that runs without us, and so can show a bad position only as NaN."""
    rows = valid_rows(positions.contiguous(), row_count)
    # The ONNX exporter's optimiser breaks on the second clamp that `rows_and_bad_positions` has.
    return rows, positions != rows if positions.is_floating_point() else (positions != rows) & (positions != -1)


def _fake_rows(positions: Tensor, row_count: int) -> tuple[Tensor, Tensor]:
    return positions.new_empty(positions.shape), positions.new_empty(positions.shape, dtype=torch.bool)


def _batched_rows(info: Any, dims: tuple[int, None], positions: Tensor, row_count: int) -> Any:
    return checked_rows(positions, row_count), (dims[0], dims[0])


checked_rows = register(
    "checked_rows(Tensor positions, SymInt rows) -> (Tensor, Tensor)", _checked_rows, _fake_rows, plain=plain_rows
)
torch.library.register_vmap(checked_rows, _batched_rows, lib=LIBRARY)
