"""Where a launch finds each of a job's tensors among its arguments."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

from .._torch.internals import base_of
from .._torch.memory import bytes_needed
from ..base import CallKey, Prepared
from ..job import Job


class Place(NamedTuple):
    argument: int
    offset: int = 0  # the bytes from that argument's address, for a view of it


class Places:
    def __init__(self, arguments: Iterable[Tensor]) -> None:
        self.arguments = tuple(arguments)
        self.layer_table = len(self.arguments)  # a move's table of layers follows them
        # A tensor that is both an input and an output is known as the input.
        self._by_id = {id(tensor): Place(index) for index, tensor in reversed(list(enumerate(self.arguments)))}

    def __getitem__(self, tensor: Tensor) -> Place:
        return self._by_id[id(tensor)]

    def written_by(self, job: Job) -> tuple[int, ...]:
        return tuple(self[tensor].argument for tensor in job.written())

    def find(self, tensor: Tensor) -> bool:
        """Whether the tensor is an argument, or a view that lies within one."""
        if id(tensor) in self._by_id:
            return True
        for index, argument in enumerate(self.arguments):
            offset = tensor.data_ptr() - argument.data_ptr()
            # A write moves the argument's version counter, so that must be the view's too.
            shares_version = tensor.is_inference() or _root(tensor) is _root(argument)
            if shares_version and 0 <= offset <= bytes_needed(argument) - bytes_needed(tensor):
                self._by_id[id(tensor)] = Place(index, offset)
                return True
        return False


def _root(tensor: Tensor) -> Tensor:
    return tensor if (base := base_of(tensor)) is None else base


def places_in_call(call: CallKey, prepared: Prepared) -> Places | None:
    """For a replay. None if a job uses a tensor that the call neither holds nor allocates, such as a copy."""
    places = Places(_tensors_within((call, prepared.outputs)))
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
