"""Thins a product of parameters to a cover, so that a plain run stays quick. `--full` runs whole products."""

import collections
import itertools

import pytest

# The first three differ from another target only in how they launch or index. The others take ten times as long.
_COSTLY_TARGETS = ("cuda-python", "torch-deferred", "torch-modelled", "ascend-modelled", "triton-interpreted")


def only_in_full(values, but):
    """Parameters for a costly test, of which a plain run takes just those in `but`."""
    return [it if it in but else pytest.param(it, marks=pytest.mark.full) for it in values]


def widths_in_turn(kinds, request):
    """Each kind of job keeps its widest tiling, and the narrower ones take turns. `--full` keeps all."""
    if request.config.getoption("--full"):
        return kinds
    return [[widest, *rest[turn % max(len(rest), 1) :][:1]] for turn, (widest, *rest) in enumerate(kinds)]


def thinned(items):
    """On each target, a test keeps every pair of values of any two `parametrize` marks.

    A slow test, or one on a costly target, keeps every value.
    """
    items = [item for item in items if not item.get_closest_marker("full")]
    products = collections.defaultdict(list)
    for item in items:
        target = getattr(item, "callspec", None) and item.callspec.params.get("target")
        products[item.nodeid.partition("[")[0], target].append(item)
    kept = set()
    for (_, target), cases in products.items():
        # Each target starts at another case, so that between them they run more of the product.
        start = sum(map(ord, target or "")) % len(cases)
        is_costly = target in _COSTLY_TARGETS or cases[0].get_closest_marker("slow")
        kept.update(_cover(cases[start:] + cases[:start], strength=1 if is_costly else 2))
    return [item for item in items if item in kept]


def _cover(cases, strength):
    """Greedy: takes the case with the most combinations that are still missing."""
    choices = {case: _choices(case) for case in cases}
    if len(choices[cases[0]]) <= strength:
        return cases
    combinations = {case: set(itertools.combinations(choices[case], strength)) for case in cases}
    missing, cover = set().union(*combinations.values()), []
    while missing:
        cover.append(max(cases, key=lambda case: len(combinations[case] & missing)))
        missing -= combinations[cover[-1]]
    return cover


def _choices(item):
    """For each mark, its names and which of its values the case has."""
    marks = (mark.args[0] for mark in item.iter_markers("parametrize"))
    names = (tuple(it.replace(",", " ").split()) if isinstance(it, str) else tuple(it) for it in marks)
    return [(group, tuple(id(item.callspec.params[name]) for name in group)) for group in names]
