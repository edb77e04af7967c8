"""Index jobs: the arithmetic that finds a step's positions and slots, which a kernel does in one launch.

`_reference/index_jobs.py` defines their results, and `_abi/csrc/shared/index_jobs.h` has their fields in this order.
Each tensor is int32 or int64, with any strides. A job's `faults` is the device's word from `faults.flags_on`. It is
None where the host checks indices, and a kernel then refuses a job that has a bad one.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

BAD_POSITION = -(2**30)  # still bad after a cast to int32, or with a sequence's length added


class Packing(NamedTuple):
    """Finds the position and the row, or sequence, of each packed token. A token outside the bounds has row -1."""

    tokens: int
    sequences: int
    bounds: Tensor
    offsets: Tensor | None  # the position of each sequence's first token
    positions: Tensor
    rows: Tensor
    faults: Tensor | None
    offsets_are_ends: bool = False  # they are the position after each sequence's last token instead
    padding: int = -1  # the position of a token outside the bounds
    keeps_padding: bool = False  # that position is not written


class Paging(NamedTuple):
    """Finds the slots of a grid of [tokens / length, length] positions. A 1-D tensor has an entry for each row."""

    tokens: int
    length: int
    sequences: int
    max_pages: int
    page_count: int
    page_size: int
    slot_count: int
    window: int  # 0 if the cache is no ring
    sinks: int
    positions: Tensor
    rows: Tensor | None
    page_table: Tensor | None
    slots: Tensor  # contiguous int64
    latest: Tensor | None  # where tokens may wrap onto each other: scratch memory, with an int64 for each slot
    faults: Tensor | None


class Repeats(NamedTuple):
    """Copies slots to `kept`, where all but one of the entries that name one slot of the cache become -1."""

    tokens: int
    slot_count: int
    slots: Tensor
    kept: Tensor
    owners: Tensor  # scratch memory, with an int64 for each slot


IndexJob = Packing | Paging | Repeats
# Returns False if it has left the job to tensor ops, as it does with a job that it refuses.
IndexLauncher = Callable[[IndexJob], bool]
