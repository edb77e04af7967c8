"""What the ops mean, in float64 NumPy. It shares no code with the package.

Activations are [batch, sequence, head, channel] and indices are [batch, sequence], or [batch,
sequence, axis] for M-RoPE. Each result is an `Exact`: the values, and the length of the pair that each
belongs to (0 where one is copied).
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
    bad = (positions < -1) | (positions >= len(cos))
    return bad.any(2) if positions.ndim == 3 else bad


def normalize(x, weight, eps, weight_offset):
    values = x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * (weight + weight_offset)
    return Exact(values, abs(values))


def norm_gradients(gradient, x, weight, eps, weight_offset):
    """Those of x and the weight, from the `Exact` one of the result. A sum's length is that of its terms."""
    width, rms = x.shape[-1], np.sqrt((x * x).mean(-1, keepdims=True) + eps)
    scaled, sizes = gradient.values * (weight + weight_offset), np.maximum(gradient.lengths, abs(gradient.values))
    of_x = scaled / rms - x * (scaled * x).sum(-1, keepdims=True) / (width * rms**3)
    terms = sizes * abs(weight + weight_offset)
    lengths = terms / rms + abs(x) * (terms * abs(x)).sum(-1, keepdims=True) / (width * rms**3)
    of_weight = (it.sum((0, 1, 2), keepdims=True) for it in (gradient.values * x / rms, sizes * abs(x) / rms))
    return Exact(of_x, lengths), Exact(*of_weight)


# Mantissa bits, the exponent of the smallest normal number, and the largest number.
FP8 = {"e4m3fn": (3, -6, 448.0), "e4m3fnuz": (3, -7, 240.0), "e5m2": (2, -14, 57344.0)}


def round_to_fp8(values, name):
    """The nearest number, ties to even; saturating, with NaN kept."""
    mantissa_bits, smallest_exponent, largest = FP8[name]
    values = np.clip(values, -largest, largest)
    step = 2.0 ** (np.maximum(np.frexp(values)[1] - 1, smallest_exponent) - mantissa_bits)
    return np.rint(values / step) * step


def rotate(x, cos, sin, positions, style, offset=0, inverse=False, axes=None):
    """`x` is an array or an `Exact`."""
    result = Exact(x.values.copy(), x.lengths.copy()) if isinstance(x, Exact) else copied(x)
    x = result.values
    j = np.arange(cos.shape[1])
    half, adjacent = (offset + j, offset + j + len(j)), (offset + 2 * j, offset + 2 * j + 1)
    source = half if style == "half" else adjacent
    target = adjacent if style == "interleaved" else half
    bad = is_bad(positions, cos)
    rows = positions[..., list(axes)] if positions.ndim == 3 else positions[..., None]
    turns = (cos + 1j * sin)[np.where(bad[..., None] | (rows == -1), 0, rows), j]
    turns[bad] = complex(np.nan, np.nan)
    if inverse:
        source, target, turns = target, source, turns.conj()

    pairs = (x[..., source[0]] + 1j * x[..., source[1]]) * turns[:, :, None, :]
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


def mla_gradients(q, k, v, cos, sin, positions, style, axes=None):
    """From those of the outputs."""
    nope = q.shape[-1] - 2 * cos.shape[1]
    k_pe = rotate(k[..., nope:].sum(2, keepdims=True), cos, sin, positions, style, inverse=True, axes=axes)
    return (
        rotate(q, cos, sin, positions, style, nope, inverse=True, axes=axes),
        copied(np.concatenate([k[..., :nope], v], axis=-1)),
        k_pe,
    )


def mla(q, kv, k_pe, cos, sin, positions, style, axes=None):
    nope = q.shape[-1] - 2 * cos.shape[1]
    k = np.concatenate([kv[..., :nope], np.repeat(k_pe, kv.shape[2], axis=2)], axis=-1)
    return (
        rotate(q, cos, sin, positions, style, nope, axes=axes),
        rotate(k, cos, sin, positions, style, nope, axes=axes),
        copied(kv[..., nope:]),
    )
