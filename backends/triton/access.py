"""What the kernels share: addresses, loads and stores.

A row is one token's head. The annotations are strings because Triton evaluates any other.
"""

import triton
import triton.language as tl

from .arguments import IndexList, Indices, Operands, PageTable, Scale, Sizes, Strided


@triton.constexpr_function
def log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


@triton.jit
def head_pointers(operand: "Strided", outer: "tl.tensor", inner: "tl.tensor", head: "tl.tensor") -> "tl.tensor":
    offsets = outer.to(tl.int64) * operand.outer + inner.to(tl.int64) * operand.inner
    return operand.data + offsets + head.to(tl.int64) * operand.head


@triton.jit
def channel_pointers(
    heads: "tl.tensor", operand: "Strided", channels: "tl.tensor", tiling: tl.constexpr
) -> "tl.tensor":
    return heads + (channels if tiling.aligned else channels.to(tl.int64) * operand.channel)


@triton.jit
def load_indices(
    indices: "Indices", batch: "tl.tensor", sequence: "tl.tensor", mask: "tl.tensor", axis: tl.constexpr
) -> "tl.tensor":
    offsets = batch.to(tl.int64) * indices.batch + sequence.to(tl.int64) * indices.sequence + axis * indices.axis
    return tl.load(indices.data + offsets, mask, other=-1)


@triton.jit
def _load_entries(listed: "IndexList", places: "tl.tensor") -> "tl.tensor":
    is_listed = (places >= 0) & (places < listed.length)
    return tl.load(listed.data + tl.where(is_listed, places, 0) * listed.stride, is_listed, other=-1).to(tl.int64)


@triton.jit
def paged_slots(
    table: "PageTable", batch: "tl.tensor", sequence: "tl.tensor", mask: "tl.tensor", sizes: "Sizes"
) -> "tl.tensor":
    """-1 for padding. A token without a page gets a slot past the cache."""
    position = load_indices(table.positions, batch, sequence, mask, 0).to(tl.int64)
    request = load_indices(table.requests, batch, sequence, mask, 0).to(tl.int64)
    place = (position & 0x7FFFFFFF).to(tl.int32)
    entry = _load_entries(table.starts, request) + place // sizes.page_size
    page = _load_entries(table.pages, entry)
    has_page = (position == place) & (entry < _load_entries(table.starts, request + 1))
    has_page &= (page >= 0) & (page < sizes.slot_count)
    slot = tl.where(has_page, page * sizes.page_size + place % sizes.page_size, sizes.slot_count)
    return tl.where((position == -1) | (request < 0), -1, slot)


@triton.jit
def load_floats(pointers: "tl.tensor", mask: "tl.tensor", operand: "Strided", segment: tl.constexpr) -> "tl.tensor":
    if segment.summed_heads > 1:  # the order of the additions is fixed, so the sum is the same on every run
        heads = tl.arange(0, segment.head_block)[None, :, None]
        block = pointers[:, None, :] + heads.to(tl.int64) * operand.head
        sums = tl.full(block.shape, 0, tl.float32)
        for first in range(0, segment.summed_heads, segment.head_block):
            sums += tl.load(block, mask[:, None, :] & (first + heads < segment.summed_heads), other=0).to(tl.float32)
            block += operand.head.to(tl.int64) * segment.head_block
        values = tl.sum(sums, 1)
    else:
        values = tl.load(pointers, mask, other=0).to(tl.float32)
    return values


@triton.jit
def store(pointers: "tl.tensor", values: "tl.tensor", mask: "tl.tensor", tiling: tl.constexpr) -> None:
    dtype: tl.constexpr = pointers.dtype.element_ty
    if values.dtype == dtype:
        tl.store(pointers, values, mask)
    elif tiling.interpreted and dtype == tl.bfloat16:  # the interpreter's own cast truncates
        wide = values.to(tl.float32)
        bits = wide.to(tl.uint32, bitcast=True)
        rounded = tl.where(wide == wide, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)
        tl.store(pointers, rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True), mask)
    else:
        tl.store(pointers, values.to(tl.float32).to(dtype), mask)


