"""What the ops' validators share."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._checks import FLOAT_DTYPES, check_device, check_flag, check_int, check_real, check_tensor, is_int, wrong_type
from .._table import STYLES, check_table
from .._tokens import TokenGrid
from ..backends.base import Call, Outputs
from ..backends.job import Norm, Operand, Rotation, Segment

# As a call's positions: cos and sin are each token's own. It tells csrc/signature.h that they grow with the tokens.
PER_TOKEN = ...
NO_CACHE = (None,) * 6  # the settings from `cache_k` to `v_scale`


class Settings(NamedTuple):
    """Names for `Call.settings`, which the ops build as a plain tuple, no longer than need be, to save time."""

    cos: Any
    sin: Any
    style: Any
    layout: Any
    offset: Any = 0
    inverse: Any = False
    inplace: Any = False
    axis_masks: Any = None
    cache_k: Any = None  # or an MLA cache's latent
    cache_v: Any = None  # or its rope
    cache_layout: Any = None
    cache_geometry: Any = None
    k_scale: Any = None  # or its one scale
    v_scale: Any = None
    q_weight: Any = None
    q_eps: Any = None  # a float here would make torch.compile trace every call twice
    q_weight_offset: Any = None
    k_weight: Any = None
    k_eps: Any = None
    k_weight_offset: Any = None

    def norms(self) -> tuple[tuple[Any, Any, Any], tuple[Any, Any, Any]]:
        return (self.q_weight, self.q_eps, self.q_weight_offset), (self.k_weight, self.k_eps, self.k_weight_offset)

    def has_norm(self) -> bool:
        return self.q_weight is not None or self.k_weight is not None

    def changed(self, changes: dict[str, Any]) -> "Settings":
        """`_replace`, in a form that torch.compile traces."""
        return Settings(*[changes.get(name, value) for name, value in zip(_SETTING_NAMES, self, strict=True)])


_SETTING_NAMES = Settings._fields


class Checked(NamedTuple):
    grid: TokenGrid
    operands: dict[str, Operand]  # the activations, by name
    rotation: Rotation | None
    offset: int
    others: dict[str, Any]  # the remaining tensors, by name
    written: list[str]
    allocate: Callable[..., Outputs]  # makes the outputs from a call's activations; holds no tensor
    segments: Callable[..., list[Segment]]  # from the outputs
    norms: dict[str, Norm]  # by their activation's name
    slots: Operand | None = None

    def tensors(self) -> dict[str, Tensor]:
        named = self.others | {name: operand.tensor for name, operand in self.operands.items()}
        named = named | {f"{name}_norm.weight": norm.weight for name, norm in self.norms.items()}
        return {name: value for name, value in named.items() if isinstance(value, Tensor)}

    def settled(self, settings: Settings) -> Settings:
        """The settings as a registered op takes them: out of place, with no default left and each of its own type."""
        changes: dict[str, Any] = {"layout": self.grid.layout, "offset": self.offset, "inplace": False}
        if self.rotation is not None:
            changes |= {"cos": self.rotation.cos, "sin": self.rotation.sin, "axis_masks": self.rotation.axis_masks}
        for name, norm in self.norms.items():
            changes |= {f"{name}_eps": norm.eps, f"{name}_weight_offset": norm.weight_offset}
        return settings.changed(changes)


def table_tensors(call: Call, settings: Settings) -> dict[str, Any]:
    table = {"table.cos": settings.cos, "table.sin": settings.sin, "table.axes": settings.axis_masks}
    return {"positions": call.positions} | table


def table_rotation(grid: TokenGrid, settings: Settings, positions: Any) -> Rotation:
    cos, sin, masks, device = settings.cos, settings.sin, settings.axis_masks, grid.leader.device
    check_table(cos, sin, settings.style)
    if device.type == "meta":  # a table never follows its model there
        cos, sin, masks = cos.to(device), sin.to(device), None if masks is None else masks.to(device)
    for part in (cos, masks):
        if part is not None and part.device != device:
            advice = "wrap tensors that have values" if part.is_meta else f"call table.to({str(device)!r})"
            raise ValueError(f"table is on {part.device}, but the other tensors are on {device}; {advice}")
    if masks is not None and (masks.dtype != torch.uint8 or masks.ndim != 2 or masks.shape[1] != cos.shape[1]):
        raise ValueError(f"table.axes must have an entry for each of the table's {cos.shape[1]} pairs")

    if isinstance(positions, Tensor):
        operand = grid.positions(positions, axis_count=None if masks is None else masks.shape[0])
        return rotation_by(cos, sin, operand, settings, masks if operand.has_head_axis else None)
    if positions is not None and not is_int(positions):
        raise wrong_type("positions", positions, "a tensor, an int or None")
    return rotation_by(cos, sin, 0 if positions is None else check_int("positions", positions), settings)


def rotation_by(
    cos: Tensor, sin: Tensor, positions: Operand | int, settings: Settings, axis_masks: Tensor | None = None
) -> Rotation:
    reads, writes = STYLES[settings.style]
    if check_flag("inverse", settings.inverse):
        reads, writes = writes, reads
    return Rotation(cos, sin, positions, reads, writes, settings.inverse, axis_masks)


def check_offset(value: object, rotation: Rotation, rotated: dict[str, Operand]) -> int:
    offset = check_int("rotary_offset", value, minimum=0)
    for name, operand in rotated.items():
        if operand.tensor.shape[-1] < offset + rotation.width:
            raise ValueError(
                f"{name} must have at least rotary_offset + rotary_dim = {offset} + {rotation.width} channels "
                f"in each head, got {operand.tensor.shape[-1]} (cos and sin have one column for each pair)"
            )
    return offset


def trailing_offset(q: Tensor, rotation: Rotation) -> int:
    """Where MLA's rotating channels start."""
    if q.shape[-1] < rotation.width:
        raise ValueError(f"q must have at least table.rotary_dim = {rotation.width} channels, got {q.shape[-1]}")
    return q.shape[-1] - rotation.width


def check_rotates_whole(k_pe: Tensor, rotation: Rotation) -> None:
    if k_pe.shape[-1] != rotation.width:
        raise ValueError(f"k_pe must have table.rotary_dim = {rotation.width} channels, got {k_pe.shape[-1]}")


def check_norms(settings: Settings, operands: dict[str, Operand]) -> dict[str, Norm]:
    norms = {}
    for name, (weight, eps, weight_offset) in zip("qk", settings.norms(), strict=True):
        if weight is None:
            continue
        if name not in operands:
            raise ValueError(f"{name}_norm is given, but {name} is None")
        label, heads = f"{name}_norm.weight", operands[name].tensor
        check_device(label, check_tensor(label, weight, FLOAT_DTYPES, sharded=True), name, heads.device)
        if weight.ndim != 1 or weight.shape[0] != heads.shape[-1]:
            raise ValueError(
                f"{label} must have shape [{heads.shape[-1]}], one entry for each channel of {name}'s heads, "
                f"got {list(weight.shape)}"
            )
        eps = check_real(f"{name}_norm.eps", eps, minimum=0)
        norms[name] = Norm(weight, eps, check_real(f"{name}_norm.weight_offset", weight_offset, -math.inf))
    return norms


def rewriting(source: Operand, output: Tensor, offset: int | None, norm: Norm | None = None) -> Segment:
    """Makes `output`, which has the source's shape. It rotates unless `offset` is None."""
    result = Operand(output, source.axes)
    return Segment(source.size(2), source.tensor.shape[-1], source, result, rotary_offset=offset, norm=norm)
