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


class Computed:
    """Stands for the cos or the sin of a table without rows."""

    def __init__(self, frequencies, rows, amplitude):
        self.frequencies, self.amplitude, self.shape = frequencies, amplitude, (rows, len(frequencies))


def is_bad(positions, cos):
    bad = ~np.isfinite(positions) if positions.dtype.kind == "f" else (positions < -1) | (positions >= cos.shape[0])
    return bad.any(2) if positions.ndim == 3 else bad


class Norm(NamedTuple):
    """`weight` includes its offset. It and `bias` broadcast to [head, channel]."""

    weight: np.ndarray
    bias: np.ndarray | None
    eps: float
    centered: bool
    across_heads: bool
    after_rotation: bool

    def mean(self, x):
        return (
            x.sum((2, 3), keepdims=True) / max(1, np.prod(x.shape[2:])) if self.across_heads else x.mean(3)[..., None]
        )

    def standardized(self, x):
        """x at unit variance, its divisor, and how much an error in its mean is magnified."""
        mean = self.mean(x) if self.centered else 0
        std = np.sqrt(self.mean((x - mean) ** 2) + self.eps)
        return (x - mean) / std, std, 1 + abs(mean) / std


def normalize(x, norm):
    """Where terms may cancel, a value's length is its head's largest."""
    unit, _, magnification = norm.standardized(x)
    values = unit * norm.weight + (0 if norm.bias is None else norm.bias)
    if norm.bias is None and not norm.centered and not norm.after_rotation:
        return Exact(values, abs(values))
    return Exact(values, abs(values).max(-1, keepdims=True) * magnification + np.zeros_like(values))


def norm_gradients(gradient, x, norm):
    """Those of x, the weight and the bias, from the `Exact` one of the result. A sum's length is that of its terms.

    The last two are [1, 1, head, channel].
    """
    unit, std, magnification = norm.standardized(x.values)
    scaled, sizes = gradient.values * norm.weight, np.maximum(gradient.lengths, abs(gradient.values))
    of_x = (scaled - norm.centered * norm.mean(scaled) - unit * norm.mean(scaled * unit)) / std
    unit_sizes = np.maximum(abs(unit), x.lengths / std) + norm.centered * magnification
    terms = sizes * abs(norm.weight)
    lengths = (terms + norm.centered * norm.mean(terms) + unit_sizes * norm.mean(terms * unit_sizes)) / std
    of_weight = (it.sum((0, 1), keepdims=True) for it in (gradient.values * unit, sizes * unit_sizes))
    of_bias = (it.sum((0, 1), keepdims=True) for it in (gradient.values, sizes))
    return Exact(of_x, lengths), Exact(*of_weight), Exact(*of_bias)


# Mantissa bits, the exponent of the smallest normal number, and the largest number.
MINIFLOATS = {
    "float8_e4m3fn": (3, -6, 448.0),
    "float8_e4m3fnuz": (3, -7, 240.0),
    "float8_e5m2": (2, -14, 57344.0),
    "float4_e2m1fn_x2": (1, 0, 6.0),
}
FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def nearest_code(values, name, to_whole=np.rint):
    """Its value, with ties to even; saturating. NaN is kept in fp8, and else is 0.

    With `np.floor` or `np.ceil` it is the nearest on that side.
    """
    if name == "int8":
        return to_whole(np.clip(np.nan_to_num(values), -128, 127))
    mantissa_bits, smallest_exponent, largest = MINIFLOATS[name]
    values = np.clip(values if name.startswith("float8") else np.nan_to_num(values), -largest, largest)
    step = 2.0 ** (np.maximum(np.frexp(values)[1] - 1, smallest_exponent) - mantissa_bits)
    return to_whole(values / step) * step


def group_scales(magnitudes, groups, code_name, scales_name, min_scale, power_of_two, global_scale):
    """The stored scales, [..., group], of [..., channel]. The steps are in fp32."""
    by_group = np.nan_to_num(magnitudes.astype(np.float32)).reshape(
        *magnitudes.shape[:-1], groups, magnitudes.shape[-1] // groups
    )
    largest = 127 if code_name == "int8" else MINIFLOATS[code_name][2]
    scales = np.maximum(by_group.max(-1) / np.float32(largest), np.float32(min_scale))
    if power_of_two or scales_name == "float8_e8m0fnu":
        fractions, exponents = np.frexp(scales)
        scales = np.ldexp(np.float32(1), exponents - (fractions == 0.5))
    return nearest_code(scales / np.float32(global_scale), scales_name) if scales_name == "float8_e4m3fn" else scales


