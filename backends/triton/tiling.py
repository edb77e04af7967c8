"""What a kernel is compiled for.

Nothing in a `Tiling` depends on the number of tokens, so a model compiles each of its calls once.
"""

from dataclasses import dataclass

from torch import Tensor

from ..job import ComputedAngles, Job, Operand, Segment
from .arguments import Arguments, Masks, Strided, arguments_of, members
from .encoding import VECTOR_BYTES, Encoding, alignment_bytes, encoding_of, needs_whole_heads

_THREADS, _MOST_THREADS = 128, 512
TOKENS_PER_TILE = 16
_SUMMED_HEADS_AT_ONCE = 8
_NARROWEST_HALVED_HEAD = 64
_MOST_TURNS = 8
_SPREAD_PROGRAMS_PER_TURN = 32  # with more, a chip is busy enough while each program takes all of its turns


@dataclass(frozen=True)
class SegmentTiling:
    first_program: int  # within a tile of tokens
    programs: int
    tokens_per_tile: int
    rows: int  # the (token, head) pairs that one program serves at once
    heads: int
    turns: int  # a row serves this many heads of its token, one after another
    rows_per_token: int  # the heads of one turn, or more where a program holds one whole token
    summed_heads: int  # unless 0, the source is the sum of this many heads
    head_block: int  # how many of them are loaded at once
    width: int
    front_width: int
    rotary_offset: int
    pairs: int  # 0 if nothing rotates
    pair_block: int
    copy_block: int  # 0 if the channels that do not rotate stay where they are
    passes_through: bool  # they are written in such blocks
    has_output: bool
    keeps_rest: bool
    needs_barrier: bool  # some thread overwrites what another reads
    has_cache: bool
    source_format: Encoding
    output_format: Encoding
    cache_format: Encoding
    head_columns: int  # of the block of `heads.py`, or 0 if there is none
    parts: int  # that block is loaded and stored whole, or in two halves
    groups: int
    groups_block: int
    pairs_fill_block: bool
    hadamard_first: int  # the size of the transform, or 0
    hadamard_last: int
    has_factor: bool
    is_copy: bool
    has_norm: bool
    has_weight: bool
    has_bias: bool
    differs_by_head: bool  # the weight or the bias does
    has_sums_by_head: bool  # in a backward pass
    weight_length: int  # there, of the weight's gradient, or 0 if it has none
    bias_length: int
    centered: bool
    across_heads: bool
    after_rotation: bool


