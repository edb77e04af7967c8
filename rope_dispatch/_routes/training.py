"""Gradients in eager mode. What a call saves, and what gets a gradient, is decided once for each signature."""

from typing import Any

import torch
from torch import Tensor

from .._base.access import check_overwritable
from .._base.options import FIRST_OPTION_BY_TOKEN, Options
from .._ops import run as executor
from .._ops.call import Apply, Call, Checked, Forward
from .._ops.gradients import NORMED, PARAMETERS, backward_groups, constant_results, learned_names
from ..backends._torch.internals import base_of
from ..backends.base import Outputs

_GROUPS = tuple(Options._fields.index(name) for name in ("table", "q_norm", "k_norm"))  # as `backward_groups` has them
_REST = len(_GROUPS)  # the positions, q, k and q's factor follow those groups


def run(call: Call, checked: Checked, apply: Apply) -> Outputs:
    plan = _TrainingPlan(call, checked, apply)
    outputs = plan.run(call.activations, call.positions, call.options, checked)
    executor.remember_route(executor.key_of(call), plan.run)
    return outputs


class _TrainingPlan:
    """Holds no tensor. The launches of both directions have plans of their own."""

    def __init__(self, call: Call, checked: Checked, apply: Apply) -> None:
        op, options = call.op, call.options
        self.op, self.order, self.apply, self.written = op, call.order, apply, checked.written
        self.layout, self.rotary_offset, self.inverse = checked.grid.layout, options.rotary_offset, options.inverse
        learned = learned_names(call)
        self.learned = [name for name in PARAMETERS if name in learned]
        self.learned_places = [PARAMETERS[name] for name in self.learned]
        self.input_names = (*op.activations, *self.learned)
        self.constant_results = constant_results(call, learned)

        # What the backward pass reads: the groups of options, the positions, the activations with a norm, the factor.
        normed = [call.activations[place] if name in checked.norms else None for place, name in enumerate(NORMED)]
        groups: list[Any] = [*backward_groups(options, learned), (call.positions, *normed, options.q_factor)]
        self.saved_places = [
            (group, field)
            for group, values in enumerate(groups)
            for field, value in enumerate(values or ())
            if isinstance(value, Tensor)
        ]
        self.clones_saved = any(groups[group][field].is_inference() for group, field in self.saved_places)
        self.constants = [
            values and [None if isinstance(value, Tensor) else value for value in values] for values in groups
        ]

    def run(
        self, activations: tuple[Any, ...], positions: Any, options: Any, checked: Checked | None = None
    ) -> Outputs:
        parameters = [options[group][field] for group, field in self.learned_places]
        if self.written:  # whether a tensor is a leaf is in no signature
            check_overwritable(dict(zip(self.written, activations, strict=False)), self.written)
        outputs: Outputs = _Recorded.apply((self, activations, positions, options, checked), *activations, *parameters)
        return self._linked(activations, list(outputs)) if self.written else outputs

    def _linked(self, activations: tuple[Any, ...], outputs: list[Any]) -> Outputs:
        """Gives the first activations, which the call overwrote, the history of their results."""
        op, overwritten = self.op, activations[: len(self.written)]
        for place, tensor in enumerate(overwritten):
            outputs[place] = _Overwritten.apply(tensor, outputs[place]) if tensor.requires_grad else tensor
        if op.view_result is not None:
            viewed = activations[op.activations.index(op.results[-1][0])]
            # Autograd refuses a Function's view of a base that was written.
            if any(viewed.untyped_storage() is tensor.untyped_storage() for tensor in overwritten):
                outputs[-1] = op.view_result(*activations)
        return tuple(outputs)


class _Recorded(torch.autograd.Function):
    """For an input that it overwrites, it returns a placeholder without memory, which `_Overwritten` links up.

    A Function with several outputs may not mark a view as overwritten, and one Function for each
    tensor would make one backward launch for each.
    """

    @staticmethod
    def forward(ctx: Any, arguments: tuple[Any, ...], *_: Tensor | None) -> Outputs:
        """The last arguments are the activations and the learned parameters, where autograd can see them."""
        plan, activations, positions, options, checked = arguments
        if checked is None:
            outputs = executor.run(plan.op, plan.order, activations, positions, None, options)
        else:
            outputs = executor.run_checked(Call(plan.op, plan.order, activations, positions, None, options), checked)
        if plan.written:
            placeholders = [output.new_empty(()).expand(output.shape) for output in outputs[: len(plan.written)]]
            outputs = *placeholders, *outputs[len(placeholders) :]

        rest = positions, activations[0], activations[1], *options[FIRST_OPTION_BY_TOKEN:]
        saved = [(rest if group == _REST else options[_GROUPS[group]])[field] for group, field in plan.saved_places]
        if plan.clones_saved:
            saved = [tensor.clone() if tensor.is_inference() else tensor for tensor in saved]
        ctx.save_for_backward(*saved)
        # An int position and the token count are in no signature.
        ctx.plan, ctx.positions = plan, None if isinstance(positions, Tensor) else positions
        ctx.shapes = [None if tensor is None else tensor.shape for tensor in activations]
        ctx.set_materialize_grads(False)
        if plan.constant_results:
            ctx.mark_non_differentiable(*[outputs[place] for place in plan.constant_results])
        return outputs  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, *result_gradients: Tensor | None) -> Outputs:
        plan = ctx.plan
        table, q_norm, k_norm, rest = groups = [values and values.copy() for values in plan.constants]
        rest[0] = ctx.positions
        for (group, field), tensor in zip(plan.saved_places, ctx.saved_tensors, strict=True):
            groups[group][field] = tensor
        norms = q_norm and tuple(q_norm), k_norm and tuple(k_norm)
        forward = Forward(
            plan.order,
            tuple(table),
            rest[0],
            plan.layout,
            plan.rotary_offset,
            plan.inverse,
            norms,
            rest[1:3],
            ctx.shapes,
            plan.learned,
            plan.apply,
            rest[3],
        )
        return None, *map(plan.op.gradient(forward, result_gradients).get, plan.input_names)


class _Overwritten(torch.autograd.Function):
    """Like `tensor.copy_(placeholder)`, for a tensor that already holds the result."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, placeholder: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        ctx.is_view = base_of(tensor) is not None
        ctx.set_materialize_grads(False)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Outputs:
        if ctx.is_view and gradient is not None:  # None would drop the gradient of the rest of the base too
            return gradient.new_zeros(()).expand(gradient.shape), gradient
        return None, gradient
