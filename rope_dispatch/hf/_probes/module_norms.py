"""Finds the q and k norms of one attention module."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from ...backends._torch.internals import own_modules
from .._common.findings import UnprovenError
from .._common.norm_kind import UNPROVEN, NormKind, member_of, outline
from .._common.once import Once
from .._common.origins import origin_of
from .._read.flow import Method
from .._run.wrappers import leaves_of, may_pass_a_result_on, reads_result
from .methods import RotatingMethod
from .norm import kind_before_any_call, may_be_a_norm

# Such as q_norm, key_layernorm, qk_norm, norm_added_q, ln_k and QKNorm. They serve only to explain.
_NAME_OF_A_NORM = re.compile(r"(^|[_ ])(q|k|qk|query|key)_?(layer|rms)?_?(norm|ln)|(norm|ln)_(added_)?(q|k|qk)\b", re.I)


def norms_to_fuse(module: nn.Module, methods: Mapping[str, RotatingMethod], once: Once) -> dict[str, NormKind]:
    """The norms beside a method's rotations: those of all the rotated tensors, or none."""
    fused: dict[str, NormKind] = {}
    for method in _sources(methods):
        kinds, is_complete = _norms_beside_rotations(module, method, once)
        fused |= kinds if is_complete else {}
    return fused


def why_not_fused(module: nn.Module, methods: Mapping[str, RotatingMethod], once: Once) -> str | None:
    """For a module with no norms to fuse. None if it has no q or k norms at all."""
    children = ((name, child) for name, child in own_modules(module).items() if not _is_absent(child))
    named = {name: child for name, child in children if _NAME_OF_A_NORM.search(f"{name} {type(child).__name__}")}
    for name, child in named.items():
        if isinstance(reason := _kind(child, once), str):
            return f"{name} {reason}"
    for method in _sources(methods):
        kinds = _norms_beside_rotations(module, method, once)[0]
        if kinds and named.keys() & once(Method.called_attributes, method) <= kinds.keys():
            return f"beside the result of {min(kinds)}, it rotates a tensor that has no such norm"
    if not named:
        return None
    if not _sources(methods):
        return "its method's source cannot be read, or does not show the rotation; keep the model's .py file unchanged"
    return f"its method does more with the result of {' or '.join(named)} than pass it to or from the rotation"


def _sources(methods: Mapping[str, RotatingMethod]) -> list[Method]:
    return [rotating.source for rotating in methods.values() if rotating.source is not None]


def _norms_beside_rotations(module: nn.Module, method: Method, once: Once) -> tuple[dict[str, NormKind], bool]:
    """Those whose results could wait, and whether each rotated tensor has one."""
    members = {name: member_of(module, name) for name in once(Method.called_attributes, method)}
    absent = {name for name, member in members.items() if _is_absent(member)}
    found = {name: _kind(member, once) for name, member in members.items() if isinstance(member, nn.Module)}
    functions = once(Method.called_functions, method)
    found |= {name: _kind(function, once) for name, function in functions.items()}
    kinds = {name: kind for name, kind in found.items() if not isinstance(kind, str)}
    if not kinds:
        return {}, False
    flow = once(Method.flow, method, frozenset(kinds.keys() | absent))
    return {name: kind for name, kind in kinds.items() if name in flow.norm_attributes}, flow.is_complete


def _is_absent(member: object) -> bool:
    return member is None or type(member) is nn.Identity


def _kind(norm: Any, once: Once) -> NormKind | str:
    """Or why it has none, as what follows its name in a sentence."""
    is_module = isinstance(norm, nn.Module)
    if is_module and own_modules(norm):
        wraps_norms = may_pass_a_result_on(norm) and not any(isinstance(_kind(it, once), str) for it in leaves_of(norm))
        return UNPROVEN if wraps_norms else reads_result(norm)
    if is_module and not may_be_a_norm(norm):
        return f"is {origin_of(norm)}, whose parameters are not a norm's"
    try:
        return once(kind_before_any_call, norm, key=outline(norm) if is_module else None)
    except UnprovenError as reason:
        return str(reason)
