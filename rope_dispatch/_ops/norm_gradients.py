"""The backward pass of a norm and a rotation.

Each group of tokens writes a row of partial sums for the parameters' gradients, and one more launch adds the rows up.
So no kernel needs an atomic, and every run adds in the same order.
"""

from __future__ import annotations  # torch 2.9 cannot compile a `|` in the signature of an inner function

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..backends._torch.devices import has_values
from ..backends.base import Outputs
from ..backends.job import Norm, NormGradient, Operand, Segment
from .call import OWN_ANGLES, Call, Checked, Op
from .common import check_offset, q_and_k, rotation_of, whole_heads
from .norms import check_norms
from .tokens import TokenGrid

_Maker = Callable[[], Tensor] | None


def _validate(call: Call) -> Checked:
    """From q and k, and the gradients of their normed and rotated results, to their own gradients. k may be None.

    The gradients of q's weight and bias and of k's follow. Then come the partial sums, which are no result.
    """
    (q, k, q_gradient, k_gradient), options = call.activations, call.options
    grid = TokenGrid("q", q, options.layout)
    inputs, gradients = q_and_k(grid, q, k), q_and_k(grid, q_gradient, k_gradient)
    rotation, others = rotation_of(grid, call, call.positions is not OWN_ANGLES, inputs)
    offset, norms = check_offset(options.rotary_offset, rotation, inputs), check_norms(options, inputs, inputs)
    factor = None if options.q_factor is None else grid.factor(options.q_factor)
    groups: dict[str, int] = {}
    makers: list[_Maker] = [None] * 6
    for at, (name, operand) in enumerate(inputs.items()):
        if name not in norms or name not in gradients or gradients[name].tensor.shape != operand.tensor.shape:
            raise ValueError(f"{name} needs a norm, and a gradient of its own shape {list(operand.tensor.shape)}")
        # A fake kernel that counted the tokens would make the compiler guard on them.
        groups[name] = _group_count(name, inputs, norms) if has_values(q) else 0
        makers[2 * at], makers[2 * at + 1], makers[4 + at] = _makers(operand, norms[name], groups[name])

    def allocate(q: Tensor, k: Tensor | None, *_: Tensor | None) -> Outputs:
        return torch.empty_like(q), None if k is None else torch.empty_like(k), *[make and make() for make in makers]

    def segments(*outputs: Tensor) -> list[Segment]:
        made = [whole_heads(gradients[name], outputs[at], offset, norms[name]) for at, name in enumerate(inputs)]
        for at, name in enumerate(inputs):
            of_weight, of_bias, partial_sums = outputs[2 + 2 * at], outputs[3 + 2 * at], outputs[6 + at]
            made[at].norm_gradient = NormGradient(inputs[name], groups[name], of_weight, of_bias, partial_sums)
        made[0].factor = factor
        return made

    operands = inputs | {f"{name}_gradient": operand for name, operand in gradients.items()}
    others = others | {"q_factor": options.q_factor}
    return Checked(grid, operands, rotation, offset, others, [], allocate, segments, norms)


def _makers(operand: Operand, norm: Norm, groups: int) -> tuple[_Maker, _Maker, _Maker]:
    """Of the weight's gradient, the bias's and the partial sums. They hold none of the caller's tensors."""
    if (count := sum(parameter is not None for parameter in norm.learned)) == 0:
        return None, None, None
    # With no group, nothing is launched.
    new = functools.partial(torch.empty if groups else torch.zeros, device=operand.tensor.device)
    of_weight, of_bias = (
        None if parameter is None else functools.partial(new, parameter.shape, dtype=parameter.dtype)
        for parameter in norm.learned
    )
    columns = count * norm.summed_rows(operand.size(2), operand.width) * operand.width
    return of_weight, of_bias, functools.partial(new, (groups, columns), dtype=torch.float32)


def _group_count(name: str, inputs: dict[str, Operand], norms: dict[str, Norm]) -> int:
    """Enough groups to fill a GPU, and large ones, so that their rows cost little."""
    operand, norm = inputs[name], norms[name]
    tokens, heads = operand.token_count, operand.size(2)
    if heads == 0:
        return 0
    if norm.parameters and norm.summed_rows(heads, operand.width) > 1:  # a row is as large as a token
        # A block takes 2048 channels at a time, unless they share a norm, so wider tokens need more blocks.
        is_wide = any(own.size(2) * own.width > 2048 and not norms[key].across_heads for key, own in inputs.items())
        tokens_per_group = min(64, max(4, -(-tokens // (1024 if is_wide else 256))))
    else:
        tokens_per_group = max(1, min(256, max(16, tokens * heads // 1024)) // heads)
    return -(-tokens // tokens_per_group)


NORM_GRADIENTS = Op(
    "norm_gradients",
    ("q", "k", "q_gradient", "k_gradient"),
    _validate,
    (("q",), ("k",), ("q",), ("q",), ("k",), ("k",)),
)
