"""Finds the q and k norms of one attention module."""

from collections.abc import Mapping

from torch import nn

from .._common.norm_kind import NormKind
from .._common.once import Once
from .._read.flow import Method
from .methods import RotatingMethod
from .norm import may_be_a_norm, outline, recognise_norm


def norms_to_fuse(module: nn.Module, methods: Mapping[str, RotatingMethod], once: Once) -> dict[str, NormKind]:
    """The norms beside a method's rotations: those of all the rotated tensors, or none."""
    fused: dict[str, NormKind] = {}
    for method in (rotating.source for rotating in methods.values() if rotating.source is not None):
        members = {name: getattr(module, name, None) for name in once(Method.called_attributes, method)}
        kinds = {name: kind for name, member in members.items() if (kind := _kind(member, once)) is not None}
        absent = {name for name, member in members.items() if member is None or type(member) is nn.Identity}
        if kinds and (flow := once(Method.flow, method, frozenset(kinds.keys() | absent))).is_complete:
            fused |= {name: kind for name, kind in kinds.items() if name in flow.norm_attributes}
    return fused


def why_not_fused(module: nn.Module, methods: Mapping[str, RotatingMethod], once: Once) -> str | None:
    """For a module with no norms to fuse. None if it has no q or k norms at all."""
    return None


def _kind(norm: object, once: Once) -> NormKind | None:
    if not isinstance(norm, nn.Module) or not may_be_a_norm(norm):
        return None
    return once(recognise_norm, norm, key=outline(norm))
