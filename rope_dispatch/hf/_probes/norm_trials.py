"""Runs a copy of a norm beside the formula that it may compute."""

import functools
import itertools
import math
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...backends._torch.internals import own_parameters
from .._common.findings import UnprovenError
from .._common.norm_kind import NormKind
from .isolation import seeded


class _Trial(NamedTuple):
    leading: tuple[int, ...]  # the axes of the heads before the norm's own
    scale: float
    dtype: torch.dtype


# At the smallest scale eps decides the result. No count of rows is 1 or a multiple of 16, which Triton compiles apart.
_TRIALS = [
    _Trial((2, 5, 3), 1.0, torch.float32),
    _Trial((2, 3, 9), 1e-4, torch.float32),
    _Trial((7, 2), 300.0, torch.float32),
    _Trial((1, 1, 3), 1.0, torch.float32),
    _Trial((2, 5, 3), 1.0, torch.bfloat16),
]
# A module without weights may take any width. One that works in groups of channels differs at one of these.
_WIDTHS = (24,), (640,)
_TINY = 2.0**-40  # its square is lost beside any eps


class CannotRunError(UnprovenError):
    """The norm raised, as a device's kernel does on the CPU."""


class SideEffectError(UnprovenError):
    """The norm changes something that a fused call would not."""


def specimen(kind: NormKind, eps: float, parameters: list[Tensor]) -> nn.Module:
    """A module with the kind's settings, and nothing else of the one that it was found in."""
    module: nn.Module = object.__new__(kind.cls)
    nn.Module.__init__(module)
    vars(module).update(kind.settings, **({} if kind.eps is None else {kind.eps: eps}))
    vars(module).update({name: MethodType(function, module) for name, function in kind.methods})
    own_parameters(module).update(zip(kind.parameter_names, parameters, strict=True), **dict.fromkeys(kind.unset))
    return module


def measured_eps(kind: NormKind, device: torch.device) -> float | None:
    """A norm divides tiny values by the root of its eps. None if the result shows that this is no norm."""
    shape = kind.shape or _WIDTHS[0]
    heads = _TINY * (-1.0) ** torch.arange(3 * math.prod(shape), dtype=torch.float32).view(1, 3, *shape)
    neutral = [1 - kind.weight_offset, 0.0][: len(kind.parameter_names)]
    parameters = [torch.full(shape, value, dtype=torch.float32, device=device) for value in neutral]
    norm = _callable(kind, 0.0, parameters)
    result = _guarded(lambda: norm(heads.to(device)))
    if not isinstance(result, Tensor) or result.shape != heads.shape:
        return None
    eps = (_TINY / result.detach().cpu().double().flatten()[0]).square().item()
    return float(f"{eps:.6g}") if 1e-20 < eps < 0.1 else None


def passes_trials(kind: NormKind, eps: float, device: torch.device, in_fp32: bool) -> bool:
    """Those in fp32, or those in narrower dtypes."""
    trials, epsilons = _TRIALS, [eps, 0.3]
    if kind.eps is None:  # it might depend on the dtype, or be a floor and not a term
        dtypes = torch.float32, torch.bfloat16, torch.float16
        scales = (max(eps**0.5, torch.finfo(dtype).tiny * 8) for dtype in dtypes)
        trials, epsilons = [*trials, *map(_Trial, itertools.repeat((2, 5, 3)), scales, dtypes)], [eps]
    trials = [trial for trial in trials if (trial.dtype is torch.float32) == in_fp32]
    cases = itertools.product([kind.shape] if kind.shape else _WIDTHS, epsilons, (False, True), trials)
    return all(_agrees(kind, device, *case) for case in cases)


def run_again(kind: NormKind, eps: float, device: torch.device) -> None:
    """Repeats a trial in each mode, which adds nothing to a cache."""
    for training in (False, True):
        _agrees(kind, device, kind.shape or _WIDTHS[0], eps, training, _TRIALS[0])


def _callable(kind: NormKind, eps: float, parameters: list[Tensor], training: bool = False) -> Callable[..., Any]:
    if kind.function is not None:
        return kind.function
    module = specimen(kind, eps, parameters)
    module.training = training

    def run(heads: Tensor) -> Any:
        before, result = vars(module).copy(), module.forward(heads)
        if any(name not in before or before[name] is not value for name, value in vars(module).items()):
            raise SideEffectError
        return result

    return run


def _guarded(run: Callable[[], Any]) -> Any:
    try:
        return run()
    except SideEffectError:
        raise
    except (AttributeError, TypeError, UnprovenError):  # no other device would do better
        return None
    except Exception as error:  # model code may raise anything at shapes that it never meets
        raise CannotRunError(type(error).__name__) from None


def _agrees(
    kind: NormKind, device: torch.device, shape: tuple[int, ...], eps: float, training: bool, trial: _Trial
) -> bool:
    leading, scale, dtype = trial
    draw = functools.partial(torch.randn, dtype=torch.float32, generator=seeded())
    heads = scale * draw(*leading[: 4 - len(shape)], *shape)
    drawn = [tensor.to(dtype) for tensor in (heads, *(draw(shape) for _ in kind.parameter_names))]
    incoming = (draw(heads.shape) * (scale if dtype is torch.float16 else 1)).to(dtype)
    originals = [tensor.double().requires_grad_() for tensor in drawn]
    exact = _formula(kind, eps, *originals)
    expected = [exact, originals[0], *torch.autograd.grad(exact, originals, incoming.double())]
    inputs = [tensor.to(device).requires_grad_() for tensor in drawn]

    def run() -> list[Tensor] | None:
        result = _callable(kind, eps, inputs[1:], training)(inputs[0])
        if not isinstance(result, Tensor) or not _is_close(exact, result, dtype):
            return None
        # The incoming gradient is this trial's own, since a kernel may overwrite it.
        return [result, inputs[0], *torch.autograd.grad(result, inputs, incoming.to(device))]

    found = _guarded(run)
    return found is not None and all(map(_is_close, expected, found, itertools.repeat(dtype)))


def _formula(kind: NormKind, eps: float, x: Tensor, weight: Tensor | float = 1, bias: Tensor | float = 0) -> Tensor:
    axes = (-2, -1) if kind.across_heads else (-1,)
    if kind.centered:
        x = x - x.mean(axes, keepdim=True)
    return x * (x.square().mean(axes, keepdim=True) + eps).rsqrt() * (weight + kind.weight_offset) + bias


def _is_close(exact: Tensor, found: Tensor, dtype: torch.dtype) -> bool:
    """The module may round after each step, and a weight's gradient is a sum over all heads."""
    tolerance = (32 if dtype == torch.float32 else 4) * torch.finfo(dtype).eps * exact.abs().max().item()
    is_alike = (found.shape, found.dtype) == (exact.shape, dtype)
    return is_alike and torch.allclose(found.detach().cpu().double(), exact, 0, tolerance)
