"""What the layers of one forward pass learn of their cos and sin, and share.

It is kept on cos, so it dies with it, and threads and models share nothing. Nothing in it may refer to cos itself, as
a view does, or cos would never be freed.
"""

from collections import OrderedDict
from typing import Any

from torch import Tensor

from .._base.checks import is_dtensor
from .._base.tracing import has_address
from ..backends import faults
from ..backends._support.torch_internals import in_backward, version_of, without_dispatch_modes
from ._variant import Columns

_MEMORY = "_rope_dispatch_memory"


class Memory:
    def __init__(self, partner: Tensor | None, stamps: object) -> None:
        self.repeats: dict[str, bool] = {}  # for each kind of repeated columns, whether both tables have it
        self.plans: dict[object, Any] = {}  # these and the copies are under keys of their makers'
        self.copies: dict[object, Any] = {}
        self._partner, self._stamps = partner, stamps
        self._readers: set[object] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved cos holds nothing of ours, so `torch.load` takes it as weights."""
        return OrderedDict, ()


def memory_of(cos: Tensor, sin: Tensor, reader: object = None) -> Memory:
    """This pass's.

    Args:
        reader: Names one call of a forward pass. A write through `.data` leaves no trace, nor does any in inference
            mode, so a reader that comes a second time starts a new pass, unless it recomputes a checkpoint.
    """
    partner, stamps = None if sin is cos else sin, (_stamp(cos), _stamp(sin))
    memory = cos.__dict__.get(_MEMORY)
    is_current = type(memory) is Memory and memory._partner is partner and memory._stamps == stamps
    if memory is None or not is_current or (reader in memory._readers and not in_backward()):
        memory = cos.__dict__[_MEMORY] = Memory(partner, stamps)
    if reader is not None:
        memory._readers.add(reader)
    return memory


def _stamp(table: Tensor) -> tuple[object, ...]:
    address = table.data_ptr() if has_address(table) else None
    version = None if table.is_inference() else version_of(table)
    return address, version, table.shape, table.stride(), table.dtype, table.requires_grad


def is_free_to_read(table: Tensor) -> bool:
    """Where that costs no wait for a device, each call reads the values, and trusts no earlier one."""
    return faults.checked_on_host(table.device) and has_address(table)


def has_repeats(memory: Memory, cos: Tensor, sin: Tensor, columns: Columns) -> bool:
    """Whether each angle is known to fill both of its pair's columns. Only then is the model's formula a rotation."""
    if columns in memory.repeats and not is_free_to_read(cos):
        return memory.repeats[columns]
    cos, sin = _local(cos), _local(sin)
    if not (has_address(cos) and has_address(sin) and faults.has_values(cos)) or faults.is_capturing(cos.device):
        return cos.is_meta
    with without_dispatch_modes():  # a recomputed checkpoint must see the same ops
        memory.repeats[columns] = bool(faults.read(compare_columns(cos, sin, columns)[None])[0])
    return memory.repeats[columns]


def _local(table: Any) -> Tensor:
    is_replica = is_dtensor(table) and all(placement.is_replicate() for placement in table.placements)
    local: Tensor = table.to_local() if is_replica else table
    return local


def compare_columns(cos: Tensor, sin: Tensor, columns: str) -> Tensor:
    """The answer of `has_repeats`, on the tables' device."""
    pairs = cos.shape[-1] // 2
    cuts = (slice(pairs), slice(pairs, None)) if columns == "halves" else (slice(0, None, 2), slice(1, None, 2))
    return ((cos[..., cuts[0]] == cos[..., cuts[1]]) & (sin[..., cuts[0]] == sin[..., cuts[1]])).all()
