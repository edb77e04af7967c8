"""Keeps a write that autograd cannot record, to a leaf or a chunk, from giving a wrong gradient.

Autograd notices a write by a version that all views of a tensor share. Once that moves, it refuses every chunk of the
tensor, even those that were not written. So the version moves only where that harms nothing, and hooks do the rest.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..._base.tracing import is_traced
from ...backends._torch.devices import has_values, is_capturing
from ...backends._torch.internals import base_of, is_unwritable_view, saved_results

Gradients = tuple[Tensor | None, ...]
Check = Callable[[Tensor | None], Tensor | None]

_BYPASSED = (
    "a chunk or view has been modified by an inplace operation of rope_dispatch.compat, which autograd cannot record "
    "for it, and a gradient reaches its old values by another way; use only the tensor that the call returns, "
    "or pass a clone"
)


def needs_new_version(x: Tensor) -> bool:
    """Whether a hidden write to x should move the version counter that x shares with the other views of its base.

    It should if the base has no other chunk for autograd to refuse, or if only the counter can stop a wrong gradient.
    """
    base = base_of(x)
    if base is None or base.numel() == x.numel() or _saved_its_result(base):
        return True
    return base.is_leaf and not is_unwritable_view(x) and not is_traced()


def refuse_bypassing_gradients(x: Tensor, successor: Tensor) -> None:
    """Makes the backward pass raise if a gradient reaches x other than through `successor`, one op's result from x."""
    if (base := base_of(x)) is None:
        return
    for step, node in enumerate(_way_to(base, successor.grad_fn)):
        parent, place = node.next_functions[0]
        if parent.next_functions:
            _guard_result(parent, place, _check_of(node, is_all_written=step == 0))
        elif step > 0 and not is_traced() and not needs_new_version(x):
            _guard_leaf(parent, node)


def _way_to(base: Tensor, node: Any) -> Iterator[Any]:
    """The nodes that hand the gradient on, one view at a time, to the op that made the base, or to a leaf."""
    while node is not None and (parent := node.next_functions[0][0]) is not None:
        yield node
        if parent is base.grad_fn or isinstance(parent, BackwardCFunction) or not parent.next_functions:
            return
        node = parent


def _guard_result(parent: Any, place: int, check: Check) -> None:
    def check_one(gradients: Gradients) -> Gradients:
        return *gradients[:place], check(gradients[place]), *gradients[place + 1 :]

    parent.register_prehook(check_one)


def _guard_leaf(accumulator: Any, node: Any) -> None:
    """A leaf outlives its graphs, so its hook goes with `node`, or when the next step cuts the leaf again."""
    if (remove_earlier := accumulator.metadata.get(__name__)) is not None:
        remove_earlier()
    hook = accumulator.variable.register_hook(_check_of(node, is_all_written=False))
    node.metadata[__name__] = proxy = set[None]()  # dies with the node, which cannot have weak references
    accumulator.metadata[__name__] = weakref.finalize(proxy, hook.remove)


def _check_of(node: Any, is_all_written: bool) -> Check:
    """A hook for the whole gradient of `node`'s input, which refuses what other ops add to `node`'s own part of it.

    Such an op may have saved the old values, or have mistaken the new ones for them.
    """
    handed_on: list[Tensor | None] = []

    def check(total: Tensor | None) -> Tensor | None:
        own = handed_on.pop() if handed_on else None
        if total is None or total is own:
            return total
        if own is None or is_all_written:
            raise RuntimeError(_BYPASSED)
        # The other op may have read only another slice.
        is_bypassed = (own != 0) & ((total - own).abs() > 0)
        if is_traced() or not has_values(total) or is_capturing(total.device):  # a graph cannot raise
            return total.masked_fill(is_bypassed, torch.nan)
        if is_bypassed.any():
            raise RuntimeError(_BYPASSED)
        return total

    node.register_hook(lambda of_inputs, _: handed_on.append(of_inputs[0]))
    return check


def _saved_its_result(base: Tensor) -> bool:
    """Whether the op that made the base saved it for the backward pass, as tanh does."""
    saved = saved_results(base.grad_fn)
    return any(isinstance(tensor, Tensor) and tensor.untyped_storage() is base.untyped_storage() for tensor in saved)
