"""A tiling is a `Kind` whose work is shared out among threads. All that was tuned by measurement is here."""

import math

from .._abi.describe import ELEMENT_BYTES
from .._abi.structs import CONSTANTS, Kind, Struct

WARP_LANES, _VECTOR_BYTES = CONSTANTS["kWarpLanes"], CONSTANTS["kVectorBytes"]
_BLOCK_THREADS, _MAX_BLOCK_THREADS = CONSTANTS["kBlockThreads"], CONSTANTS["kMaxBlockThreads"]
# Thread indices then fit 32 bits, and a row of the grid fits HIP's limit.
_THREADS_PER_TILE = 2**30
MAX_THREADS_PER_TOKEN = _THREADS_PER_TILE // _BLOCK_THREADS
# An H100 holds about 270,000 threads at once.
_FEW_THREADS = 90_000
_LOOKAHEAD_THREADS = 140_000
_CACHED_THREADS = 1_000_000  # their sources take 32 MB, which is about what stays in an H100's L2
_THREADS_PER_SUM = WARP_LANES
_HEADS_IN_TURN = 4
_UNITS_FOR_MORE_TURNS = 8  # with fewer, a warp's accesses are too scattered
_TINY_JOB_CHANNELS = 2**17
_LONG_PREFILL_TOKENS = 1024


