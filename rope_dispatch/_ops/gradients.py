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
_IS_AXIAL, _FROZEN = TableGroup._fields.index("is_axial"), NormGroup._fields.index("frozen_weight")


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
    groups: list[Any] = [tuple(None if place == _IS_AXIAL else field for place, field in enumerate(options.table))]
    for name, norm in (("q", options.q_norm), ("k", options.k_norm)):
        frozen = f"{name}_weight" not in learned or None, f"{name}_bias" not in learned or None
        groups.append(None if norm is None else (*tuple(norm)[:_FROZEN], *frozen))
    return groups
