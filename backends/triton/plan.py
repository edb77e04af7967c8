"""Splits a job into what the kernel is compiled for, and what it is told at each launch.

Nothing in a `Plan` depends on the number of tokens, so a model compiles each of its calls once.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ..job import ABSENT, Job, Operand, Segment

VECTOR_BYTES = 16
THREADS = 128
TOKENS_PER_TILE = 16
_SUMMED_HEADS_AT_ONCE = 8


@dataclass(frozen=True)
class SegmentPlan:
    first_program: int  # within a tile of tokens
    programs: int
    tokens_per_tile: int
    rows: int  # the (token, head) pairs that one program serves
    heads: int
    summed_heads: int  # unless 0, the source is the sum of this many heads
    head_block: int  # how many of them are loaded at once
    width: int
    rotary_offset: int
    pairs: int  # 0 makes the segment a copy
    pair_block: int
    copy_block: int  # 0 if the channels that do not rotate stay where they are
    has_output: bool
    in_place: bool
    has_cache: bool


@dataclass(frozen=True)
class Plan:
    segments: tuple[SegmentPlan, ...]
    programs_per_tile: int
    aligned: bool  # channels are adjacent, and every head starts on a 16-byte boundary
    has_batch: bool
    has_positions: bool
    reads_interleaved: bool
    writes_interleaved: bool
    negates_sin: bool
    overlaps_launches: bool  # programmatic dependent launch
    interpreted: bool


class Strided(NamedTuple):
    """[batch, sequence, head, channel], [page, row, head, channel] or [batch, position, 1, pair], in elements."""

    data: Any
    outer: Any
    inner: Any
    head: Any
    channel: Any


class Indices(NamedTuple):
    data: Any
    batch: Any
    sequence: Any


class Operands(NamedTuple):
    source: Strided
    output: Strided
    cache: Strided


class Sizes(NamedTuple):
    tokens: Any
    sequence: Any
    first_position: Any
    table_rows: Any
    page_size: Any
    slot_count: Any


class Arguments(NamedTuple):
    """The kernel's run-time parameters. Those that the plan says are absent hold stand-ins."""

    segments: tuple[Operands, ...]
    cos: Strided
    sin: Strided
    positions: Indices
    slots: Indices
    sizes: Sizes
    faults: Tensor

    def strided(self) -> list[Strided]:
        return [self.cos, self.sin, *(operand for operands in self.segments for operand in operands)]


def describe(job: Job, faults: Tensor, overlaps_launches: bool, interpreted: bool) -> tuple[Plan, Arguments]:
    arguments, rotation = _arguments(job, faults), job.rotation
    segments: list[SegmentPlan] = []
    programs = 0
    for segment in job.segments:
        segments.append(_plan_segment(job, segment, programs))
        programs += segments[-1].programs
    plan = Plan(
        tuple(segments),
        programs,
        aligned=all(map(_is_aligned, arguments.strided())),
        has_batch=job.segments[0].source.axes[0] != ABSENT,
        has_positions=rotation is not None and isinstance(rotation.positions, Operand),
        reads_interleaved=rotation is not None and rotation.reads_interleaved,
        writes_interleaved=rotation is not None and rotation.writes_interleaved,
        negates_sin=rotation is not None and rotation.negates_sin,
        overlaps_launches=overlaps_launches,
        interpreted=interpreted,
    )
    return plan, arguments


def program_count(plan: Plan, tokens: int) -> int:
    return -(-tokens // TOKENS_PER_TILE) * plan.programs_per_tile


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def _plan_segment(job: Job, segment: Segment, first_program: int) -> SegmentPlan:
    offset = segment.rotary_offset or 0
    pairs = 0 if job.rotation is None or segment.rotary_offset is None else job.rotation.width // 2
    longest_copy = 0 if segment.in_place and segment.cache is None else max(offset, segment.width - offset - 2 * pairs)
    # Each thread moves two vectors at a time, as in the CUDA kernel.
    elements = 2 * THREADS * VECTOR_BYTES // job.dtype.itemsize
    # A sum's programs run long. With larger tiles they all start early, and none is left as a tail.
    tokens_per_tile = 2 * TOKENS_PER_TILE if segment.sums_heads else TOKENS_PER_TILE
    rows_per_tile = tokens_per_tile * segment.heads
    rows = max(1, min(elements // _power_of_two(2 * pairs or segment.width), _power_of_two(rows_per_tile)))
    head_block = min(rows, _SUMMED_HEADS_AT_ONCE) if segment.sums_heads else 1
    if segment.sums_heads:  # more would take registers, and so bandwidth, from every segment
        rows = max(1, rows // (2 * head_block))
    return SegmentPlan(
        first_program,
        programs=-(-rows_per_tile // rows),
        tokens_per_tile=tokens_per_tile,
        rows=rows,
        heads=segment.heads,
        summed_heads=segment.source.size(2) if segment.sums_heads else 0,
        head_block=head_block,
        width=segment.width,
        rotary_offset=offset,
        pairs=pairs,
        pair_block=_power_of_two(pairs),
        copy_block=longest_copy and min(_power_of_two(longest_copy), 2 * elements // rows),
        has_output=segment.output is not None,
        in_place=segment.in_place,
        has_cache=segment.cache is not None,
    )


def _arguments(job: Job, faults: Tensor) -> Arguments:
    segments = []
    for segment in job.segments:
        source = _strided(segment.source)
        output, cache = (source if it is None else _strided(it) for it in (segment.output, segment.cache))
        segments.append(Operands(source, output, cache))

    cos = sin = segments[0].source
    positions = slots = Indices(faults, 0, 0)
    first_position = table_rows = 0
    if (rotation := job.rotation) is not None:
        cos, sin = (_strided(Operand(plane, rotation.axes)) for plane in (rotation.cos, rotation.sin))
        table_rows = rotation.rows
        if isinstance(rotation.positions, Operand):
            positions = _indices(rotation.positions)
        else:
            first_position = rotation.positions
    if job.slots is not None:
        slots = _indices(job.slots)
    page_size = 1 if job.cache is None else job.cache.size(1)
    sizes = Sizes(job.batch * job.sequence, job.sequence, first_position, table_rows, page_size, job.slot_count)
    return Arguments(tuple(segments), cos, sin, positions, slots, sizes, faults)


def _strided(operand: Operand) -> Strided:
    data = operand.tensor[..., operand.first_channel :] if operand.first_channel else operand.tensor
    return Strided(data, operand.stride(0), operand.stride(1), operand.stride(2), data.stride(-1))


def _indices(operand: Operand) -> Indices:
    return Indices(operand.tensor, operand.stride(0), operand.stride(1))


def _is_aligned(operand: Strided) -> bool:
    # The tensor's own strides count even where a size is 1, or one token would be a case of its own.
    *strides, channel = operand.data.stride()
    offsets = [operand.data.data_ptr(), *(stride * operand.data.element_size() for stride in strides)]
    return channel == 1 and all(offset % VECTOR_BYTES == 0 for offset in offsets)
