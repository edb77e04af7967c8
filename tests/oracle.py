"""What the ops mean, in float64 NumPy. It shares no code with the package.

Activations are [batch, sequence, head, channel] and indices are [batch, sequence]. Each result is
an `Exact`: the values, and the length of the pair that each belongs to (0 where one is copied).
"""

from typing import NamedTuple

import numpy as np


class Exact(NamedTuple):
    values: np.ndarray
    lengths: np.ndarray


def copied(values):
    return Exact(values.copy(), np.zeros_like(values))


def build_table(rotary_dim, max_positions, theta=10000.0):
    angles = np.outer(np.arange(max_positions), [theta ** (-2 * j / rotary_dim) for j in range(rotary_dim // 2)])
    return np.cos(angles), np.sin(angles)


def is_bad(positions, cos):
    return (positions < -1) | (positions >= len(cos))


def rotate(x, cos, sin, positions, style, offset=0, inverse=False):
    j = np.arange(cos.shape[1])
    half, adjacent = (offset + j, offset + j + len(j)), (offset + 2 * j, offset + 2 * j + 1)
    source = half if style == "half" else adjacent
    target = adjacent if style == "interleaved" else half
    bad = is_bad(positions, cos)
    turns = (cos + 1j * sin)[np.where(bad | (positions == -1), 0, positions)]
    turns[bad] = complex(np.nan, np.nan)
    if inverse:
        source, target, turns = target, source, turns.conj()

    pairs = (x[..., source[0]] + 1j * x[..., source[1]]) * turns[:, :, None, :]
    result = copied(x)
    result.values[..., target[0]], result.values[..., target[1]] = pairs.real, pairs.imag
    result.lengths[..., target[0]] = result.lengths[..., target[1]] = abs(pairs)
    return result


def store(cache, new, slots, skip):
    """`cache` is [page, row, head, channel]; `new` is an `Exact`."""
    result = copied(cache)
    pages, page_size = cache.shape[:2]
    for token in np.ndindex(slots.shape):
        if 0 <= slots[token] < pages * page_size and not skip[token]:
            place = divmod(slots[token], page_size)
            result.values[place], result.lengths[place] = new.values[token], new.lengths[token]
    return result


def mla_gradients(q, k, v, cos, sin, positions, style):
    """From those of the outputs."""
    nope = q.shape[-1] - 2 * cos.shape[1]
    k_pe = rotate(k[..., nope:].sum(2, keepdims=True), cos, sin, positions, style, inverse=True)
    return (
        rotate(q, cos, sin, positions, style, nope, inverse=True),
        copied(np.concatenate([k[..., :nope], v], axis=-1)),
        k_pe,
    )


def mla(q, kv, k_pe, cos, sin, positions, style):
    nope = q.shape[-1] - 2 * cos.shape[1]
    k = np.concatenate([kv[..., :nope], np.repeat(k_pe, kv.shape[2], axis=2)], axis=-1)
    return (
        rotate(q, cos, sin, positions, style, nope),
        rotate(k, cos, sin, positions, style, nope),
        copied(kv[..., nope:]),
    )
