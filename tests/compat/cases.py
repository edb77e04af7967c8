"""What a row of `table.py` builds: one call's arguments, and what the oracle says of all that it returns and writes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ..support import oracle
from ..support.harness import Part, as_array, assert_quantized, wide_ulps

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
# The peers' kernels are built for these sizes.
HEAD, RANK, ROPE = 128, 512, 64
PAGES, PAGE_SIZE, EPS = 6, 4, 1e-3
# The bound for fp32, in which an fp8 result is found. The scale's reciprocal and the division each round once more.
FP8_ULPS = wide_ulps(norm=None, table=None) + 2


class Case(NamedTuple):
    arguments: dict
    outcomes: Callable  # from the call's result, to a `Dense` or a `Stored` for each tensor that it returns or writes
    learned: tuple = ()  # the names of the arguments that get a gradient
    gradients: Callable | None = None  # from those of the results, to an `Exact` for each of `learned`


class Dense(NamedTuple):
    tensor: torch.Tensor
    exact: oracle.Exact  # [1, token, head, channel]
    factor: float = 1.0  # of an fp8 tensor
    fp8_ulps: int = FP8_ULPS

    def tensors(self):
        return [self.tensor]

    def lengths(self):
        return [self.exact.lengths.reshape(self.tensor.shape) * self.factor]

    def check(self, target):
        heads = self.tensor.reshape(self.exact.values.shape)
        if not heads.is_floating_point():
            assert (heads.dtype, heads.tolist()) == (torch.int32, self.exact.values.tolist())
        elif heads.element_size() == 1:
            assert_quantized(heads, "bshd", oracle.Exact(*(it * self.factor for it in self.exact)), self.fp8_ulps)
        else:
            target.assert_accurate(heads, "bshd", self.exact, heads)


class Stored:
    """Made before the call. `part` is [page, row, head, channel] by its letters."""

    def __init__(self, cache, letters, new, slots, scale=None):
        self.part, self.new = Part(cache, letters, scale), new
        self.before, self.slots = self.part.arrays(), np.array(slots, dtype=int)[None]

    def tensors(self):
        return self.part.tensors()

    def lengths(self):
        """By `arrays()`, in the cache's own units."""
        is_fixed = isinstance(self.part.scale, torch.Tensor)
        lengths = oracle.store(self.before[0], self.new, self.slots, self.slots < 0).lengths
        return [lengths / (self.part.divisors() if is_fixed else 1), *map(np.zeros_like, self.before[1:])]

    def check(self, target):
        source = torch.empty(0, dtype=BF16)
        more_ulps = FP8_ULPS - wide_ulps(None, None) if self.new.lengths.any() else 0
        target.assert_stored(self.part, self.before, self.new, self.slots, self.slots < 0, source, more_ulps=more_ulps)


def values(tensor, width, token_dims=1):
    """A float64 copy as [1, token, head, channel]."""
    tokens, channels = (int(np.prod(it)) for it in (tensor.shape[:token_dims], tensor.shape[token_dims:]))
    return as_array(tensor.reshape(1, tokens, channels // width, width), "bshd")


def copied(tensor, width):
    return oracle.copied(values(tensor, width))


def normalized(heads, weight, across_heads=False, weight_offset=0):
    weight = weight.detach().double().cpu().numpy().reshape(-1, heads.shape[-1]) + weight_offset
    return oracle.normalize(heads, oracle.Norm(weight, None, EPS, False, across_heads, False))


def planes(table):
    return np.split(table.detach().cpu().double().numpy(), 2, axis=1)


def rotated(heads, angles, positions, style, *options, **more):
    """`angles` are a joined table, or cos and sin. `style` may be `is_neox`."""
    angles = planes(angles) if isinstance(angles, torch.Tensor) else angles
    positions = positions.cpu().numpy() if isinstance(positions, torch.Tensor) else np.array(positions, dtype=int)
    style = {True: "half", False: "interleaved"}.get(style, style)
    return oracle.rotate(
        heads, *angles, positions if positions.ndim == 3 else positions.reshape(1, -1), style, *options, **more
    )


def joined(*exacts, axis):
    return oracle.Exact(*(np.concatenate(parts, axis) for parts in zip(*exacts, strict=True)))


def slots_of(target, tokens, pads=False):
    """A list, and the same as a tensor."""
    slots = [17, -1 if pads else 9, 0, 23, 5, 6][:tokens]
    return slots, target.tensor(slots, torch.int64)


def returns_nothing(*outcomes):
    def check(result):
        assert result is None
        return outcomes

    return check


def given_or_new(result, given, like):
    """A result is the output that was given for it, or else has this shape."""
    assert result is given if given is not None else result.shape == like.shape
    return result
