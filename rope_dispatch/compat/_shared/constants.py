"""Small tensors that stand for a peer's host numbers, such as a scale or `rope_theta`. They are made once, and kept."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._base.options import TableGroup
from ..._base.tracing import has_subclass, is_traced_for_onnx
from ..._config.formulas.angles import checked_frequencies, fixed_point_turns
from ...backends._torch import devices
from ...backends._torch.internals import without_dispatch_modes

# make(device, *numbers) builds a constant. It must copy from the host through `uploaded`, which works in a capture.
Make = Callable[..., Tensor]

# A captured graph may point at any of these, so none is ever dropped. Past `_room_bytes`, each call makes its own.
_kept: dict[tuple[Any, ...], Tensor] = {}
_room_bytes = 2**26
_LEAST_BYTES = 2**14  # each constant is charged at least this, so at most 4096 are kept


def constant(make: Make, like: Tensor, *numbers: Any) -> Tensor:
    """`make`'s result on `like`'s device. Never write to it. Dynamo must not trace this."""
    global _room_bytes
    is_decomposing = devices.has_values(like) and has_subclass([like]) and torch.compiler.is_exporting()
    if not devices.has_values(like) or is_decomposing:
        with without_dispatch_modes():
            sample = make(torch.device("cpu"), *numbers)
            values = sample.flatten().tolist() if is_decomposing else []
        if is_decomposing:  # a decomposition may add ops to a program, but no tensor
            return torch.cat([like.new_full((1,), value, dtype=sample.dtype) for value in values]).view(sample.shape)
        return like.new_empty(sample.shape, dtype=sample.dtype)
    device = like.device
    key = make, device, *numbers
    if (kept := _kept.get(key)) is not None:
        return kept
    # What a capture makes has no values until the graph is replayed, so it serves that graph alone.
    if _room_bytes <= 0 or devices.is_capturing(device):
        return make(device, *numbers)
    # The copy waits for the current stream alone, and then every stream may read it.
    made = devices.lasting(device, lambda: make(torch.device("cpu"), *numbers).to(device))
    _room_bytes -= max(made.nbytes, _LEAST_BYTES)
    return _kept.setdefault(key, made)


def is_kept(tensor: Tensor) -> bool:
    return any(tensor is kept for kept in tuple(_kept.values()))


def uploaded(values: Tensor, device: torch.device) -> Tensor:
    if not devices.is_capturing(device):
        return values.to(device)
    # A graph cannot copy from pageable memory, but a fill carries its value as a kernel's parameter.
    copy = torch.zeros(values.shape, dtype=values.dtype, device=device)
    for place, value in enumerate(values.flatten().tolist()):
        if value:
            copy.view(-1)[place].fill_(value)
    return copy


def scale(name: str, value: float, like: Tensor, multiplies: bool = False) -> Tensor | None:
    """The divisor that our ops take for a peer's scale, or None for 1."""
    if not 2.0**-126 <= value <= 2.0**126:
        raise ValueError(f"{name} must be positive, from 2^-126 to 2^126, got {value}")
    return None if value == 1 else constant(_scalar, like, 1 / value if multiplies else value)


def _scalar(device: torch.device, value: float) -> Tensor:
    return torch.full((), value, dtype=torch.float32, device=device)


def blended_turns(device: torch.device, frequencies: list[float], kept: list[float], factor: float) -> Tensor:
    """Each pair keeps a share of its frequency, from 0 to 1, and the rest is slowed by `factor`."""
    unscaled, shares = torch.tensor([frequencies, kept], dtype=torch.float64, device="cpu")
    blended = torch.lerp(unscaled / factor, unscaled, shares.clamp(0, 1))
    return uploaded(fixed_point_turns(checked_frequencies(blended)), device)


def computed_table(
    turns: Tensor, interleaved: bool, axis_masks: Tensor | None = None, amplitude: float = 1.0
) -> TableGroup:
    if is_traced_for_onnx():  # the model holds the values, and not the op that made them
        turns = torch.tensor(turns.tolist(), device=turns.device)
    style = "interleaved" if interleaved else "half"
    return TableGroup(None, None, style, axis_masks, turns=turns, max_positions=2**31 - 1, attention_factor=amplitude)
