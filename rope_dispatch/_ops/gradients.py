"""What eager autograd and the registered ops share: which inputs get a gradient, and what a backward pass reads."""

from typing import Any

from .._base.options import NormGroup, Options, TableGroup
from .call import Call

NORMED = "q", "k"  # the activations of a differentiable op that may have a norm
# The norms' parameters by their flat names: the place of each one's group in `Options`, and its place in the group.
PARAMETERS = {
    f"{name}_{field}": (Options._fields.index(f"{name}_norm"), NormGroup._fields.index(field))
    for name in NORMED
    for field in ("weight", "bias")
}
_IS_AXIAL, _IS_FROZEN = TableGroup._fields.index("is_axial"), NormGroup._fields.index("is_frozen")


def learned_names(call: Call) -> list[str]:
    """The activations and the norms' parameters that require grad."""
    inputs = {name: call.activations[place] for place, name in enumerate(call.op.activations)}
    for name, (group, field) in PARAMETERS.items():
        norm: Any = call.options[group]
        inputs[name] = None if norm is None else norm[field]
    return [name for name, tensor in inputs.items() if tensor is not None and tensor.requires_grad]


def constant_results(call: Call, learned: list[str]) -> list[int]:
    """The places of the results that exist, and that depend on nothing that is learned."""
    op = call.op
    return [
        place
        for place, inputs in enumerate(op.results)
        if call.activations[op.activations.index(inputs[0])] is not None and not any(name in learned for name in inputs)
    ]


def backward_groups(options: Options, learned: list[str]) -> list[Any]:
    """The fields of the table, of q's norm and of k's, as the backward pass takes them."""
    assert options.table is not None
    # Saved positions may come back as a copy that is not expanded, which an axial table would refuse.
    groups: list[Any] = [_with(options.table, _IS_AXIAL, None)]
    for name, norm in (("q", options.q_norm), ("k", options.k_norm)):
        is_frozen = f"{name}_weight" not in learned and f"{name}_bias" not in learned
        groups.append(None if norm is None else _with(norm, _IS_FROZEN, is_frozen or None))
    return groups


def _with(group: tuple[Any, ...], field: int, value: object) -> tuple[Any, ...]:
    """`_replace`, in a form that torch.compile traces."""
    return tuple(value if place == field else member for place, member in enumerate(group))
