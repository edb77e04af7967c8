"""Dense copies of diffusers' doubled and complex tables, made once in a forward pass and shared by its layers."""

from collections import OrderedDict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._base.tracing import is_traced
from ..backends._support.devices import has_values, is_capturing
from ..backends._support.torch_internals import version_of
from ._variant import REPEATED_COLUMNS, Columns, one_column_a_pair

# The copies are kept on the table, so they die with it, and threads and models share nothing.
_COPIES = "_rope_dispatch_copies"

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
            both = torch.stack([cos, sin])
            first, second = both.chunk(2, dim=-1) if columns == "halves" else (both[..., ::2], both[..., 1::2])
            self._are_equal = (first == second).all().to("cpu", non_blocking=cos.is_cuda)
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


class _Copy(NamedTuple):
    sin: Tensor | None
    versions: tuple[int | None, ...]
    tables: PackedTables
    readers: set[object]


class _Copies(dict[object, _Copy]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A saved table holds nothing of ours, so `torch.load` takes it as weights."""
        return OrderedDict, ()


def packed(
    cos: Tensor, sin: Tensor, columns: Columns, head_axis: int | None, dtype: torch.dtype, reader: object
) -> PackedTables:
    """This pass's copy of the tables.

    Args:
        head_axis: An axis of size 1 to leave out.
        reader: Names the call within a forward pass. A table from `inference_mode` does not count its changes,
            so a reader that comes a second time is taken to start a new pass.
    """
    if is_traced() or is_capturing(cos.device):  # the ops must be the same at every run of a checkpoint or a graph
        return PackedTables(cos, sin, columns, head_axis, dtype)
    copies = cos.__dict__.get(_COPIES)
    if not isinstance(copies, _Copies):
        copies = cos.__dict__[_COPIES] = _Copies()
    key, partner = (columns, head_axis, dtype), None if sin is cos else sin  # nothing on cos may refer to cos
    versions = tuple(None if it.is_inference() else version_of(it) for it in (cos, sin))
    known = copies.get(key)
    is_current = known is not None and known.sin is partner and known.versions == versions
    if known is None or not is_current or (None in versions and reader in known.readers):
        with torch.inference_mode(False):  # a later pass may train
            known = copies[key] = _Copy(partner, versions, PackedTables(cos, sin, columns, head_axis, dtype), set())
    known.readers.add(reader)
    return known.tables
