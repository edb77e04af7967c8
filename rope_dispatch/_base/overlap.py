"""Exact tests for shared memory between strided tensors.

Comparing address ranges is not enough: slices of a fused QKV tensor interleave without touching.
Two elements coincide when some sum of strides, each times a bounded count, equals a distance.
"""

import functools
import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from torch import Tensor


class _Term(NamedTuple):
    """Any multiple of `stride` from `low` to `high` times."""

    stride: int
    low: int
    high: int


# The stride in bytes, and the last index, of each dimension. The bytes within an element count as one more dimension.
_Steps = tuple[tuple[int, int], ...]


def overlapping_pairs(tensors: Sequence[Tensor], written: Container[int]) -> list[tuple[int, int]]:
    """The indices of each pair of tensors that share a byte, and of which at least one is in `written`."""
    extents = sorted(
        (tensor.data_ptr(), place, _byte_steps(tensor)) for place, tensor in enumerate(tensors) if tensor.numel()
    )
    pairs = []
    for index, (start, place, steps) in enumerate(extents):
        last = start + _reach(steps)
        for other_start, other, other_steps in extents[index + 1 :]:
            if other_start > last:
                break
            if (place in written or other in written) and _meet(other_start - start, steps, other_steps):
                pairs.append((place, other))
    return pairs


@functools.lru_cache(maxsize=4096)  # the layers of a pool ask the same few questions
def _meet(distance: int, a_steps: _Steps, b_steps: _Steps) -> bool:
    terms = [_Term(stride, 0, last) for stride, last in a_steps]
    terms += [_Term(stride, -last, 0) for stride, last in b_steps]
    return _reachable(distance, _merged(terms))


def overlaps_itself(tensor: Tensor) -> bool:
    if tensor.numel() == 0 or tensor.is_contiguous():
        return False
    steps = tuple(sorted(_byte_steps(tensor)))
    # Of two coinciding elements, one is ahead along the widest dimension on which they differ.
    for count, (stride, last) in enumerate(steps):
        narrower = steps[:count]
        if stride == 0:
            return True
        if stride <= _reach(narrower):
            terms = [_Term(stride, 1, last), *(_Term(step, -most, most) for step, most in narrower)]
            if _reachable(0, _merged(terms)):
                return True
    return False


def _byte_steps(tensor: Tensor) -> _Steps:
    size = tensor.element_size()
    steps = [(stride * size, count - 1) for stride, count in zip(tensor.stride(), tensor.shape, strict=True)]
    return tuple((stride, last) for stride, last in [*steps, (1, size - 1)] if last > 0)


def _reach(steps: _Steps) -> int:
    return sum(stride * last for stride, last in steps)


def _merged(terms: list[_Term]) -> list[_Term]:
    """The same sums from as few terms as possible, widest stride first."""
    merged: list[_Term] = []
    for term in sorted(term for term in terms if term.stride > 0):
        # A term whose counts span the next stride leaves no gaps, so it absorbs that stride.
        if merged and term.stride % merged[-1].stride == 0:
            stride, low, high = merged[-1]
            if (ratio := term.stride // stride) <= high - low + 1:
                merged[-1] = _Term(stride, low + ratio * term.low, high + ratio * term.high)
                continue
        merged.append(term)
    return merged[::-1]


def _reachable(target: int, terms: list[_Term]) -> bool:
    if not terms:
        return target == 0
    if target % math.gcd(*(term.stride for term in terms)):
        return False
    (stride, low, high), rest = terms[0], terms[1:]
    rest_low = sum(term.stride * term.low for term in rest)
    rest_high = sum(term.stride * term.high for term in rest)
    counts = range(max(low, -((rest_high - target) // stride)), min(high, (target - rest_low) // stride) + 1)
    return any(_reachable(target - count * stride, rest) for count in counts)
