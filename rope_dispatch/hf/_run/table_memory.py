"""What the layers of one forward pass learn of their cos and sin, and share.

It is kept on cos, so it dies with it, and threads and models share nothing. Nothing in it may refer to cos itself, as
a view does, or cos would never be freed.
"""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from ..._base.checks import is_dtensor
from ..._base.tracing import has_address
from ...backends import faults
from ...backends._torch import devices
from ...backends._torch.internals import in_backward, in_tracer_or_dispatch_mode, version_of, without_dispatch_modes
from .._common.findings import Columns, twin_columns
from .launch import are_usable_tables

_MEMORY = "_rope_dispatch_memory"


class TableMemory:
    """What is known of one cos and sin, for as long as they keep their place, shape and version.

    Attributes:
        specs: How to launch with the tables, by the call and the shapes of its heads. They outlast a pass.
        copies: This pass's packed copies of the tables.
        repeats: For each kind of repeated columns, whether both tables have it in this pass.
    """

    def __init__(self, cos: Tensor, sin: Tensor) -> None:
        self.specs: dict[object, Any] = {}
        self.copies: dict[object, Any] = {}
        self.repeats: dict[str, bool] = {}
        self.has_addresses = has_address(cos) and has_address(sin)
        self._has_versions = not (cos.is_inference() or sin.is_inference())
        self._is_free_to_read = self.has_addresses and is_free_to_read(cos)
        self._partner, self._stamp = None if sin is cos else sin, self._stamp_of(cos, sin)
        self._twins: dict[str, tuple[Tensor, ...]] = {}
        self._readers: set[object] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved cos holds nothing of ours, so `torch.load` takes it as weights."""
        return OrderedDict, ()

    def has_repeats(self, cos: Tensor, sin: Tensor, columns: Columns) -> bool:
        """Whether each angle is known to fill both of its pair's columns. Only then is the formula a rotation."""
        if columns not in self._twins and not (cos.ndim and are_usable_tables(columns, cos, sin, cos.device)):
            return False
        if self._is_free_to_read:
            if in_tracer_or_dispatch_mode():  # a recomputed checkpoint must see the same ops
                with without_dispatch_modes():
                    return self._read_repeats(cos, sin, columns)
            return self._read_repeats(cos, sin, columns)
        if columns not in self.repeats:
            cos, sin = _local(cos), _local(sin)
            if not (has_address(cos) and has_address(sin) and devices.has_values(cos)):
                return cos.is_meta
            if devices.is_capturing(cos.device):
                return False
            with without_dispatch_modes():
                self.repeats[columns] = bool(devices.read(compare_columns(cos, sin, columns)[None])[0])
        return self.repeats[columns]

    def _read_repeats(self, cos: Tensor, sin: Tensor, columns: Columns) -> bool:
        if columns not in self._twins:
            self._twins[columns] = *twin_columns(cos.detach(), columns), *twin_columns(sin.detach(), columns)
        first_cos, second_cos, first_sin, second_sin = self._twins[columns]
        return torch.equal(first_cos, second_cos) and torch.equal(first_sin, second_sin)

    def _stamp_of(self, cos: Tensor, sin: Tensor) -> object:
        versions = self._has_versions and (version_of(cos), version_of(sin))
        places = self.has_addresses and (cos.data_ptr(), sin.data_ptr(), cos.stride(), sin.stride())
        return versions, places, cos.shape, sin.shape


def memory_of(cos: Tensor, sin: Tensor, reader: object = None) -> TableMemory:
    """The memory of these tables in the current forward pass.

    Args:
        reader: Names one call of a forward pass. A write through `.data` leaves no trace, nor does any in inference
            mode, so a reader that comes a second time starts a new pass, unless it recomputes a checkpoint.
    """
    memory, partner = cos.__dict__.get(_MEMORY), None if sin is cos else sin
    if type(memory) is not TableMemory or memory._partner is not partner or memory._stamp != memory._stamp_of(cos, sin):
        memory = cos.__dict__[_MEMORY] = TableMemory(cos, sin)
    elif reader in memory._readers and not in_backward():
        memory.copies, memory.repeats, memory._readers = {}, {}, set()
    memory._readers.add(reader)
    return memory


def has_copies_in_this_pass(cos: Tensor, reader: object) -> bool:
    """A quick guess, which does not look for writes."""
    memory = cos.__dict__.get(_MEMORY)
    return type(memory) is TableMemory and bool(memory.copies) and reader not in memory._readers


def is_free_to_read(table: Tensor) -> bool:
    """Whether the values can be read without waiting for a device. Then each call reads them, and trusts no other."""
    return faults.checked_on_host(table.device) and has_address(table)


def compare_columns(cos: Tensor, sin: Tensor, columns: Columns) -> Tensor:
    """The answer of `has_repeats`, on the tables' device."""
    return (torch.eq(*twin_columns(cos, columns)) & torch.eq(*twin_columns(sin, columns))).all()


def _local(table: Any) -> Tensor:
    is_replica = is_dtensor(table) and all(placement.is_replicate() for placement in table.placements)
    local: Tensor = table.to_local() if is_replica else table
    return local
