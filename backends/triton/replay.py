"""Launches a call like an earlier valid one without validating or tiling it again.

Comparing signatures in Python would cost more than the launch, so `csrc/binding.cpp` does it.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from torch import Tensor

from .._abi.places import Places
from .._build import build
from .._replay.compiled import load_replaying_extension
from .._torch.notices import warn_caller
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
    try:
        return load_host_code()
    except build.BuildError as error:
        warn_caller(f"rope_dispatch validates each eager Triton call in Python, which is slow: {error}")
        return None


def launch_parts(
    job: Job, places: Places, tiling: Tiling, raw_launch: RawLaunch, flags: KernelFlags
) -> tuple[object, ...]:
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