def tilings_for(kind: Struct) -> list[Struct]:
    """The kind's tiling for each width of chunk that it is compiled for, widest first.

    Whole vectors serve many tokens, and half vectors few. Single channels serve any address and any stride.
    All are compiled together, so that no later call of the kind compiles.
    """
    vector = _VECTOR_BYTES // ELEMENT_BYTES[kind.dtype]
    runs = []  # of adjacent channels, none of which a chunk may straddle
    for shape in _segments(kind):
        runs += [shape.width, shape.front_width, shape.rotary_offset, shape.rotary_width // 2]
        runs += [run for form in (shape.source, shape.cache) for run in (form.group_width, form.run_width)]
        runs += [shape.output.group_width]
        if shape.norm.exists and not kind.is_norm_backward:  # `statistics.cuh` needs the same channels in a unit
            runs += [(shape.width - shape.rotary_width) // 2]
    widest = math.gcd(vector, *runs)
    return [_tiled(kind, chunk) for chunk in sorted({widest, min(widest, vector // 2), 1}, reverse=True)]


def most_few_tokens(tiling: Struct) -> int:
    """Up to this many tokens, twice the threads with half the chunk finish sooner than this tiling."""
    can_halve = moves_whole_vectors(tiling) and not tiling.is_norm_backward
    return int(_FEW_THREADS // tiling.threads_per_token) if can_halve else 0


def tokens_without_pdl(tiling: Struct) -> tuple[int, int]:
    """The range of token counts, end excluded, at which a serving step is launched in the ordinary way.

    Programmatic dependent launch saves time after a kernel that releases ours early, and costs time after any
    other. Only projections with a tiny result do so. Beside a long prefill the cost is small, and launches that
    follow each other gain. Below the range's end, what `previous_kernel.h` finds in a graph counts instead.
    """
    if not tiling.position_bytes:  # no serving step
        return 0, 0
    return _TINY_JOB_CHANNELS // sum(shape.heads * shape.width for shape in _segments(tiling)) + 1, _LONG_PREFILL_TOKENS


def moves_whole_vectors(tiling: Struct) -> bool:
    return bool(tiling.chunk * ELEMENT_BYTES[tiling.dtype] == _VECTOR_BYTES)


def _segments(kind: Struct) -> list[Struct]:
    return list(kind.segments[: kind.segment_count])


def _tiled(kind: Struct, chunk: int) -> Struct:
    tiling = Kind.from_buffer_copy(kind)
    tiling.chunk, tiling.passes = chunk, 1
    shapes = _segments(tiling)
    for shape in shapes:
        _count_units(shape, chunk)
    tiling.has_pairs_within_chunks = _keeps_pairs_within_chunks(tiling)
    tiling.chunk_gap = _chunk_gap(tiling)
    keeps_places = kind.reads_interleaved == kind.writes_interleaved
    tiling.overwrites_sources = keeps_places and all(shape.is_in_place for shape in shapes if shape.output.units)
    alignments = [_assign_threads(tiling, shape) for shape in shapes]
    tiling.threads_cooperate = max(alignments) > 1 or tiling.reorders_in_place or tiling.scale_threads > 0
    _place_groups(tiling)
    tiling.hadamard_gap = _hadamard_gap(tiling)
    _take_heads_in_turn(tiling)
    threads = _place_segments(tiling, alignments)
    tiling.threads_per_token = min(threads, MAX_THREADS_PER_TOKEN + 1)  # the backend declines a job with more
    tiling.tokens_per_tile = _THREADS_PER_TILE // threads // _BLOCK_THREADS * _BLOCK_THREADS
    tiling.centers = any(shape.norm.centered for shape in shapes)
    _place_angles(tiling)
    # These backward passes have too few threads at a time to keep memory busy. A plain one is slower with a prefetch.
    has_few_threads = any(
        shape.norm.centered or shape.norm.after_rotation or shape.heads_per_team > 1 for shape in shapes
    )
    tiling.prefetches_next_item = tiling.is_norm_backward and has_few_threads
    if moves_whole_vectors(tiling) and not (tiling.is_norm_backward or tiling.reads_cache):
        tiling.lookahead, tiling.most_cached_tokens = -(-_LOOKAHEAD_THREADS // threads), _CACHED_THREADS // threads
        tiling.prefetches_rows = tiling.position_bytes and not (tiling.computes_angles or tiling.shares_angles_early)
    return tiling


def _keeps_pairs_within_chunks(tiling: Struct) -> bool:
    """Whole vectors of interleaved pairs are taken half a head apart, so that each access of a warp is contiguous."""
    if not (tiling.reads_interleaved and tiling.writes_interleaved and moves_whole_vectors(tiling)):
        return False
    normed = [shape for shape in _segments(tiling) if shape.norm.exists and not tiling.is_norm_backward]
    units = tiling.pairs // tiling.chunk
    # Each half must then be a subtree of a norm's sum, within one warp.
    are_subtrees = units > 0 and WARP_LANES % units == 0
    return all(are_subtrees and (shape.heads_per_team == 1 or shape.units % units == 0) for shape in normed)


def _chunk_gap(tiling: Struct) -> int:
    """In most jobs all heads are alike, whether they rotate or not, and a thread need not ask which its own is."""
    rotates_halves = tiling.has_pairs_within_chunks or not (tiling.reads_interleaved or tiling.writes_interleaved)
    gaps = {
        shape.units if shape.passing_chunks == 2 * shape.units or (rotates_halves and _only_rotates(shape)) else 0
        for shape in _segments(tiling)
    }
    return int(gaps.pop()) if len(gaps) == 1 else 0


def _only_rotates(shape: Struct) -> bool:
    return not (shape.passing_chunks or shape.rotary_offset)


def _hadamard_gap(tiling: Struct) -> int:
    """The distance between the chunks of every unit, if shuffles can transform the heads. Otherwise 0."""
    interleaved = tiling.reads_interleaved if tiling.hadamard_first else tiling.writes_interleaved
    units, chunks = tiling.pairs // tiling.chunk, max(1, tiling.hadamard // tiling.chunk)
    gap = 1 if interleaved and not tiling.has_pairs_within_chunks else units
    for shape in (shape for shape in _segments(tiling) if shape.has_hadamard):
        # Passing chunks lie half their count apart.
        if shape.passing_chunks and (shape.rotary_offset or shape.passing_chunks != 2 * units or gap != units):
            return 0
    is_regular = tiling.hadamard and (gap % chunks == 0 or chunks % gap == 0)
    return int(gap) if is_regular and (chunks if gap >= chunks else chunks // 2) <= WARP_LANES else 0


def _computes_many_angles(tiling: Struct) -> bool:
    """Each thread would then spend a third of its instructions on angles that the token's other heads need too."""
    return bool(tiling.computes_angles and moves_whole_vectors(tiling) and _may_share_angles(tiling))


def _may_share_angles(tiling: Struct) -> bool:
    return not (
        tiling.is_norm_backward
        or tiling.reads_cache
        or tiling.has_angles_by_head
        or (tiling.has_angles_by_channel and 2 * tiling.pairs > _MAX_BLOCK_THREADS)
        or any(shape.norm.after_rotation for shape in _segments(tiling))
    )


def _place_angles(tiling: Struct) -> None:
    """Chooses which threads find a token's angles, and when."""
    has_axes, has_wide_norm = tiling.position_axes > 1, tiling.norm_threads > WARP_LANES
    # Angles that load during a norm save a wait, and take registers that many tokens need for more threads.
    has_norm_and_axes = tiling.norm_threads > 0 and has_axes
    tiling.loads_angles_first = not moves_whole_vectors(tiling) or tiling.centers or has_norm_and_axes
    tiling.loads_angles_first |= tiling.request_bytes > 0  # or they would wait for the page table
    loads_many_rows = has_axes and not tiling.computes_angles and moves_whole_vectors(tiling)
    fits_block = tiling.threads_per_token % tiling.block_threads == 0 and 0 < tiling.pairs <= tiling.block_threads
    can_share = fits_block and _may_share_angles(tiling)
    if can_share and (has_wide_norm or loads_many_rows or _computes_many_angles(tiling)):
        tiling.shares_angles = tiling.threads_cooperate = True
        tiling.shares_angles_early = has_wide_norm and has_axes  # at the norm's barrier, which takes fewer registers


def _place_groups(tiling: Struct) -> None:
    """Finds whether shuffles can join the chunks of each group that has a scale."""
    shapes = [shape for shape in _segments(tiling) if shape.finds_scales]
    for shape in shapes:
        chunks = shape.group_width // tiling.chunk
        rotates_halves = shape.rotating_units == shape.units and (
            tiling.has_pairs_within_chunks or not tiling.writes_interleaved
        )
        takes_halves = rotates_halves or (shape.rotating_units == 0 and shape.passing_chunks % 2 == 0)
        if shape.heads_per_team > 1 or (tiling.reorders_in_place and shape.threads_per_team > WARP_LANES):
            continue
        if shape.group_width == shape.width and shape.threads_per_team <= WARP_LANES:
            shape.group_lanes = shape.threads_per_team
        elif takes_halves and WARP_LANES % chunks == 0 and shape.units % chunks == 0:
            shape.group_lanes = chunks
    tiling.has_split_heads = any(shape.group_width < shape.width for shape in shapes)
    if all(shape.group_lanes for shape in shapes):
        tiling.group_lanes = max((shape.group_lanes for shape in shapes), default=0)


def _take_heads_in_turn(tiling: Struct) -> None:
    """Half of a shift's instructions find addresses and angles, which a token's heads share."""
    tiling.heads_in_turn = 1
    # A second turn would need another barrier for these.
    uses_shared_memory = tiling.dither_threads > WARP_LANES or (tiling.scale_threads and not tiling.group_lanes)
    if tiling.is_shift and moves_whole_vectors(tiling) and not uses_shared_memory:
        has_byte_codes = all(ELEMENT_BYTES[shape.cache.dtype] == 1 for shape in _segments(tiling))
        is_wide = all(shape.units >= _UNITS_FOR_MORE_TURNS for shape in _segments(tiling))
        most = 2 * _HEADS_IN_TURN if has_byte_codes and is_wide and not tiling.scale_threads else _HEADS_IN_TURN
        tiling.heads_in_turn = math.gcd(most, *(shape.heads for shape in _segments(tiling)))
    for shape in _segments(tiling):
        shape.teams //= tiling.heads_in_turn


def _place_segments(tiling: Struct, alignments: list[int]) -> int:
    """Chooses the block's size, and returns the count of a token's threads."""

    def placed(block: int) -> int:
        threads = 0
        for shape, alignment in zip(_segments(tiling), alignments, strict=True):
            threads = _round_up(threads, alignment)
            if shape.heads_per_team > 1 and threads % block + shape.threads_per_team > block:
                threads = _round_up(threads, block)  # a team must lie within one block
            shape.first_thread = threads
            threads = _round_up(threads + shape.teams * shape.threads_per_team, alignment)
        return _round_up(threads, max(alignments))

    if tiling.norm_threads <= WARP_LANES:
        tiling.block_threads = max(_BLOCK_THREADS, *alignments)
        threads = placed(tiling.block_threads)
        if _computes_many_angles(tiling):  # a block shares them only if it serves one token
            step = max(WARP_LANES, *alignments)
            sizes = range(tiling.block_threads, _MAX_BLOCK_THREADS + 1, step)
            tiling.block_threads = next((size for size in sizes if threads % size == 0), tiling.block_threads)
        return threads
    # A block is one team, unless it would be small, or the token's other teams would leave threads of theirs idle.
    tiling.block_threads = _round_up(_round_up(_BLOCK_THREADS, tiling.norm_threads), max(alignments))
    whole_token = placed(_THREADS_PER_TILE)
    if whole_token <= _MAX_BLOCK_THREADS and whole_token % tiling.block_threads and not tiling.is_norm_backward:
        tiling.block_threads = whole_token
    return _round_up(placed(tiling.block_threads), tiling.block_threads)


def _count_units(shape: Struct, chunk: int) -> None:
    output_holds_rest = shape.keeps_rest
    cache_holds_rest = shape.keeps_rest and shape.source.is_by_slot and not shape.finds_scales
    shape.rotating_units = shape.rotary_width // (2 * chunk)
    if (shape.cache.units and not cache_holds_rest) or not output_holds_rest:
        shape.passing_chunks = (shape.width - shape.rotary_width) // chunk
    shape.units = shape.rotating_units + -(-shape.passing_chunks // 2)
    shape.teams, shape.items = shape.heads // shape.heads_per_team, shape.heads_per_team * shape.units
    if shape.output.units:
        shape.output.units = shape.rotating_units if output_holds_rest else shape.units
    if shape.cache.units:
        shape.cache.units = shape.units


def _assign_threads(tiling: Struct, shape: Struct) -> int:
    """Returns what the segment's first thread must be a multiple of, so that shuffles reach the right threads."""
    shape.threads_per_team, shape.threads_per_unit = shape.items, 1
    if shape.summed_heads:
        shape.threads_per_unit = min(_THREADS_PER_SUM, _power_of_two(shape.summed_heads))
        shape.threads_per_team = shape.items * shape.threads_per_unit
        return WARP_LANES  # only these warps run the sum's shuffles
    reorders = shape.is_in_place and shape.rotating_units and tiling.reads_interleaved != tiling.writes_interleaved
    if not (shape.norm.exists or reorders or _needs_whole_head(shape)):
        return 1
    if shape.heads_per_team > 1 and shape.items > WARP_LANES:
        shape.threads_per_team = min(_MAX_BLOCK_THREADS, _round_up(shape.items, WARP_LANES))
    else:
        shape.threads_per_team = min(
            _MAX_BLOCK_THREADS if _needs_whole_head(shape) else WARP_LANES, _power_of_two(shape.items)
        )
    tiling.passes = max(tiling.passes, _power_of_two(-(-shape.items // shape.threads_per_team)))
    tiling.reorders_in_place |= bool(reorders)
    if shape.norm.exists:
        tiling.norm_threads = max(tiling.norm_threads, shape.threads_per_team)
    if shape.finds_scales:
        tiling.scale_threads = max(tiling.scale_threads, shape.threads_per_team)
    if shape.dithers:
        tiling.dither_threads = shape.threads_per_team
    alignment = int(min(WARP_LANES, shape.threads_per_team) if shape.heads_per_team > 1 else shape.threads_per_team)
    if shape.has_hadamard:
        tiling.hadamard_threads = max(tiling.hadamard_threads, shape.threads_per_team)
        return max(alignment, WARP_LANES)  # only these warps run the transform's shuffles
    return alignment


def _needs_whole_head(shape: Struct) -> bool:
    return bool(shape.finds_scales or shape.dithers or shape.has_hadamard)


def holds_whole_heads(tiling: Struct) -> bool:
    """A team transforms, and finds scales or a shift's dither, only in its first pass."""
    return all(shape.items <= shape.threads_per_team for shape in _segments(tiling) if _needs_whole_head(shape))


def holds_reordered_heads(tiling: Struct) -> bool:
    """A team that reorders channels in place must read them all before it writes any, and so in its first pass."""
    reordering = (
        shape for shape in _segments(tiling) if tiling.reorders_in_place and shape.is_in_place and shape.rotating_units
    )
    return all(shape.items - shape.units + shape.rotating_units <= shape.threads_per_team for shape in reordering)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
