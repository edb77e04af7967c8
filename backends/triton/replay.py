"""Launches a call like an earlier valid one without validating or tiling it again.

Comparing signatures in Python would cost more than the launch, so `csrc/binding.cpp` does it.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from torch import Tensor

from .._abi.flags import Flags
from .._build import build
from .._replay.compiled import load_replaying_extension, remember, replay_places
from .._torch.notices import warn_caller
from ..base import CallKey, Prepared, Replay
from .arguments import Sizes, arguments_of
from .tiling import Tiling, program_count

# Takes the count of programs, then the kernel's arguments, with addresses for its tensors.
RawLaunch = Callable[..., None]


@functools.cache
def load_extension() -> ModuleType | None:
    try:
        toolchain = build.host_toolchain("host code for Triton")
        return load_replaying_extension(toolchain, [Path(__file__).parent / "csrc" / "binding.cpp"])
    except build.BuildError as error:
        warn_caller(f"rope_dispatch validates each eager Triton call in Python, which is slow: {error}")
        return None


def remember_launch(
    call: CallKey, prepared: Prepared, tiling: Tiling, raw_launch: RawLaunch, flags: Flags
) -> Replay | None:
    if (extension := load_extension()) is None:
        return None
    places = replay_places(call, prepared)

    def blank(tensor: Tensor, first_channel: int) -> slice:
        offset = first_channel and first_channel * tensor.stride(-1) * tensor.element_size()
        return slice(places[id(tensor)], offset)

    arguments = arguments_of(prepared.job, flags.address, blank, lambda tensor: slice(places[id(tensor)], None))
    sizes, faults = arguments.sizes, flags.address
    fixed_sizes, programs = sizes[Sizes._fields.index("table_rows") :], program_count(tiling, arguments)

    def launch(tensors: tuple[object, ...], packed_tokens: int, first_position: int) -> bool:
        if flags.any_is_set():  # a validated call raises it
            return False
        if packed_tokens in (0, sizes.tokens):
            count, tokens, sequence = programs, sizes.tokens, sizes.sequence
        elif tiling.is_norm_backward:  # its groups follow the token count
            return False
        else:
            count, tokens, sequence = tiling.programs_for(packed_tokens), packed_tokens, packed_tokens
        raw_launch(count, *tensors, (tokens, sequence, first_position, *fixed_sizes), faults)
        return True

    written = tuple(places[id(tensor)] for tensor in prepared.job.written())
    return remember(extension, call, prepared, (launch, arguments[:3], written))