# A shift may take either code beside a value in these.
DITHERED_CODES = {"int8", "float8_e4m3fn", "float8_e4m3fnuz"}
# The largest code and half a step.
CODE_LIMITS = {"int8": 127.5, "float8_e4m3fn": 464, "float8_e4m3fnuz": 248, "float8_e5m2": 61440, "float4_e2m1fn_x2": 7}


def shifted_scales(magnitudes, earlier, groups, code_name, scales_name, min_scale, power_of_two, global_scale):
    """As `group_scales`, for keys that had the `earlier` scales."""
    amax = np.nan_to_num(magnitudes).reshape(*magnitudes.shape[:-1], groups, magnitudes.shape[-1] // groups).max(-1)
    power_of_two |= code_name not in DITHERED_CODES
    larger = group_scales(amax, groups, code_name, scales_name, min_scale, power_of_two, global_scale)
    return np.where(amax <= abs(earlier * global_scale) * CODE_LIMITS[code_name], earlier, larger)


def rotate(x, cos, sin, positions, style, offset=0, inverse=False, axes=None):
    """`x` is an array or an `Exact`. cos and sin are [position, pair], [position, head, pair] or `Computed`."""
    result = Exact(x.values.copy(), x.lengths.copy()) if isinstance(x, Exact) else copied(x)
    x = result.values
    j = np.arange(cos.shape[-1])
    half, adjacent = (offset + j, offset + j + len(j)), (offset + 2 * j, offset + 2 * j + 1)
    source = half if style == "half" else adjacent
    target = adjacent if style == "interleaved" else half
    bad = is_bad(positions, cos)
    rows = positions[..., list(axes)] if positions.ndim == 3 else positions[..., None]
    rows = np.where(bad[..., None] | ((rows == -1) & (rows.dtype.kind != "f")), 0, rows)
    if isinstance(cos, Computed):
        turns = cos.amplitude * np.exp(1j * rows * cos.frequencies)[:, :, None]
    else:
        turns = (
            (cos + 1j * sin).reshape(len(cos), np.prod(cos.shape[1:-1], dtype=int), len(j))[rows, :, j].swapaxes(2, 3)
        )
    turns[bad] = complex(np.nan, np.nan)
    if inverse:
        source, target, turns = target, source, turns.conj()

    pairs = (x[..., source[0]] + 1j * x[..., source[1]]) * turns
    inherited = np.maximum(result.lengths[..., source[0]], result.lengths[..., source[1]]) * abs(turns)
    result.values[..., target[0]], result.values[..., target[1]] = pairs.real, pairs.imag
    result.lengths[..., target[0]] = result.lengths[..., target[1]] = np.maximum(abs(pairs), inherited)
    return result


def hadamard(x, size):
    """Of an `Exact`. A value's length is that of its run."""
    if not size:
        return x
    matrix = np.array([[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)])
    values, lengths = (part.reshape(*part.shape[:-1], part.shape[-1] // size, size) for part in x)
    with np.errstate(invalid="ignore", over="ignore"):
        lengths = np.maximum(np.linalg.norm(values, axis=-1), lengths.max(-1))
        return Exact((values @ matrix / np.sqrt(size)).reshape(x.values.shape), lengths.repeat(size, axis=-1))


def times(x, factors):
    """`x` is an `Exact`, and `factors` are [batch, sequence]."""
    factors = factors[..., None, None]
    return Exact(x.values * factors, np.maximum(x.lengths, abs(x.values)) * abs(factors))


def shift(x, cos, sin, shifts, style, offset):
    """Keys that were rotated with this style, turned further by each signed shift. A bad one gives NaN."""
    style, distances = "interleaved" if style == "interleaved" else "half", abs(shifts.clip(-(2**40), 2**40))
    if isinstance(cos, Computed):
        cos = sin = Computed(cos.frequencies, cos.shape[0], 1.0)
    else:
        cos, sin = cos / cos[0, 0], sin / cos[0, 0]
    forward, backward = (rotate(x, cos, sin, distances, style, offset, inverse) for inverse in (False, True))
    return Exact(np.where(shifts[..., None, None] < 0, backward.values, forward.values), forward.lengths)


def read(cache, slots):
    """From an `Exact` of [page, row, head, channel]. A negative slot gives zeros, and one past the cache NaN."""
    rows = [part.reshape(-1, *part.shape[2:]) for part in cache]
    values, lengths = (part[slots.clip(0, len(part) - 1)] for part in rows)
    values[slots < 0], values[slots >= len(rows[0])] = 0, np.nan
    lengths[(slots < 0) | (slots >= len(rows[0]))] = 0
    return Exact(values, lengths)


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
