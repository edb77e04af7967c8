"""A job: the one description of a validated call, and all that a backend ever sees.

Every op and every gradient is a few segments. For each token and head, a segment reads its source, may
normalise and rotate it, and writes the result to its sinks.

A field with a default is an option. `features.py` finds the options that a job uses, so a backend declines
a new one until it is listed there. The classes are not NamedTuples, because torch 2.9 cannot compile code
that reads a property of one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

ABSENT = -1
ROWS = ABSENT, 0, ABSENT  # the axes of an operand whose first dimension is its sequence, as a table's is
# The dtypes that a shift dithers, and the bits of fp32's mantissa that each drops. The steps of int8 are all 1.
DITHERED = {torch.float16: 13, torch.bfloat16: 16, torch.float8_e4m3fn: 20, torch.float8_e4m3fnuz: 20, torch.int8: 0}


def channels_per_element(dtype: torch.dtype) -> int:
    return 2 if dtype == torch.float4_e2m1fn_x2 else 1


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


@dataclass(slots=True, eq=False)
class Operand:
    """A tensor, and how to address it as [batch, sequence, head, channel].

    A cache is addressed as [page, row, head, channel]. Indices have no channel, and no head
    but for M-RoPE's positions, whose heads are their axes.

    `axes` holds the tensor's dimension for each of the first three. An axis that is `ABSENT`, or
    of size 1, broadcasts. Channels are the last dimension, from `first_channel` on.
    """

    tensor: Tensor
    axes: tuple[int, int, int]
    first_channel: int = 0
    run_dim: int = ABSENT  # in a 5-D cache the last dimension is a run of channels, and this one counts the runs
    page_table: "PageTable | None" = None  # for slots: the tensor then holds each token's position in its request
    reserved_slot: int | None = None  # for the plain slots of an append: this one is padding, as a negative one is

    @property
    def run_width(self) -> int:
        """The channels in the tensor's last dimension."""
        return self.tensor.shape[-1] * channels_per_element(self.tensor.dtype)

    @property
    def width(self) -> int:
        return self.run_width * (1 if self.run_dim == ABSENT else self.tensor.shape[self.run_dim])

    def size(self, axis: int) -> int:
        dim = self.axes[axis]
        return 1 if dim == ABSENT else self.tensor.shape[dim]

    @property
    def token_count(self) -> int:
        """For a cache, its number of slots."""
        return self.size(0) * self.size(1)

    @property
    def has_head_axis(self) -> bool:
        return self.axes[2] != ABSENT

    def stride(self, axis: int) -> int:
        """In elements; 0 along an axis that broadcasts."""
        return 0 if self.size(axis) == 1 else self.tensor.stride(self.axes[axis])

    def view(self, width: int) -> Tensor:
        """The four-dimensional view of `width` channels."""
        return self._arranged(self.axes, self.tensor.ndim - 1).narrow(3, self.first_channel, width)

    def element_view(self) -> Tensor:
        """[batch, sequence, head, element], or [..., head, run, element]. One-byte elements are uint8 in it."""
        runs = () if self.run_dim == ABSENT else (self.run_dim,)
        as_bytes = self.tensor.view(torch.uint8) if self.tensor.element_size() == 1 else self.tensor
        return Operand(as_bytes, self.axes)._arranged(self.axes, *runs, self.tensor.ndim - 1)

    def index_view(self) -> Tensor:
        """The [batch, sequence] view of positions or slots, or [batch, sequence, axis] for M-RoPE."""
        return self._arranged(self.axes if self.has_head_axis else self.axes[:2])

    def _arranged(self, axes: tuple[int, ...], *trailing: int) -> Tensor:
        view = self.tensor.permute(*(dim for dim in axes if dim != ABSENT), *trailing)
        for place, dim in enumerate(axes):
            if dim == ABSENT:
                view = view.unsqueeze(place)
        return view


@dataclass(slots=True, eq=False)
class PageTable:
    """Position p of request b lies in page `pages[starts[b] + p // page_size]`, if that is before `starts[b + 1]`.

    Position -1 and a negative request are padding. Any other token without a page of the cache is a bad slot.
    A replay may bring `pages` and `starts` of other lengths.
    """

    requests: Operand  # each token's
    pages: Tensor
    starts: Tensor


