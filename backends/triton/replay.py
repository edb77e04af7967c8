"""Launches a call like an earlier valid one without validating or tiling it again.

`csrc/binding.cpp` compares the signatures where it can be built, as Python takes as long for that as for the launch.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .._abi.places import Places
from .._build import build
from .._replay.compiled import load_replaying_extension, unless_left_to_python
from .._replay.python import Launch
from ..faults import KernelFlags
from ..job import Job
from .arguments import Sizes, arguments_of
from .tiling import Tiling, program_count

# Takes the count of programs, then the kernel's arguments, with addresses for its tensors.
RawLaunch = Callable[..., None]


def load_host_code() -> ModuleType:
    toolchain = build.host_toolchain("host code for Triton")
    return load_replaying_extension(toolchain, [Path(__file__).parent / "csrc" / "binding.cpp"])


@functools.cache
def load_extension() -> ModuleType | None:
    return unless_left_to_python(load_host_code, "replays its Triton calls in Python")


def launch_parts(
    job: Job, places: Places, tiling: Tiling, raw_launch: RawLaunch, flags: KernelFlags
) -> tuple[Callable[..., bool], tuple[object, ...], tuple[int, ...]]:
    """What `TritonLaunch` in `csrc/binding.cpp` is made from: a function, a pattern, and the written tensors' places.

    In the pattern, `slice(argument, bytes)` stands for an address, and `slice(argument, None)` for a length.
    """

    def address(tensor: Tensor, first_channel: int) -> slice:
        argument, offset = places[tensor]
        return slice(argument, offset + (first_channel and first_channel * tensor.stride(-1) * tensor.element_size()))

    arguments = arguments_of(job, flags.address, address, lambda tensor: slice(places[tensor].argument, None))
    if job.is_move:
        arguments = arguments._replace(slots=arguments.slots._replace(layers=slice(places.layer_table, 0)))
    sizes, batch, rotates, faults = arguments.sizes, job.batch, job.rotation is not None, flags.address
    fixed_sizes, programs = sizes[Sizes._fields.index("table_rows") :], program_count(tiling, arguments)

    def launch(tensors: tuple[object, ...], packed_tokens: int, first_position: int, is_first: bool) -> bool:
        if is_first and flags.any_is_set():  # a validated call raises it
            return False
        if packed_tokens in (0, sizes.sequence):
            count, sequence = programs, sizes.sequence
        elif tiling.is_norm_backward:  # the partial sums were sized for the validated call's token count
            return False
        else:
            count, sequence = tiling.programs_for(batch * packed_tokens), packed_tokens
        raw_launch(count, *tensors, (batch * sequence, sequence, first_position * rotates, *fixed_sizes), faults)
        return True

    return launch, arguments[:3], places.written_by(job)


def in_python(
    device: torch.device, launch: Callable[..., bool], pattern: tuple[object, ...], written: tuple[int, ...]
) -> Launch:
    """`TritonLaunch`, for the token count that its parts were validated with."""
    fill, index = _filler(pattern), device.index if device.type == "cuda" else -1

    def replay(tensors: list[Tensor], addresses: list[int], first_position: int, is_first: bool) -> bool:
        increment_version([tensors[place] for place in written])
        with torch.cuda.device(index):
            return launch(fill(tensors, addresses), 0, first_position, is_first)

    return replay


def _filler(pattern: Any) -> Callable[[list[Tensor], list[int]], object]:
    """Gives the pattern with a call's addresses and lengths. Only the tuples that hold some are made anew."""
    if isinstance(pattern, slice):
        place, offset = pattern.start, pattern.stop
        return lambda tensors, addresses: tensors[place].numel() if offset is None else addresses[place] + offset
    blanks = [(at, _filler(member)) for at, member in enumerate(pattern) if _has_blank(member)]

    def fill(tensors: list[Tensor], addresses: list[int]) -> object:
        members = list(pattern)
        for at, fill_member in blanks:
            members[at] = fill_member(tensors, addresses)
        return tuple(members)

    return fill


def _has_blank(pattern: object) -> bool:
    return isinstance(pattern, slice) or (isinstance(pattern, tuple) and any(map(_has_blank, pattern)))