@triton.jit
def load_scale(
    scale: "Scale", head: "tl.tensor", exists: "tl.tensor", layer_offset: "tl.tensor", form: tl.constexpr
) -> "tl.tensor":
    return tl.load(scale.data + layer_offset + head // form.heads_per_scale * scale.head, exists, other=1)


@triton.jit
def find_turns(sizes: "Sizes", tiling: tl.constexpr) -> "tuple[tl.tensor, tuple[tl.tensor, tl.tensor]]":
    """This program's number for `find_rows`; and its first turn, with the step to its next.

    A row serves several heads of its token in turn. With few tokens, each turn has a program of its own.
    """
    program, turn, step = tl.program_id(0), 0, 1
    if tiling.turns > 1:
        is_spread = sizes.tokens <= tiling.most_spread_tokens
        turn, step = tl.where(is_spread, program % tiling.turns, 0), tl.where(is_spread, tiling.turns, 1)
        program = tl.where(is_spread, program // tiling.turns, program)
    return program, (turn, step)


@triton.jit
def find_rows(
    program: "tl.tensor", sizes: "Sizes", index: tl.constexpr, tiling: tl.constexpr
) -> "tuple[tl.tensor, ...]":
    """A program's first row, its tile's first token, and whether it has any rows in the segment."""
    segment: tl.constexpr = tiling.segments[index]
    tile, block = program // tiling.programs_per_tile, program % tiling.programs_per_tile - segment.first_program
    first_token, first_row = tile * segment.tokens_per_tile, block * segment.rows
    has_tokens = first_token + first_row // segment.rows_per_token < sizes.tokens
    return first_row, first_token, (block >= 0) & (block < segment.programs) & has_tokens


@triton.jit
def split_token(token: "tl.tensor", sizes: "Sizes", tiling: tl.constexpr) -> "tuple[tl.tensor, tl.tensor]":
    batch, sequence = tl.full(token.shape, 0, tl.int32), token
    if tiling.has_batch:
        batch, sequence = token // sizes.sequence, token % sizes.sequence
    return batch, sequence


@triton.jit
def page_and_row(slot: "tl.tensor", is_live: "tl.tensor", sizes: "Sizes") -> "tuple[tl.tensor, tl.tensor]":
    place = tl.where(is_live, slot, 0).to(tl.int32)
    return place // sizes.page_size, place % sizes.page_size


@triton.jit
def load_pairs(
    heads: "tl.tensor",
    operand: "Strided",
    mask: "tl.tensor",
    interleaved: tl.constexpr,
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    """The two members of each rotating pair, in fp32."""
    if interleaved:
        channel = tl.arange(0, 2 * segment.pair_block)[None, :]
        pointers = channel_pointers(heads, operand, segment.rotary_offset + channel, tiling)
        values = load_floats(pointers, mask & (channel < 2 * segment.pairs), operand, segment)
        x, y = tl.split(tl.reshape(values, (values.shape[0], segment.pair_block, 2)))
    else:
        pair = tl.arange(0, segment.pair_block)[None, :]
        first, mask = segment.rotary_offset + pair, mask & (pair < segment.pairs)
        x = load_floats(channel_pointers(heads, operand, first, tiling), mask, operand, segment)
        y = load_floats(channel_pointers(heads, operand, first + segment.pairs, tiling), mask, operand, segment)
    return x, y


@triton.jit
def load_run(
    sources: "tuple[tl.tensor, ...]",
    channels: "tl.tensor",
    first: tl.constexpr,
    stop: tl.constexpr,
    operands: "Operands",
    segment: tl.constexpr,
    tiling: tl.constexpr,
) -> "tl.tensor":
    """`channels` start at `first` or later, and those from `stop` on are 0.

    `sources` holds the pointers to the heads of the front and of the source, and the rows that exist.
    """
    front, source, exists = sources
    mask = exists & (channels < stop)
    if stop <= segment.front_width:
        values = tl.load(channel_pointers(front, operands.front, channels, tiling), mask, other=0)
    elif first >= segment.front_width:
        values = tl.load(channel_pointers(source, operands.source, channels, tiling), mask, other=0)
    else:
        in_front = channels < segment.front_width
        values = tl.load(channel_pointers(front, operands.front, channels, tiling), mask & in_front, other=0)
        values = tl.load(channel_pointers(source, operands.source, channels, tiling), mask & ~in_front, other=values)
    return values


@triton.jit
def either(first: "tl.tensor", second: "tl.tensor") -> "tl.tensor":
    """Reduces with no instruction, where any of the elements will do."""
    return first
