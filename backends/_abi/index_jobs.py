"""An index job as its kernel takes it, and the grid that a GPU gives it."""

from array import array
from typing import NamedTuple

from torch import Tensor

from ..index_jobs import IndexJob, Packing, Paging, Repeats

KINDS = Packing, Paging, Repeats  # the native code knows each by its place here
_NARROW_BLOCK, _WIDE_BLOCK = 128, 1024
_MOST_BLOCKS, _MOST_SCANNING_BLOCKS = 2**16, 128  # the latter all run at once, on a large GPU


class IndexTensor(NamedTuple):
    """Strides are in bytes. An absent tensor is all zeros."""

    address: int
    outer: int
    inner: int
    entry_bytes: int


def numbers_of(tensor: Tensor | None) -> tuple[int, int, int, int]:
    """The fields of an `IndexTensor`."""
    if tensor is None:
        return 0, 0, 0, 0
    strides, size = (*tensor.stride(), 0, 0), tensor.element_size()
    return tensor.data_ptr(), strides[0] * size, strides[1] * size, size


def words_of(job: IndexJob) -> "array[int]":
    """The job's struct in `index_jobs.h`."""
    words: list[int] = []
    for field in job:
        words += (field,) if isinstance(field, int) else numbers_of(field)
    return array("q", words)


def grid_of(job: IndexJob) -> tuple[int, int]:
    """The blocks, and the threads of each.

    Blocks cannot wait for each other, so each reads for itself all that its tokens depend on: the bounds, or the other
    tokens of a ring. Where that is much, the blocks are wide and their number is bounded, so the cost stays linear.
    """
    scanned = job.sequences if isinstance(job, Packing) else 0
    if isinstance(job, Paging) and job.latest is not None:
        scanned = job.tokens
    threads, most = (_NARROW_BLOCK, _MOST_BLOCKS) if scanned <= _NARROW_BLOCK else (_WIDE_BLOCK, _MOST_SCANNING_BLOCKS)
    return min(-(-job.tokens // threads), most) or 1, threads
