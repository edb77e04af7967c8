"""The calls with a gradient: those of flash-attn, Megatron and Liger."""

import itertools

import numpy as np
import torch

from ..support import oracle
from .cases import BF16, HEAD, ROPE, Case, Dense, joined, planes, rotated, values
from .helpers import cos_sin_cache

NOPE, V_WIDTH = 128, 32


def _orthogonal(arguments, names, as_heads, turn, inplace):
    """A call that turns each named tensor. `turn` takes its place among them, its values, and whether to turn back."""
    sources = [arguments[name] for name in names]
    exacts = [turn(place, as_heads(it), False) for place, it in enumerate(sources)]

    def outcomes(result):
        results = [result] if len(names) == 1 else result
        assert [(it.shape, it.dtype) for it in results] == [(it.shape, it.dtype) for it in sources]
        written = list(map(Dense, sources, exacts)) if inplace else []
        return [*map(Dense, results, exacts), *written]

    def gradients(*of_results):
        return [turn(place, as_heads(it), True) for place, it in enumerate(of_results)]

    return Case(arguments, outcomes, learned=names, gradients=gradients)


def _offsets(target, tokens, offsets):
    """For two sequences: the argument, and each token's position."""
    firsts = offsets if isinstance(offsets, list) else [offsets] * 2
    positions = [first + place for first in firsts for place in range(tokens // 2)]
    return target.tensor(offsets, torch.int32) if isinstance(offsets, list) else offsets, positions


def apply_rotary_emb(target, tokens, offsets=0, packed=False, interleaved=False, inplace=False):
    x, table = (
        target.guarded([*([tokens] if packed else [2, tokens // 2]), 3, HEAD], BF16),
        cos_sin_cache(target, 64, BF16),
    )
    offsets, positions = _offsets(target, tokens, offsets)
    arguments = dict(zip(("cos", "sin"), (it.contiguous() for it in table.chunk(2, 1)), strict=True))
    arguments |= {"x": x, "interleaved": interleaved, "inplace": inplace, "seqlen_offsets": offsets}
    if packed:
        arguments |= {"cu_seqlens": target.tensor([0, tokens // 2, tokens], torch.int32), "max_seqlen": tokens // 2}

    def turn(_, heads, inverse):
        return rotated(heads, table, positions, not interleaved, 0, inverse)

    return _orthogonal(arguments, ("x",), lambda it: values(it, HEAD, x.ndim - 2), turn, inplace)


def apply_rotary_emb_torch(target, tokens, packed=False, by_batch=False, interleaved=False, table_dtype=BF16):
    x, table = target.guarded([*([tokens] if packed else [2, tokens // 2]), 3, HEAD], BF16), cos_sin_cache(target, 64)
    table, positions = table.to(table_dtype), target.positions(*x.shape[0 if packed or by_batch else 1 : -2])
    cos, sin = table[positions].chunk(2, -1)

    def turn(heads, inverse):
        each = positions.expand(x.shape[:-2])
        return rotated(values(heads, HEAD, x.ndim - 2), table, each, not interleaved, 0, inverse)

    def outcomes(result):
        assert (result.shape, result.dtype) == (x.shape, table_dtype)
        return [Dense(result, turn(x, False))]

    arguments = {"x": x, "cos": cos, "sin": sin, "interleaved": interleaved}
    return Case(arguments, outcomes, learned=("x",), gradients=lambda incoming: [turn(incoming, True)])


def _turn_runs(heads, runs, positions, interleaved, inverse):
    """Each run is a count of heads and their table. The heads after them stay as they are."""
    *parts, rest = np.split(heads, np.cumsum([count for count, _ in runs]), axis=2)
    turned = [rotated(it, run[1], positions, not interleaved, 0, inverse) for it, run in zip(parts, runs, strict=True)]
    return joined(*turned, oracle.copied(rest), axis=2)


def packed_projection(target, tokens, name, heads, offsets=0, interleaved=False, own_k=False, **options):
    """`name` is "qkv" or "kv", and `heads` are its dimensions between the tokens and the channels."""
    table = cos_sin_cache(target, 64, BF16)
    offsets, positions = _offsets(target, tokens, offsets)
    arguments = {name: target.guarded([2, tokens // 2, *heads, HEAD], BF16), "seqlen_offsets": offsets}
    tables = {"": table} | ({"_k": table.flip(0)} if own_k else {})
    for suffix, own in tables.items():
        arguments[f"cos{suffix}"], arguments[f"sin{suffix}"] = (it.contiguous() for it in own.chunk(2, 1))
    runs = [(options.get("num_heads_q", 2), table)] * (name == "qkv") + [(2, tables.get("_k", table))]

    def turn(_, heads, inverse):
        return _turn_runs(heads, runs, positions, interleaved, inverse)

    arguments |= options | {"interleaved": interleaved}
    return _orthogonal(arguments, (name,), lambda it: values(it, HEAD, 2), turn, inplace=True)


def rotary_module(target, tokens, offsets=0, separate=False, interleaved=False, scale_base=None, rows=None):
    """The module's own arguments are under "module". Its angles are fp32's, so the positions are small."""
    offset, positions = _offsets(target, tokens, offsets)
    length = rows or max(1, tokens // 2 + offset)
    shapes = {"qkv": [4], "kv": [2, 2]} if separate else {"qkv": [3, 2]}
    arguments = {name: target.guarded([2, tokens // 2, *heads, HEAD], BF16) for name, heads in shapes.items()}
    decay = 1
    if scale_base is not None:
        decay = ((np.arange(0, 64, 2) + 0.4 * 64) / (1.4 * 64)) ** (
            (np.arange(length)[:, None] - length // 2) / scale_base
        )
    of_q, of_k = ([plane * factor for plane in oracle.build_table(64, length, 500.0)] for factor in (decay, 1 / decay))
    runs = [[(4, of_q)], [(2, of_k)]] if separate else [[(2, of_q), (2, of_k)]]

    def turn(place, heads, inverse):
        return _turn_runs(heads, runs[place], positions, interleaved, inverse)

    module = {"dim": 64, "base": 500.0, "interleaved": interleaved, "scale_base": scale_base, "device": target.device}
    arguments |= {"seqlen_offset": offset, "max_seqlen": rows, "module": module}
    return _orthogonal(arguments, tuple(shapes), lambda it: values(it, HEAD, 2), turn, inplace=True)


def liger(target, tokens, width=HEAD, angles=(2,), k_dtype=BF16, **options):
    """`angles` are the dimensions of cos before its sequence, and `width` is its own."""
    sequence, pairs = tokens // 2, options.get("rotary_dim", width) // 2
    q, k = (target.guarded([2, heads, sequence, HEAD], dtype) for heads, dtype in ((4, BF16), (2, k_dtype)))
    table, positions = cos_sin_cache(target, 2 * pairs, BF16), target.positions(*angles, sequence)
    cos, sin = (torch.cat([plane[positions]] * (width // pairs), -1) for plane in table.chunk(2, 1))
    positions = positions.view(angles[0] if angles else 1, 1, sequence).expand(2, 1, sequence)

    def turn(_, heads, inverse):  # each head is its own sequence here
        by_head = positions.expand(2, heads.shape[1] // max(1, 2 * sequence), sequence)
        return rotated(heads, table, by_head.flatten(), True, 0, inverse)

    arguments = {"q": q, "k": k, "cos": cos, "sin": sin} | options
    return _orthogonal(arguments, ("q", "k"), lambda it: values(it, HEAD, 3), turn, inplace=False)


def _megatron_tokens(target, tokens, bounds_name, packed, cp_rank, cp_size):
    """The arguments that place the tokens, the tokens' shape, their positions and the table."""
    table = cos_sin_cache(target, ROPE)
    arguments = dict(zip(("cos", "sin"), (it.repeat(1, 2)[:, None, None] for it in table.chunk(2, 1)), strict=True))
    arguments |= {"emb_dim": ROPE, "cp_rank": cp_rank, "cp_size": cp_size}
    if not packed:
        return arguments, [tokens // 2, 2], np.repeat(range(tokens // 2), 2), table
    lengths = [it * cp_size for it in (tokens, 0, min(tokens, 2))]
    arguments[bounds_name] = target.tensor([0, *itertools.accumulate(lengths)], torch.int32)
    chunks = [np.split(np.arange(it), 2 * cp_size) for it in lengths]
    positions = np.concatenate([*(it[place] for it in chunks for place in (cp_rank, -1 - cp_rank)), [0]])  # and padding
    return arguments, [len(positions)], positions, table


def megatron_q(target, tokens, packed=False, cp_rank=0, cp_size=1):
    arguments, shape, positions, table = _megatron_tokens(target, tokens, "cu_seqlens_q", packed, cp_rank, cp_size)
    arguments |= {"t": target.guarded([*shape, 4, NOPE + ROPE], BF16), "qk_head_dim": NOPE}

    def turn(_, heads, inverse):
        return rotated(heads, table, positions, "interleaved_to_half", NOPE, inverse)

    return _orthogonal(arguments, ("t",), lambda it: values(it, NOPE + ROPE, len(shape)), turn, inplace=True)


def megatron_kv(target, tokens, packed=False, cp_rank=0, cp_size=1):
    arguments, shape, positions, table = _megatron_tokens(target, tokens, "cu_seqlens_kv", packed, cp_rank, cp_size)
    kv, shared = target.guarded([*shape, 4, NOPE + V_WIDTH], BF16), target.guarded([*shape, 1, ROPE], BF16)
    rotation = *planes(table), positions[None].astype(int), "interleaved_to_half"

    def arrays(*tensors):
        no_q = np.zeros((1, len(positions), 0, NOPE + ROPE))
        return no_q, *(values(it, it.shape[-1], len(shape)) for it in tensors)

    exacts = oracle.mla(*arrays(kv, shared), *rotation)[1:]

    def outcomes(result):
        assert [list(it.shape) for it in result] == [[*shape, 4, NOPE + ROPE], [*shape, 4, V_WIDTH]]
        return list(map(Dense, result, exacts))

    arguments |= {"kv": kv, "k_pos_emb": shared, "k_dim": NOPE, "v_dim": V_WIDTH}
    learned = "kv", "k_pos_emb"
    return Case(
        arguments, outcomes, learned=learned, gradients=lambda *it: oracle.mla_gradients(*arrays(*it), *rotation)[1:]
    )