@dataclass(slots=True, eq=False)
class GroupScales:
    """A scale for each group of a head's channels, kept beside their codes. A sink finds them, and a source reads them.

    A scale is max(amax / the largest code, min_scale). In e4m3 it is stored divided by its owner's `scale`.
    """

    operand: Operand  # addressed as the codes are, with a group for each channel
    min_scale: float
    power_of_two: bool

    @property
    def groups(self) -> int:
        return self.operand.tensor.shape[-1]


@dataclass(slots=True, eq=False)
class Source:
    operand: Operand
    sums_heads: bool = False  # add up the operand's heads; the one head that is left rotates whole
    front: Operand | None = None  # its channels come before the operand's in each head, and do not rotate
    # These three are as in `Sink`, and only for a job that reads a cache.
    by_slot: bool = False
    scale: Tensor | None = None
    group_scales: GroupScales | None = None

    @property
    def front_width(self) -> int:
        return 0 if self.front is None else self.front.tensor.shape[-1]


@dataclass(slots=True, eq=False)
class Sink:
    """Where a segment's result goes. The result is rounded once, to the operand's dtype."""

    operand: Operand
    by_slot: bool = False  # the operand is a cache, and each token goes to its slot
    # A quantised operand holds each value divided by both of these.
    scale: Tensor | None = None  # each entry is for an equal run of neighbouring heads
    group_scales: GroupScales | None = None

    def as_source(self) -> Source:
        return Source(self.operand, by_slot=self.by_slot, scale=self.scale, group_scales=self.group_scales)

    def written(self) -> list[Tensor]:
        return [self.operand.tensor] + ([] if self.group_scales is None else [self.group_scales.operand.tensor])


def heads_per_scale(end: Source | Sink) -> int:
    """1 if all heads share one scale, or have none."""
    return 1 if end.scale is None or end.scale.numel() == 1 else end.operand.size(2) // end.scale.numel()


# What differs between the layers of a cache: its codes, its `scale`, and the tensor of its `group_scales`.
LayerTensors = tuple[Tensor, Tensor | None, Tensor | None]


@dataclass(slots=True, eq=False)
class Norm:
    """(x - m) * rsqrt(mean((x - m)^2) + eps) * (weight + weight_offset) + bias. With no weight, the factor is 1."""

    weight: Tensor | None  # [width], [heads, width] or [heads * width], and so is the bias
    eps: float
    weight_offset: float
    bias: Tensor | None = None
    centered: bool = False  # m is the mean of x, and not 0
    across_heads: bool = False  # the means are over all of a token's heads, and not over one
    after_rotation: bool = False
    frozen_weight: bool = False
    frozen_bias: bool = False

    @property
    def learned(self) -> tuple[Tensor | None, Tensor | None]:
        """The weight and the bias, where a backward pass finds their gradients."""
        return None if self.frozen_weight else self.weight, None if self.frozen_bias else self.bias

    @property
    def parameters(self) -> list[Tensor]:
        return [tensor for tensor in (self.weight, self.bias) if tensor is not None]

    def differs_by_head(self, width: int) -> bool:
        return any(tensor.numel() != width for tensor in self.parameters)

    def summed_rows(self, heads: int, width: int) -> int:
        """The rows of `width` sums that a backward pass keeps for each parameter."""
        return heads if self.across_heads or self.differs_by_head(width) else 1


def parameter_strides(parameter: Tensor, width: int) -> tuple[int, int]:
    """The elements between the heads, and between the channels, of a norm's weight or bias."""
    channel = parameter.stride(-1)
    if parameter.numel() == width:
        return 0, channel
    return parameter.stride(0) if parameter.ndim == 2 else width * channel, channel


@dataclass(slots=True, eq=False)
class NormGradient:
    """Makes a segment the backward pass of a norm and a rotation. Its source is their result's gradient.

    The job's rotation is the forward pass's, transposed.
    """

    input: Operand  # what the forward pass read
    groups: int  # of tokens, which a kernel serves side by side
    # Contiguous, and in their parameters' shapes and dtypes. Only a learned parameter has one.
    of_weight: Tensor | None
    of_bias: Tensor | None
    partial_sums: Tensor | None  # for the kernel's own use: contiguous fp32 [groups, gradients * summed rows * width]


