"""Recognises an RMSNorm or LayerNorm module by running a copy of it beside the formula."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...backends._torch.internals import own_buffers, own_modules, own_parameters
from .._common.norm_kind import OF_EVERY_MODULE, NormKind
from .isolation import isolated, seeded

_PLAIN_TYPES = (bool, int, float, str, tuple, torch.dtype, type(None))
_Trial = tuple[tuple[int, ...], float, torch.dtype]  # the leading axes of the heads, their scale, and their dtype
# At the smallest scale eps decides the result.
_TRIALS: list[_Trial] = [
    ((2, 5, 3), 1.0, torch.float32),
    ((2, 3, 9), 1e-4, torch.float32),
    ((7, 2), 300.0, torch.float32),
    ((1, 1, 3), 1.0, torch.float32),
    ((2, 5, 3), 1.0, torch.bfloat16),
]
# A module without weights may take any width. One that works in groups of channels differs at one of these.
_WIDTHS = (24,), (640,)
_MAX_CHANNELS = 2**16  # of a token; a larger weight is a projection's


def may_be_a_norm(module: nn.Module) -> bool:
    """A norm has an eps, and holds nothing that a probe could not replace."""
    has_an_eps = any(type(value) is float for _, value in _settings(module))
    return has_an_eps and not own_buffers(module) and not own_modules(module)


def outline(module: nn.Module) -> tuple[object, ...]:
    """Modules with equal outlines differ in their weights alone, so one probe serves them all."""
    shapes = tuple((name, getattr(parameter, "shape", None)) for name, parameter in own_parameters(module).items())
    return type(module), shapes, repr(_settings(module))


def recognise_norm(module: nn.Module) -> NormKind | None:
    if type(module).__call__ is not nn.Module.__call__:
        return None
    with isolated():
        for kind in _candidates(module):
            shapes, epsilons = [kind.shape] if kind.shape else _WIDTHS, (vars(module)[kind.eps], 0.3)
            if all(_agrees(kind, *trial) for trial in itertools.product(shapes, epsilons, (False, True), _TRIALS)):
                return kind
    return None


def norm_specimen(kind: NormKind) -> nn.Module:
    """A module of this kind, without values, that a pickle can hold and a later probe can recognise."""
    return _specimen(kind, 1e-6, [torch.empty(kind.shape, device="meta") for _ in kind.parameter_names])


def _specimen(kind: NormKind, eps: float, parameters: list[Tensor]) -> nn.Module:
    """A module with the kind's settings, and nothing else of the one that it was found in."""
    module = object.__new__(kind.cls)
    nn.Module.__init__(module)
    vars(module).update(kind.settings, **{kind.eps: eps})
    own_parameters(module).update(zip(kind.parameter_names, parameters, strict=True), **dict.fromkeys(kind.unset))
    return module


def _candidates(module: nn.Module) -> Iterator[NormKind]:
    """Each way to give the module's parameters and numbers their roles."""
    settings, parameters = _settings(module), own_parameters(module)
    shapes = {name: tuple(parameter.shape) for name, parameter in parameters.items() if parameter is not None}
    if len(shapes) > 2 or len(set(shapes.values())) > 1:
        return
    stated = [tuple(value) for _, value in settings if isinstance(value, tuple) and set(map(type, value)) <= {int}]
    unset = tuple(name for name in parameters if name not in shapes)
    for shape in dict.fromkeys(shapes.values() or [*stated, ()]):
        if len(shape) > 2 or not 0 < math.prod(shape) <= _MAX_CHANNELS or (shapes and not shape):
            continue
        for (eps, value), names, weight_offset, centered, across_heads in itertools.product(
            settings,
            itertools.permutations(shapes),
            (0.0, 1.0) if shapes else (0.0,),
            (False, True),
            (False, True) if len(shape) == 2 else (False,),
        ):
            if type(value) is float:
                weight, bias = [*names, None, None][:2]
                others = tuple(setting for setting in settings if setting[0] != eps)
                extras = bias, centered, across_heads, shape, unset
                yield NormKind(type(module), weight, eps, weight_offset, others, *extras)


def _settings(module: nn.Module) -> tuple[tuple[str, Any], ...]:
    state = vars(module).items()
    return tuple(
        (name, value) for name, value in state if name not in OF_EVERY_MODULE and isinstance(value, _PLAIN_TYPES)
    )


def _agrees(kind: NormKind, shape: tuple[int, ...], eps: float, training: bool, trial: _Trial) -> bool:
    leading, scale, dtype = trial
    draw = functools.partial(torch.randn, dtype=torch.float32, generator=seeded())
    heads = (scale * draw(*leading[: 4 - len(shape)], *shape)).to(dtype).requires_grad_()
    inputs = [heads, *(draw(shape).to(dtype).requires_grad_() for _ in kind.parameter_names)]
    incoming = draw(heads.shape).to(dtype)
    originals = [tensor.detach().double().requires_grad_() for tensor in inputs]
    exact = _formula(kind, eps, *originals)
    expected = [exact, originals[0], *torch.autograd.grad(exact, originals, incoming.double())]

    specimen = _specimen(kind, eps, inputs[1:])
    specimen.training = training
    try:
        result = kind.cls.forward(specimen, heads)
        found = [result, heads, *torch.autograd.grad(result, inputs, incoming)]
    except Exception:  # model code may raise anything at shapes that it never meets
        return False
    return isinstance(result, Tensor) and all(
        _is_close(ours, theirs, dtype) for ours, theirs in zip(expected, found, strict=True)
    )


def _formula(kind: NormKind, eps: float, x: Tensor, weight: Tensor | float = 1, bias: Tensor | float = 0) -> Tensor:
    axes = (-2, -1) if kind.across_heads else (-1,)
    if kind.centered:
        x = x - x.mean(axes, keepdim=True)
    return x * (x.square().mean(axes, keepdim=True) + eps).rsqrt() * (weight + kind.weight_offset) + bias


def _is_close(exact: Tensor, found: Tensor, dtype: torch.dtype) -> bool:
    """The module may round after each step, and a weight's gradient is a sum over all heads."""
    tolerance = (32 if dtype == torch.float32 else 4) * torch.finfo(dtype).eps * exact.abs().max().item()
    return (found.shape, found.dtype) == (exact.shape, dtype) and torch.allclose(found.double(), exact, 0, tolerance)
