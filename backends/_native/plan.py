"""Shares a kind of job out among threads. All that was tuned by measurement is here."""

import math

from .describe import ELEMENT_BYTES
from .structs import CONSTANTS, Kind, Struct

WARP_LANES, _BLOCK_THREADS, _VECTOR_BYTES = (CONSTANTS[it] for it in ("kWarpLanes", "kBlockThreads", "kVectorBytes"))
# Thread indices then fit 32 bits, and a row of the grid fits HIP's limit.
_THREADS_PER_TILE = 2**30
MAX_THREADS_PER_TOKEN = _THREADS_PER_TILE // _BLOCK_THREADS
# An H100 holds about 270,000 threads at once.
_FEW_THREADS = 90_000
_LOOKAHEAD_THREADS = 200_000
_THREADS_PER_SUM = WARP_LANES
_TINY_JOB_CHANNELS = 2**17
_LONG_PREFILL_TOKENS = 1024


def plans_for(kind: Struct) -> list[Struct]:
    """The kind planned for each width of chunk that it is compiled for, widest first.

    Whole vectors serve many tokens, and half vectors few. Single channels serve any address and any stride.
    All are compiled together, so that no later call of the kind compiles.
    """
    vector = _VECTOR_BYTES // ELEMENT_BYTES[kind.dtype]
    runs = (run for it in _segments(kind) for run in (it.width, it.rotary_offset, it.rotary_width // 2))
    widest = math.gcd(vector, *runs)
    return [_planned(kind, chunk) for chunk in sorted({widest, min(widest, vector // 2), 1}, reverse=True)]


def most_few_tokens(plan: Struct) -> int:
    """Up to this many tokens, twice the threads with half the chunk finish sooner than this plan."""
    return int(_FEW_THREADS // plan.threads_per_token) if moves_whole_vectors(plan) and not plan.is_norm_backward else 0


def tokens_without_pdl(plan: Struct) -> tuple[int, int]:
    """The range of token counts, end excluded, at which a serving step is launched in the ordinary way.

    Programmatic dependent launch saves time after a kernel that releases ours early, and costs time after any
    other. Only projections with a tiny result do so. Beside a long prefill the cost is small, and launches that
    follow each other gain.
    """
    if not plan.position_bytes:  # no serving step
        return 0, 0
    return _TINY_JOB_CHANNELS // sum(it.heads * it.width for it in _segments(plan)) + 1, _LONG_PREFILL_TOKENS


def moves_whole_vectors(plan: Struct) -> bool:
    return bool(plan.chunk * ELEMENT_BYTES[plan.dtype] == _VECTOR_BYTES)


def _segments(kind: Struct) -> list[Struct]:
    return list(kind.segments[: kind.segment_count])


def _planned(kind: Struct, chunk: int) -> Struct:
    plan = Kind.from_buffer_copy(kind)
    plan.chunk = chunk
    # Whole vectors of interleaved pairs are taken half a head apart, so that each access of a warp is contiguous.
    plan.has_pairs_within_chunks = kind.reads_interleaved and kind.writes_interleaved and moves_whole_vectors(plan)
    threads, widest_team = 0, 1
    for shape in _segments(plan):
        _count_units(shape, chunk)
        team = _assign_threads(plan, shape)
        shape.first_thread = _round_up(threads, team)
        threads = _round_up(shape.first_thread + shape.heads * shape.threads_per_head, team)
        widest_team = max(widest_team, team)
    plan.threads_cooperate = widest_team > 1 or plan.reorders_in_place
    threads = _round_up(threads, widest_team)
    plan.threads_per_token = min(threads, MAX_THREADS_PER_TOKEN + 1)  # the backend declines a job with more
    plan.tokens_per_tile = _THREADS_PER_TILE // threads // _BLOCK_THREADS * _BLOCK_THREADS
    # Angles that load during a norm save a wait, and take registers that many tokens need for more threads.
    plan.loads_angles_first = plan.norm_threads > 0 and (plan.position_axes > 1 or not moves_whole_vectors(plan))
    if plan.position_bytes and moves_whole_vectors(plan):
        plan.lookahead = -(-_LOOKAHEAD_THREADS // threads)
    return plan


def _count_units(shape: Struct, chunk: int) -> None:
    output_holds_rest = shape.is_in_place and not shape.has_norm
    shape.rotating_units = shape.rotary_width // (2 * chunk)
    if shape.cache.units or not output_holds_rest:
        shape.passing_chunks = (shape.width - shape.rotary_width) // chunk
    shape.units = shape.rotating_units + -(-shape.passing_chunks // 2)
    if shape.output.units:
        shape.output.units = shape.rotating_units if output_holds_rest else shape.units
    if shape.cache.units:
        shape.cache.units = shape.units


def _assign_threads(plan: Struct, shape: Struct) -> int:
    """Returns the size of the segment's teams: threads that exchange values, and so must lie within one warp."""
    shape.threads_per_head, shape.threads_per_unit = shape.units, 1
    if shape.summed_heads:
        shape.threads_per_unit = min(_THREADS_PER_SUM, _power_of_two(shape.summed_heads))
        shape.threads_per_head = shape.units * shape.threads_per_unit
        return WARP_LANES  # only these warps run the sum's shuffles
    reorders = shape.is_in_place and shape.rotating_units and plan.reads_interleaved != plan.writes_interleaved
    if not (shape.has_norm or reorders):
        return 1
    team = shape.threads_per_head = min(WARP_LANES, _power_of_two(shape.units))
    plan.takes_passes |= shape.units > team
    plan.reorders_in_place |= bool(reorders)
    if shape.has_norm:
        plan.norm_threads = max(plan.norm_threads, team)
    return team


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