@dataclass(frozen=True)
class Tiling:
    segments: tuple[SegmentTiling, ...]
    programs_per_tile: int
    turns: int  # the most of any segment
    most_spread_tokens: int  # up to this count, each turn has a program of its own
    threads: int
    is_norm_backward: bool
    reads_cache: bool
    is_move: bool
    is_shift: bool
    aligned: bool  # channels are adjacent, and every head starts on a boundary of `alignment_bytes`
    has_batch: bool
    has_slots: bool
    has_page_table: bool
    reserved_slot: int  # or -1
    position_axes: int  # 0 without a tensor of positions
    reads_interleaved: bool
    writes_interleaved: bool
    negates_sin: bool
    computes_angles: bool
    has_float_positions: bool
    has_angles_by_head: bool
    has_angles_by_channel: bool
    is_nvidia: bool
    overlaps_launches: bool  # programmatic dependent launch
    interpreted: bool
    adds_up: bool = False  # the second launch of a norm's backward pass
    summed_columns: int = 8  # there, by one program

    @property
    def summing_programs(self) -> int:
        longest = max(max(segment.weight_length, segment.bias_length) for segment in self.segments)
        return len(self.segments) * -(-longest // self.summed_columns)

    def programs_for(self, tokens: int) -> int:
        programs = -(-tokens // TOKENS_PER_TILE) * self.programs_per_tile
        return programs * self.turns if tokens <= self.most_spread_tokens else programs


def describe(job: Job, faults: Tensor, capability: int, interpreted: bool) -> tuple[Tiling, Arguments]:
    """`capability` is an NVIDIA chip's, such as 90, and 0 for any other."""
    arguments, rotation = arguments_of(job, faults), job.rotation
    segments: list[SegmentTiling] = []
    programs, threads = 0, _thread_count(job)
    for segment in job.segments:
        segments.append(_tile_segment(job, segment, programs, threads, capability))
        programs += segments[-1].programs
    turns = max(segment.turns for segment in segments)
    layers = [codes for segment in job.segments for codes, _, _ in segment.layers or ()]
    tiling = Tiling(
        tuple(segments),
        programs,
        turns,
        _SPREAD_PROGRAMS_PER_TURN * turns // programs * TOKENS_PER_TILE,
        threads,
        job.is_norm_backward,
        job.reads_cache,
        is_move=bool(layers),
        is_shift=rotation is not None and rotation.is_shift,
        aligned=all(map(_is_aligned, members(arguments, Strided)))
        and all(masks.channel == 1 for masks in members(arguments, Masks))
        and all(codes.data_ptr() % alignment_bytes(codes) == 0 for codes in layers),
        has_batch=job.has_batch,
        has_slots=job.slots is not None,
        has_page_table=job.page_table is not None,
        reserved_slot=-1 if job.slots is None or job.slots.reserved_slot is None else job.slots.reserved_slot,
        position_axes=rotation.positions.size(2) if rotation and isinstance(rotation.positions, Operand) else 0,
        reads_interleaved=rotation is not None and rotation.reads_interleaved,
        writes_interleaved=rotation is not None and rotation.writes_interleaved,
        negates_sin=rotation is not None and rotation.negates_sin,
        computes_angles=rotation is not None and isinstance(rotation.angles, ComputedAngles),
        has_float_positions=rotation is not None and rotation.has_float_positions,
        has_angles_by_head=rotation is not None and rotation.angles.differ_by_head,
        has_angles_by_channel=rotation is not None and rotation.is_by_channel,
        is_nvidia=capability > 0,
        overlaps_launches=capability >= 90,
        interpreted=interpreted,
    )
    return tiling, arguments


def program_count(tiling: Tiling, arguments: Arguments) -> int:
    if tiling.is_norm_backward:
        return sum(operands.gradient.groups for operands in arguments.segments)
    return tiling.programs_for(arguments.sizes.tokens)


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def _columns(at_least: int) -> int:
    """Triton 3.6 fails to compile some sums over a block that is one column wide."""
    return _power_of_two(max(at_least, 2))


def _is_across_heads(segment: Segment) -> bool:
    return segment.norm is not None and segment.norm.across_heads and segment.heads > 1


def token_block_size(segment: Segment) -> int:
    """The elements of the block that holds a whole token for a norm across heads, or 0 without such a norm."""
    return _power_of_two(segment.heads) * _power_of_two(segment.width) if _is_across_heads(segment) else 0


def _thread_count(job: Job) -> int:
    elements_per_thread = 16 if job.is_norm_backward else 32
    return min(_MOST_THREADS, max(_THREADS, max(map(token_block_size, job.segments), default=0) // elements_per_thread))


def _group_count(segment: Segment) -> int:
    return next((end.group_scales.groups for end in segment.ends if end.group_scales is not None), 1)


def whole_head_columns(job: Job, segment: Segment) -> int:
    """The width of the block that holds a whole head for `heads.py`, or 0 if the segment needs none."""
    if not (job.reads_cache or job.transforms(segment) or any(map(needs_whole_heads, segment.sinks))):
        return 0
    groups = _group_count(segment)
    return _power_of_two(groups) * _columns(_served_width(job, segment) // groups)


def _served_width(job: Job, segment: Segment) -> int:
    """A shift in place leaves alone the channels after those that rotate, unless they share a scale that it finds."""
    leaves_rest = job.reads_cache and job.keeps_rest(segment) and segment.source.group_scales is None
    return job.rotation.width if leaves_rest and job.rotation and segment.rotary_offset == 0 else segment.width


def _most_turns(job: Job) -> int:
    """Heads share their token's angles and addresses where finding those would cost more than the memory's time.

    Turns take registers from the whole kernel, so its other segments then take them too.
    """
    rotation = job.rotation
    if rotation is None or job.is_norm_backward or rotation.angles.differ_by_head:
        return 1
    if all(whole_head_columns(job, segment) for segment in job.segments):
        return _MOST_TURNS
    return _MOST_TURNS // 2 if rotation.axis_masks is not None or isinstance(rotation.angles, ComputedAngles) else 1


def _turn_count(job: Job, segment: Segment, rows: int) -> int:
    norm, source, head_columns = segment.norm, segment.source, whole_head_columns(job, segment)
    rotary_width = 0 if job.rotation is None or segment.rotary_offset is None else job.rotation.width
    if job.reads_cache:
        suits_turns = rotary_width > 0
    elif source.front is not None or (norm is not None and (norm.across_heads or norm.differs_by_head(segment.width))):
        suits_turns = False
    elif rotary_width == 0:
        suits_turns = head_columns > 0
    else:  # a turn loads either its pairs or its whole heads ahead, and should wait for nothing else
        suits_turns = rotary_width == segment.width or (head_columns == 0 and norm is None)
    turns = _most_turns(job) if suits_turns else 1
    while turns > 1 and (segment.heads % turns or TOKENS_PER_TILE * segment.heads < turns * rows):
        turns //= 2
    return turns


def _part_count(job: Job, segment: Segment, head_columns: int, pairs_fill_block: bool) -> int:
    """A whole head goes in two halves, unless its pairs or its front are loaded in another shape beside it."""
    if job.rotation is None or segment.rotary_offset is None:
        in_halves = segment.source.front is None and head_columns >= _NARROWEST_HALVED_HEAD
    else:
        is_interleaved = job.rotation.reads_interleaved or job.rotation.writes_interleaved
        in_halves = pairs_fill_block and (job.reads_cache or not is_interleaved)
    return 2 if in_halves else 1


def _tile_segment(job: Job, segment: Segment, first_program: int, threads: int, capability: int) -> SegmentTiling:
    output, cache = job.sinks_of(segment)
    groups, head_columns = _group_count(segment), whole_head_columns(job, segment)
    offset, rotation, norm = segment.rotary_offset or segment.source.front_width, job.rotation, segment.norm
    pairs = 0 if rotation is None or segment.rotary_offset is None else rotation.width // 2
    hadamard = rotation.hadamard if rotation is not None and pairs else 0
    output_format, cache_format = (encoding_of(sink, capability, hadamard > 0) for sink in (output, cache))
    writes_rest = (output is not None and not job.keeps_rest(segment) and not output_format.takes_whole_heads) or (
        cache is not None and not cache_format.takes_whole_heads
    )
    rest = segment.width - 2 * pairs if writes_rest or norm is not None else 0
    pairs_fill_block = head_columns == 2 * pairs == 2 * _columns(pairs)
    # Each thread moves two vectors at a time, as in the CUDA kernel. Turns leave fewer threads, so a copy moves more.
    vectors = 4 if _most_turns(job) > 1 and not (pairs or head_columns or norm) else 2
    elements = vectors * threads * VECTOR_BYTES // job.dtype.itemsize
    # A sum's programs run long. With larger tiles they all start early, and none is left as a tail.
    tokens_per_tile = 2 * TOKENS_PER_TILE if segment.source.sums_heads else TOKENS_PER_TILE
    row_width = head_columns or (segment.width if pairs == 0 or segment.norm is not None else 2 * pairs)
    rows = max(1, elements // _power_of_two(row_width))
    turns = _turn_count(job, segment, rows)
    rows_per_token = _power_of_two(segment.heads) if _is_across_heads(segment) else segment.heads // turns
    rows_per_tile = tokens_per_tile * rows_per_token
    rows = min(rows, _power_of_two(rows_per_tile))
    has_sums_by_head = job.is_norm_backward and norm is not None and norm.summed_rows(segment.heads, segment.width) > 1
    if _is_across_heads(segment):
        rows = rows_per_token
    elif has_sums_by_head:
        rows = min(rows, _power_of_two(segment.heads))
    head_block = min(rows, _SUMMED_HEADS_AT_ONCE) if segment.source.sums_heads else 1
    if segment.source.sums_heads:  # more would take registers, and so bandwidth, from every segment
        rows = max(1, rows // (2 * head_block))
    if (gradient := segment.norm_gradient) is not None:  # it holds a whole head
        copy_block = head_columns or _columns(rest)
    elif norm is not None:  # each run is summed in one block, so that the rows do not decide the order
        copy_block = _columns(max(offset, rest - offset))
    else:
        copy_block = min(_columns(max(offset, rest - offset)), _columns(2 * elements // rows))
    # The compiler may give a block with fewer elements than threads to several threads at once.
    shares_elements = pairs > 0 and rows * _columns(pairs) < threads
    reads_twice = (segment.norm is not None and rest > 0) or head_columns > 0
    return SegmentTiling(
        first_program,
        programs=-(-rows_per_tile // rows),
        tokens_per_tile=tokens_per_tile,
        rows=rows,
        heads=segment.heads,
        turns=turns,
        rows_per_token=rows_per_token,
        summed_heads=segment.source.operand.size(2) if segment.source.sums_heads else 0,
        head_block=head_block,
        width=_served_width(job, segment),
        front_width=segment.source.front_width,
        rotary_offset=offset,
        pairs=pairs,
        pair_block=_columns(pairs),
        copy_block=copy_block if rest else 0,
        passes_through=writes_rest and rest > 0,
        has_output=output is not None,
        keeps_rest=job.keeps_rest(segment),
        needs_barrier=segment.in_place and (shares_elements or reads_twice or bool(rotation and rotation.reorders)),
        has_cache=cache is not None,
        source_format=encoding_of(segment.source, capability),
        output_format=output_format,
        cache_format=cache_format,
        head_columns=head_columns,
        parts=_part_count(job, segment, head_columns, pairs_fill_block),
        groups=groups,
        groups_block=_power_of_two(groups),
        pairs_fill_block=pairs_fill_block,
        hadamard_first=hadamard if rotation is not None and rotation.hadamard_first else 0,
        hadamard_last=hadamard if rotation is not None and rotation.hadamard_last else 0,
        has_factor=segment.factor is not None,
        is_copy=job.reads_cache and segment.is_copy,
        has_norm=norm is not None,
        has_weight=norm is not None and norm.weight is not None,
        has_bias=norm is not None and norm.bias is not None,
        differs_by_head=norm is not None and norm.differs_by_head(segment.width),
        has_sums_by_head=has_sums_by_head,
        weight_length=0 if gradient is None or gradient.of_weight is None else gradient.of_weight.numel(),
        bias_length=0 if gradient is None or gradient.of_bias is None else gradient.of_bias.numel(),
        centered=norm is not None and norm.centered,
        across_heads=_is_across_heads(segment),
        after_rotation=norm is not None and norm.after_rotation,
    )


def _is_aligned(operand: Strided) -> bool:
    # The tensor's own strides count even where a size is 1, or one token would be a case of its own.
    *strides, channel = operand.data.stride()
    offsets = [operand.data.data_ptr(), *(stride * operand.data.element_size() for stride in (*strides, operand.head))]
    return channel == 1 and all(offset % alignment_bytes(operand.data) == 0 for offset in offsets)
