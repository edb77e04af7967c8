"""Holds `gather` and `move_tokens` to the oracle, as `harness.py` does the other ops."""

import numpy as np
import torch

import rope_dispatch as rd

from . import oracle
from .harness import (
    Snapshot,
    as_array,
    bits,
    forget_faults,
    hadamard_of,
    index_array,
    others_forbidden,
    parts_of,
    planes,
    rotated,
)

# Decoding rounds once, and so does the division by a table's amplitude.
MORE_ULPS = 2


def rotated_name(parts):
    return "k" if "k" in parts else "k_pe"


def check_gather(target, cache, slots, dtype=None, table=None, positions=None, rotary_offset=0):
    """For slots of [T] or [B, S]. It runs twice, since a backend may replay the second call."""
    parts, layout = parts_of(cache), "thd" if slots.ndim == 1 else "bshd"
    places = np.atleast_2d(slots.cpu().long().numpy())
    before = Snapshot(cache, slots, table, positions)
    with rd.use_backend(target.name), others_forbidden(target.name):
        options = {"dtype": dtype, "table": table, "positions": positions, "rotary_offset": rotary_offset}
        first = cache.gather(slots, **options)
        forget_faults()
        outputs = cache.gather(slots, **options)
    before.assert_unchanged()
    assert (outputs[1] is None) == (len(parts) == 1)
    for (name, part), output, earlier in zip(parts.items(), outputs, first, strict=False):
        exact, own_table = oracle.read(part.decoded(), places), table if name == rotated_name(parts) else None
        exact = rotated(exact, own_table, positions, table and table.style, rotary_offset, layout=layout)
        exact = oracle.hadamard(exact, hadamard_of(own_table))
        exact.values[places < 0], exact.lengths[places < 0] = 0, 0
        assert output.dtype == (dtype or (part.tensor.dtype if part.tensor.element_size() > 1 else torch.bfloat16))
        assert output.shape[: slots.ndim] == slots.shape
        assert torch.equal(bits(output), bits(earlier))
        letters = layout if "h" in part.letters else layout.replace("h", "")
        if hadamard_of(own_table):  # it may spread a bad position's NaN over the head
            exact.values[np.isnan(exact.values).any((2, 3), keepdims=True) & np.isnan(as_array(output, letters))] = (
                np.nan
            )
        target.assert_accurate(output, letters, exact, part.tensor, table=own_table, more_ulps=MORE_ULPS)
    return outputs


def check_move(target, caches, source, destination=None, table=None, shift=None, rotary_offset=0):
    layers = [parts_of(cache) for cache in (caches if isinstance(caches, list) else [caches])]
    old = [{name: (part.arrays(), part.decoded()) for name, part in parts.items()} for parts in layers]
    sources = source.cpu().long().numpy()[None]
    destinations = sources if destination is None else destination.cpu().long().numpy()[None]
    slot_count = np.prod(next(iter(old[0].values()))[1].values.shape[:2])
    skip = (sources < 0) | (sources >= slot_count)
    if table is not None:
        shifts = index_array(shift, sources) if isinstance(shift, torch.Tensor) else np.full(sources.shape, shift)
        skip |= (shifts <= -table.max_positions) | (shifts >= table.max_positions)
    before = Snapshot(*(caches if isinstance(caches, list) else [caches]), source, destination, table, shift)

    with others_forbidden(target.name):
        options = {"table": table, "shift": shift, "rotary_offset": rotary_offset, "backend": target.name}
        assert rd.move_tokens(caches, source, destination, **options) is None

    for parts, saved in zip(layers, old, strict=True):
        for name, part in parts.items():
            arrays, decoded = saved[name]
            if table is not None and name == rotated_name(parts):
                keys = oracle.hadamard(oracle.read(decoded, sources), table.hadamard)
                new = oracle.shift(keys, *planes(table), shifts, table.style, rotary_offset)
                new = oracle.hadamard(new, table.hadamard)
                target.assert_stored(
                    part, arrays, new, destinations, skip, part.tensor, None, table, MORE_ULPS, sources
                )
                continue
            for got, array in zip(part.arrays(), arrays, strict=True):
                moved = oracle.store(array, oracle.read(oracle.copied(array), sources), destinations, skip)
                np.testing.assert_array_equal(got, moved.values)
    before.assert_unchanged(but=[it for parts in layers for part in parts.values() for it in part.tensors()])
