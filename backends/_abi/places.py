"""Where a launch finds each of a job's tensors among its arguments."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

from .._torch.memory import bytes_needed
from ..base import CallKey, Prepared
from ..job import Job


class Place(NamedTuple):
    argument: int
    offset: int = 0  # the bytes from that argument's address, for a view of it


class Places:
    def __init__(self, given: Iterable[Tensor], outputs: Iterable[Tensor] = ()) -> None:
        given = tuple(given)
        self.arguments, self._first_output = (*given, *outputs), len(given)
        self.layer_table = len(self.arguments)  # a move's table of layers follows them
        # A tensor that is both an input and an output is known as the input.
        self._by_id = {id(tensor): Place(index) for index, tensor in reversed(list(enumerate(self.arguments)))}

    def __getitem__(self, tensor: Tensor) -> Place:
        return self._by_id[id(tensor)]

    def written_by(self, job: Job) -> tuple[int, ...]:
        return tuple(self[tensor].argument for tensor in job.written())

    def given_among(self, places: Iterable[int]) -> tuple[int, ...]:
        """Without the outputs that the call allocates, whose versions nothing has seen."""
        return tuple(place for place in places if place < self._first_output)

    def find(self, tensor: Tensor) -> bool:
        """Whether the tensor is an argument, or a view that lies within one."""
        if id(tensor) in self._by_id:
            return True
        start, size = tensor.data_ptr(), bytes_needed(tensor)
        around = [
            (bytes_needed(argument), Place(index, start - argument.data_ptr()))
            for index, argument in enumerate(self.arguments)
            if argument.device == tensor.device and 0 <= start - argument.data_ptr() <= bytes_needed(argument) - size
        ]
        if around:
            self._by_id[id(tensor)] = min(around)[1]
        return bool(around)


def places_in_call(call: CallKey, prepared: Prepared) -> Places | None:
    """For a replay. None if a job uses a tensor that the call neither holds nor allocates, such as a copy."""
    places = Places(_tensors_within(call), _tensors_within(prepared.outputs))
    for job in prepared.jobs:
        if not all(places.find(tensor) for tensor in job.tensors()):
            return None
        lists = () if (table := job.page_table) is None else (table.pages, table.starts)
        if any(len(tensor) != places.arguments[places[tensor].argument].numel() for tensor in lists):
            return None  # a replay takes a list's length from the argument
    return places


def _tensors_within(values: tuple[object, ...]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple):
            yield from _tensors_within(value)
