"""`csrc/replay.h` in Python, for the backends and the machines that have no compiled launcher."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._torch.internals import PLAIN_TENSORS
from .._torch.memory import bytes_needed
from ..base import Backend, CallKey, Outputs
from .signature import form_of, placement_of, tells_all

_MAX_PLANS = 2048

# Takes a call's tensors and then its outputs, their addresses, its int position or 0, and whether it is the call's
# first launch. Returns False if it has done nothing.
Launch = Callable[[list[Tensor], list[int], int, bool], bool]


class _Launches(NamedTuple):
    allocate: Callable[..., Outputs]
    first_positions: range
    # Each launch, with the places of a move's layers and the function that makes their table.
    steps: Sequence[tuple[Launch, tuple[int | None, ...], Callable[[tuple[int, ...]], Tensor]]]

    def run(self, call: CallKey, tensors: list[Tensor], addresses: list[int]) -> Outputs | None:
        if (first_position := call[3] if type(call[3]) is int else 0) not in self.first_positions:
            return None
        outputs, is_first = self.allocate(*call[2]), True
        for output in outputs:
            if output is not None:
                if type(output) not in PLAIN_TENSORS:  # a mode made the allocation return a subclass
                    return None
                tensors.append(output)
                addresses.append(output.data_ptr())
        for launch, layers, make_table in self.steps:
            table = make_table(tuple([0 if at is None else addresses[at] for at in layers])) if layers else None
            if not launch(
                tensors, addresses if table is None else [*addresses, table.data_ptr()], first_position, is_first
            ):
                return None
            is_first = False
        return outputs


class PythonReplayer:
    """Has the functions of a compiled launcher's module, but that the parts of a launch are a `Launch`."""

    def __init__(self) -> None:
        # By a signature's form: its tensors' sizes in bytes, and a plan for each placement of them.
        self._plans: dict[object, tuple[list[int], dict[object, Any]]] = {}
        self._count = 0

    def replay(self, *call: Any) -> Any:
        tensors: list[Tensor] = []
        addresses: list[int] = []
        if (known := self._plans.get(form_of(call, tensors))) is None:
            return None
        if (plan := known[1].get(placement_of(tensors, known[0], addresses))) is None:
            return None
        return plan.run(call, tensors, addresses) if type(plan) is _Launches else plan(call[2], call[3], call[5])

    def remember(self, *arguments: Any) -> None:
        *call, allocate, _, (_, least_position, greatest_position), steps = arguments
        self._keep(tuple(call), _Launches(allocate, range(least_position, greatest_position + 1), steps))

    def remember_route(self, *call_and_route: Any) -> None:
        self._keep(call_and_route[:-1], call_and_route[-1])

    def _keep(self, call: CallKey, plan: object) -> None:
        tensors: list[Tensor] = []
        if (form := form_of(call, tensors)) is None or not all(map(tells_all, tensors)):
            return
        sizes = list(map(bytes_needed, tensors))
        if (placement := placement_of(tensors, sizes, [])) is not None:
            if self._count >= _MAX_PLANS:
                self._plans, self._count = {}, 0
            self._plans.setdefault(form, (sizes, {}))[1][placement] = plan
            self._count += 1


@functools.cache
def replayer_of(backend: Backend) -> PythonReplayer:
    return PythonReplayer()