@dataclass(slots=True, eq=False)
class Segment:
    """The same work for every head of one tensor."""

    heads: int
    width: int
    source: Source
    sinks: tuple[Sink, ...]  # at most one that is dense, one by slot, and one of them with group scales
    rotary_offset: int | None = None  # None if nothing rotates
    norm: Norm | None = None
    norm_gradient: NormGradient | None = None  # a job's segments all have one, or none has
    # In a move, each index of the batch is a layer. The source and the sink name the first layer's tensors, and
    # these take their place. All layers have the same strides.
    layers: tuple[LayerTensors, ...] | None = None
    # One fp32 for each token. It multiplies the head after the norm and the rotation, or a backward pass's source.
    factor: Operand | None = None

    @property
    def ends(self) -> tuple[Source | Sink, ...]:
        return self.source, *self.sinks

    @property
    def parameter_gradients(self) -> list[Tensor]:
        gradient = self.norm_gradient
        return [] if gradient is None else [own for own in (gradient.of_weight, gradient.of_bias) if own is not None]

    @property
    def output(self) -> Sink | None:
        """The dense sink."""
        return self._sink(by_slot=False)

    @property
    def cache(self) -> Sink | None:
        """The sink that is written by slot."""
        return self._sink(by_slot=True)

    def _sink(self, by_slot: bool) -> Sink | None:
        for sink in self.sinks:
            if sink.by_slot == by_slot:
                return sink
        return None

    @property
    def in_place(self) -> bool:
        sink = self.cache if self.source.by_slot else self.output
        return sink is not None and sink.operand.tensor is self.source.operand.tensor

    @property
    def is_copy(self) -> bool:
        """In a job that reads a cache: whether its codes and scales move bit for bit."""
        return self.rotary_offset is None and self.source.operand.tensor.dtype == self.sinks[0].operand.tensor.dtype


@dataclass(slots=True, eq=False)
class StoredAngles:
    """Two tensors of one shape, addressed as [batch, position, head, pair]. A table has positions alone."""

    cos: Tensor
    sin: Tensor
    axes: tuple[int, int, int] = ROWS  # as in `Operand`; others go with the int position 0
    # A pair (x, y) has a column for each channel, and becomes (x cos1 - y sin1, y cos2 + x sin2), as in model code that
    # doubles its angles. The columns lie as those results do. `negates_sin` transposes that map.
    by_channel: bool = False

    @property
    def is_table(self) -> bool:
        return self.axes == ROWS

    @property
    def operands(self) -> tuple[Operand, Operand]:
        return Operand(self.cos, self.axes), Operand(self.sin, self.axes)

    @property
    def pairs(self) -> int:
        return self.cos.shape[-1] // (2 if self.by_channel else 1)

    @property
    def rows(self) -> int:
        return self.cos.shape[self.axes[1]]

    @property
    def differ_by_head(self) -> bool:
        return self.operands[0].size(2) != 1


@dataclass(slots=True, eq=False)
class ComputedAngles:
    """Each pair's turns for each position, in fixed point, so that an overflow drops whole turns and nothing else.

    A frequency is n + f turns, with n whole and f within a half. `turns[0]` is f * 2^64, and `turns[1]` is 2n.
    """

    turns: Tensor  # int64 [2, pairs]
    rows: int  # bounds int positions
    amplitude: float  # multiplies cos and sin

    @property
    def pairs(self) -> int:
        return self.turns.shape[1]

    @property
    def differ_by_head(self) -> bool:
        return False


@dataclass(slots=True, eq=False)
class Rotation:
    angles: StoredAngles | ComputedAngles
    positions: Operand | int  # an int is the position of each sequence's first token; floats need computed angles
    reads_interleaved: bool  # pair j is channels (2j, 2j + 1), rather than (j, j + pairs)
    writes_interleaved: bool
    negates_sin: bool
    axis_masks: Tensor | None = None  # uint8 [axes, pairs]: which pairs read each axis of M-RoPE's positions
    # The positions are signed distances, with no padding value, and an int is every token's. The angles are divided
    # by their amplitude, and the results are rounded as `_reference/shifts.py` says.
    is_shift: bool = False
    # Unless 0, each run of this many channels of a rotating segment's heads goes through `_reference/hadamard.py`.
    hadamard: int = 0

    @property
    def hadamard_first(self) -> bool:
        """Whether the source is transformed, before all else."""
        return self.hadamard > 0 and (self.negates_sin or self.is_shift)

    @property
    def hadamard_last(self) -> bool:
        """Whether the result is transformed, after all else. So is, before all else, a `NormGradient`'s input."""
        return self.hadamard > 0 and not self.negates_sin

    @property
    def width(self) -> int:
        return 2 * self.angles.pairs

    @property
    def rows(self) -> int:
        return self.angles.rows

    @property
    def has_float_positions(self) -> bool:
        return isinstance(self.positions, Operand) and self.positions.tensor.is_floating_point()

    @property
    def is_by_channel(self) -> bool:
        return isinstance(self.angles, StoredAngles) and self.angles.by_channel

    @property
    def reorders(self) -> bool:
        return self.reads_interleaved != self.writes_interleaved


