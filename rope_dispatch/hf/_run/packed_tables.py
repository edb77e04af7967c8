"""Dense copies of diffusers' doubled and complex tables, made once in a forward pass and shared by its layers."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...backends._torch.devices import has_values, is_capturing
from .._common.findings import REPEATED_COLUMNS, Columns, one_column_a_pair
from .table_memory import compare_columns

Planes = tuple[Tensor, Tensor]


class PackedTables:
    """Contiguous cos and sin with one column a pair.

    Doubled tables are a rotation only if each angle fills both of its columns. A pipeline makes its tables where
    no probe can see, so the device compares the columns. The constructor starts that, and `planes` waits for it.
    `head_axis` is an axis of size 1 to leave out.

    Attributes:
        specs: How to launch with the planes, by the call and the shapes of its heads.
    """

    def __init__(self, cos: Tensor, sin: Tensor, columns: Columns, head_axis: int | None, dtype: torch.dtype) -> None:
        cos, sin = (table.detach() if head_axis is None else table.detach().squeeze(head_axis) for table in (cos, sin))
        self.specs: dict[object, Any] = {}
        self._planes: Planes | None = None
        self._are_equal: Tensor | bool = True
        self._streams: dict[tuple[int, ...], list[Planes]] = {}
        self._padded: dict[tuple[int, int], Planes] = {}
        self._arrival: torch.cuda.Event | None = None
        if not has_values(cos) or (columns in REPEATED_COLUMNS and is_capturing(cos.device)):
            return
        packed_cos, packed_sin = torch.stack(one_column_a_pair(columns, cos, sin)).to(dtype)
        self._planes = packed_cos, packed_sin
        if columns in REPEATED_COLUMNS:
            self._are_equal = compare_columns(cos, sin, columns).to("cpu", non_blocking=cos.is_cuda)
            if cos.is_cuda:
                self._arrival = torch.cuda.current_stream(cos.device).record_event()

    def planes(self, device: torch.device) -> Planes | None:
        """None if the tables are not known to be those of a rotation. Later calls of the other methods use `device`."""
        if self._planes is not None and self._planes[0].device != device:
            with torch.inference_mode(False):  # a later pass may train
                self._planes = self._planes[0].to(device), self._planes[1].to(device)
            self.specs, self._streams, self._padded = {}, {}, {}
        if not isinstance(self._are_equal, bool):
            if self._arrival is not None:
                self._arrival.synchronize()
            self._are_equal = bool(self._are_equal)
        return self._planes if self._are_equal else None

    def streams(self, lengths: tuple[int, ...]) -> list[Planes]:
        """The planes, cut into runs of tokens."""
        assert self._planes is not None
        if lengths not in self._streams:
            runs = (plane.split(list(lengths), -2) for plane in self._planes)
            self._streams[lengths] = list(zip(*runs, strict=True))
        return self._streams[lengths]

    def padded(self, before: int, after: int) -> Planes:
        """The planes, between rows whose angle is zero."""
        assert self._planes is not None
        if (before, after) not in self._padded:
            (cos, sin), rows = self._planes, (0, 0, before, after)
            with torch.inference_mode(False):  # a later pass may train
                self._padded[before, after] = pad(cos, rows, value=1), pad(sin, rows, value=0)
        return self._padded[before, after]
