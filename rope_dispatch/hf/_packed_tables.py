"""Dense copies of diffusers' doubled and complex tables, made once in a forward pass and shared by its layers."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._base.tracing import is_traced
from ..backends import faults
from ..backends._torch.devices import has_values, is_capturing
from ..backends._torch.internals import in_backward, outermost_called_module
from ._table_memory import compare_columns, memory_of
from ._variant import REPEATED_COLUMNS, Columns, one_column_a_pair

Planes = tuple[Tensor, Tensor]


class PackedTables:
    """Contiguous cos and sin with one column a pair.

    Doubled tables are a rotation only if each angle fills both of its columns. A pipeline makes its tables where
    no probe can see, so the device compares the columns. Making this starts that, and `planes` waits for it.
    """

    def __init__(self, cos: Tensor, sin: Tensor, columns: Columns, head_axis: int | None, dtype: torch.dtype) -> None:
        cos, sin = (it.detach() if head_axis is None else it.detach().squeeze(head_axis) for it in (cos, sin))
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
            self._streams, self._padded = {}, {}
        if not isinstance(self._are_equal, bool):
            if self._arrival is not None:
                self._arrival.synchronize()
            self._are_equal = bool(self._are_equal)
        return self._planes if self._are_equal else None

    def streams(self, lengths: tuple[int, ...]) -> list[Planes]:
        """The planes, cut into runs of tokens."""
        assert self._planes is not None
        if lengths not in self._streams:
            self._streams[lengths] = list(zip(*(it.split(list(lengths), -2) for it in self._planes), strict=True))
        return self._streams[lengths]

    def padded(self, before: int, after: int) -> Planes:
        """The planes, between rows that turn by nothing."""
        assert self._planes is not None
        if (before, after) not in self._padded:
            (cos, sin), rows = self._planes, (0, 0, before, after)
            with torch.inference_mode(False):  # a later pass may train
                self._padded[before, after] = pad(cos, rows, value=1), pad(sin, rows, value=0)
        return self._padded[before, after]


def packed(
    cos: Tensor,
    sin: Tensor,
    columns: Columns,
    head_axis: int | None,
    dtype: torch.dtype,
    reader: object,
    device: torch.device,
) -> PackedTables:
    """This pass's copy of the tables, for heads on `device`.

    Args:
        head_axis: An axis of size 1 to leave out.
        reader: As in `memory_of`.
    """
    # The ops must be the same at every run of a checkpoint or a graph. On the host, sharing would save no wait.
    if is_traced() or is_capturing(cos.device) or faults.checked_on_host(device):
        return PackedTables(cos, sin, columns, head_axis, dtype)
    # Layers that are called one by one, or by two models, are not in one pass.
    copies, key = memory_of(cos, sin, reader).copies, (columns, head_axis, dtype)
    caller = id(outermost_called_module())
    if key not in copies or (copies[key][0] != caller and not in_backward()):
        with torch.inference_mode(False):  # a later pass may train
            copies[key] = caller, PackedTables(cos, sin, columns, head_axis, dtype)
    tables: PackedTables = copies[key][1]
    return tables