@dataclass(slots=True, eq=False)
class Job:
    """One launch: the segments of a call, over a grid of [batch, sequence] tokens.

    No written element is read or written through any other operand. A job that reaches `Backend.run` has at
    least one token and one segment, and no segment is empty. Caches share their page count and page size.

    A job with `source_slots` reads a cache. Its segments have one sink each, and at most rotate. Without `slots` it is
    a gather, where a negative slot reads as zeros and a bad one as NaN. With them it is a move, which skips a token
    unless both of its slots are in the cache. `dtype` is then the widest of the segments' float dtypes. In any other
    job it is that of every source.
    """

    device: torch.device
    dtype: torch.dtype
    batch: int
    sequence: int
    segments: tuple[Segment, ...]
    rotation: Rotation | None = None
    slots: Operand | None = None
    source_slots: Operand | None = None

    @property
    def reads_cache(self) -> bool:
        return self.source_slots is not None

    @property
    def page_table(self) -> PageTable | None:
        return None if self.slots is None else self.slots.page_table

    @property
    def is_move(self) -> bool:
        return self.segments[0].layers is not None

    @property
    def is_packed(self) -> bool:
        """Whether the call's tokens lie along one axis, as in "thd"."""
        leader = self.segments[0].source.operand if self.source_slots is None else self.source_slots
        return leader.axes[0] == ABSENT

    @property
    def has_batch(self) -> bool:
        """Whether the kernel must split a token's number. True for a batch of 1 too, so its size never recompiles."""
        return self.is_move or not self.is_packed

    def sinks_of(self, segment: Segment) -> tuple[Sink | None, Sink | None]:
        """The kernels' output and cache. Where a job reads a cache, they call its one sink the cache, even if dense."""
        return (None, segment.sinks[0]) if self.reads_cache else (segment.output, segment.cache)

    def transforms(self, segment: Segment) -> bool:
        """Whether the segment has a Hadamard transform."""
        return self.rotation is not None and self.rotation.hadamard > 0 and segment.rotary_offset is not None

    def keeps_rest(self, segment: Segment) -> bool:
        """Whether the segment's sink already holds the channels that do not rotate."""
        return segment.in_place and segment.norm is None and segment.factor is None and not self.transforms(segment)

    @property
    def cache(self) -> Operand | None:
        """One of the operands that are addressed by slot."""
        return next((end.operand for segment in self.segments for end in segment.ends if end.by_slot), None)

    @property
    def slot_count(self) -> int:
        cache = self.cache
        return 0 if cache is None else cache.token_count

    @property
    def is_norm_backward(self) -> bool:
        return any(segment.norm_gradient is not None for segment in self.segments)

    def written(self) -> list[Tensor]:
        written = [tensor for segment in self.segments for sink in segment.sinks for tensor in sink.written()]
        later = (layer for segment in self.segments if segment.cache for layer in (segment.layers or ())[1:])
        return written + [tensor for codes, _, scales in later for tensor in (codes, scales) if tensor is not None]

    def tensors(self) -> Iterator[Tensor]:
        """Of a move, those of its first layer."""
        return (value for _, _, value in fields_within(self) if isinstance(value, Tensor))


def fields_within(part: Any) -> list[tuple[type, str, object]]:
    """The class, name and value of each field of a job, at any depth."""
    found: list[tuple[type, str, object]] = []
    for name in part.__slots__:
        value = getattr(part, name)
        found.append((type(part), name, value))
        for member in value if type(value) is tuple else (value,):
            if hasattr(type(member), "__dataclass_fields__"):
                found += fields_within(member)
    return found


def trial_job(device: torch.device) -> Job:
    """A copy of no tokens. A backend can launch it with no memory on the device."""
    source, output = (Operand(torch.empty(1, 1, 1, device="cpu"), (ABSENT, 0, 1)) for _ in range(2))
    return Job(device, torch.float32, 1, 0, (Segment(1, 1, Source(source), (Sink(output),)),))
