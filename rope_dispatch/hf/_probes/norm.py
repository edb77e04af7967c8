"""Recognises an RMSNorm or a LayerNorm, as a module or a function, by trying each formula that it may compute."""

import itertools
import math
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch import nn

from ...backends._torch.internals import own_buffers, own_modules
from .._common.findings import UnprovenError
from .._common.norm_code import dependencies_of, name_of, why_call_differs
from .._common.norm_kind import UNPROVEN, NormKind, settings_of, weights_of
from .isolation import NoAddresses, isolated
from .norm_trials import CannotRunError, SideEffectError, measured_eps, passes_trials, run_again, specimen

CPU = torch.device("cpu")
_MAX_CHANNELS = 2**16  # of a token; a larger weight is a projection's
_LARGEST_USUAL_EPS = 1e-2
# Code with no eps among its settings is run only if it has one of these names, since it could do anything.
_NAMES_IN_NORMS = {"rms_norm", "layer_norm", "rsqrt", "sqrt", "norm", "vector_norm", "normalize", "pow"}


def recognise_norm(norm: Any) -> NormKind | None:
    try:
        return kind_before_any_call(norm)
    except UnprovenError:
        return None


def kind_before_any_call(norm: Any) -> NormKind:
    """What a function or a module's class computes on the CPU. `UNPROVEN` if only a call could tell."""
    if type(norm) is nn.Module:
        return UNPROVEN
    dependencies = dependencies_of(norm, {})
    may_wait = isinstance(norm, nn.Module) and _looks_like_a_norm(norm)
    if may_wait and (dependencies.uses_triton or any(it.numel() == 0 for it in _weights(norm))):
        return UNPROVEN
    try:
        with NoAddresses():
            kind = probe_norm(norm, {}, dependencies.names)
    except CannotRunError:
        if may_wait:
            return UNPROVEN
        raise
    if kind.is_fp32_only and kind.function is not None:
        raise UnprovenError("computes another norm in bf16 or fp16 than in fp32")
    return UNPROVEN if kind.is_fp32_only else kind


def probe_norm(
    norm: Any, methods: dict[str, Any], names: set[str], device: torch.device = CPU, width: int | None = None
) -> NormKind:
    """Raises `UnprovenError`, with what follows the norm's name in a sentence.

    Args:
        methods: Those of the instance's own that its code may call.
        names: All the names in that code.
        width: The only one to try, since a kernel may read out of bounds at another.
    """
    described = f"is {name_of(norm, methods)}, which"
    if isinstance(norm, nn.Module) and (reason := _why_not_copied(norm)) is not None:
        raise UnprovenError(reason)
    errors, candidates = [], list(_candidates(norm, methods, names, width))
    with isolated():
        for kind in candidates:
            try:
                if (proven := _proven(kind, norm, device)) is not None:
                    return proven
            except CannotRunError as error:
                errors.append(error)
            except SideEffectError:
                raise SideEffectError(f"{described} has side effects that a fused call would leave out") from None
    if errors and len(errors) == len(candidates):
        raise CannotRunError(f"{described} raised {errors[0]} on {device.type}; it is probed again on another device")
    raise UnprovenError(f"{described} no probe showed to be an RMSNorm or a LayerNorm")


def norm_specimen(kind: NormKind) -> Any:
    """A norm of this kind, without values, that a pickle can hold and a later probe can recognise."""
    weights = [torch.empty(kind.shape, device="meta") for _ in kind.parameter_names]
    return kind.function or specimen(kind, 1e-6, weights)


def _proven(kind: NormKind, norm: Any, device: torch.device) -> NormKind | None:
    if kind.eps is None:
        if (measured := measured_eps(kind, device)) is None:
            return None
        kind = kind._replace(fixed_eps=measured)
    if not passes_trials(kind, kind.eps_of(norm), device, in_fp32=True):
        return None
    try:
        kind = kind._replace(is_fp32_only=not passes_trials(kind, kind.eps_of(norm), device, in_fp32=False))
    except CannotRunError:
        kind = kind._replace(is_fp32_only=True)
    dependencies = dependencies_of(norm, dict(kind.methods))
    run_again(kind, kind.eps_of(norm), device)
    if not dependencies.hold():
        raise SideEffectError
    return kind


def may_be_a_norm(module: nn.Module) -> bool:
    """Rules out a projection, at no cost."""
    shapes = {weight.shape for weight in _weights(module)}
    is_small = all(len(shape) in (1, 2) and math.prod(shape) <= _MAX_CHANNELS for shape in shapes)
    return is_small and len(shapes) <= 1 and len(_weights(module)) <= 2


def _looks_like_a_norm(module: nn.Module) -> bool:
    has_an_eps = any(type(value) is float and 0 < value <= _LARGEST_USUAL_EPS for _, value in settings_of(module))
    return has_an_eps and _why_not_copied(module) is None and all(weight.ndim == 1 for weight in _weights(module))


def _why_not_copied(module: nn.Module) -> str | None:
    if members := [*own_buffers(module), *own_modules(module)]:
        return f"holds {members[0]}, which a probe cannot replace"
    return why_call_differs(module)


def _weights(module: nn.Module) -> list[Any]:
    return [weight for weight in weights_of(module).values() if weight is not None]


def _candidates(norm: Any, methods: dict[str, Any], names: set[str], width: int | None) -> Iterator[NormKind]:
    """Each way to give the module's parameters and numbers their roles."""
    may_fix_eps = bool(names & _NAMES_IN_NORMS)
    if isinstance(norm, FunctionType):
        for centered in (False, True) if may_fix_eps else ():
            yield NormKind(FunctionType, None, None, 0.0, (), centered=centered, function=norm)
        return
    if not may_be_a_norm(norm):
        return
    settings, parameters = settings_of(norm), weights_of(norm)
    shapes = {name: tuple(parameter.shape) for name, parameter in parameters.items() if parameter is not None}
    stated = [tuple(value) for _, value in settings if isinstance(value, tuple) and set(map(type, value)) <= {int}]
    unset = tuple(name for name in parameters if name not in shapes)
    epsilons = [name for name, value in settings if type(value) is float] + [None] * may_fix_eps
    for shape in dict.fromkeys(shapes.values() or [*stated, () if width is None else (width,)]):
        if len(shape) > 2 or not 0 < math.prod(shape) <= _MAX_CHANNELS or (width and shape[-1:] != (width,)):
            continue
        for eps, roles, weight_offset, centered, across_heads in itertools.product(
            epsilons,
            itertools.permutations(shapes),
            (0.0, 1.0) if shapes else (0.0,),
            (False, True),
            (False, True) if len(shape) == 2 else (False,),
        ):
            weight, bias = [*roles, None, None][:2]
            others = tuple(setting for setting in settings if setting[0] != eps)
            extras = bias, centered, across_heads, shape, unset
            yield NormKind(type(norm), weight, eps, weight_offset, others, *extras, methods=tuple(methods.items()))
