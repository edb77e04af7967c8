"""Recognises an RMSNorm module by running a copy of it beside the formula."""

import copy
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..backends._support.torch_internals import own_buffers, own_modules, own_parameters, unshare_members
from ._probe import plain_cpu

_PLAIN_TYPES = (bool, int, float, str, tuple, type(None))
# The leading axes of the heads, their scale, and their dtype. At the smallest scale eps decides the result.
_TRIALS = [
    ((2, 5, 3), 1.0, torch.float32),
    ((2, 3, 9), 1e-4, torch.float32),
    ((7, 2), 300.0, torch.float32),
    ((1, 1, 3), 1.0, torch.float32),
    ((2, 5, 3), 1.0, torch.bfloat16),
]


class NormKind(NamedTuple):
    """Where a module that computes a `HeadNorm` keeps its parts. Pickled models hold these fields in this order."""

    cls: type[nn.Module]
    weight: str
    eps: str
    weight_offset: float
    settings: tuple[tuple[str, Any], ...]  # its other attributes, as they were when it was probed


def outline(module: nn.Module) -> tuple[object, ...]:
    """Modules with equal outlines differ in their weights alone, so one probe serves them all."""
    shapes = tuple((name, None if it is None else tuple(it.shape)) for name, it in own_parameters(module).items())
    return type(module), shapes, repr(_settings(module)), len(own_buffers(module)), len(own_modules(module))


def recognise_norm(module: nn.Module) -> NormKind | None:
    weights = [(name, it) for name, it in own_parameters(module).items() if it is not None]
    if len(weights) != 1 or weights[0][1].ndim != 1 or own_buffers(module) or own_modules(module):
        return None
    ((weight, values),), settings = weights, _settings(module)
    with plain_cpu():
        for (eps, value), weight_offset in itertools.product(settings, (0.0, 1.0)):
            kind = NormKind(type(module), weight, eps, weight_offset, tuple(it for it in settings if it[0] != eps))
            if type(value) is float and all(
                _agrees(module, kind, values.shape[0], *case)
                for case in itertools.product((value, 0.3), (False, True), _TRIALS)
            ):
                return kind
    return None


def _settings(module: nn.Module) -> tuple[tuple[str, Any], ...]:
    attributes = ((name, it) for name, it in vars(module).items() if name != "training" and not name.startswith("_"))
    return tuple((name, it) for name, it in attributes if isinstance(it, _PLAIN_TYPES))


def _agrees(
    module: nn.Module,
    kind: NormKind,
    width: int,
    eps: float,
    training: bool,
    trial: tuple[tuple[int, ...], float, torch.dtype],
) -> bool:
    leading, scale, dtype = trial
    heads = (scale * torch.randn(*leading, width, dtype=torch.float32)).to(dtype).requires_grad_()
    weight = torch.randn(width, dtype=dtype).requires_grad_()
    incoming, original = torch.randn_like(heads), heads.detach().double().requires_grad_()
    exact_weight = weight.detach().double().requires_grad_()
    exact = nn.functional.rms_norm(original, [width], exact_weight + kind.weight_offset, eps)
    expected = [exact, original, *torch.autograd.grad(exact, (original, exact_weight), incoming.double())]

    double = copy.copy(module)
    unshare_members(double)
    own_parameters(double)[kind.weight] = weight
    vars(double).update({kind.eps: eps, "training": training})
    try:
        result = kind.cls.forward(double, heads)
        found = [result, heads, *torch.autograd.grad(result, (heads, weight), incoming)]
    except Exception:  # model code may raise anything at shapes that it never meets
        return False
    return all(_is_close(ours, theirs, dtype) for ours, theirs in zip(expected, found, strict=True))


def _is_close(exact: Tensor, found: Tensor, dtype: torch.dtype) -> bool:
    """The module may round after each step, and a weight's gradient is a sum over all heads."""
    tolerance = (32 if dtype == torch.float32 else 4) * torch.finfo(dtype).eps * exact.abs().max().item()
    return (found.shape, found.dtype) == (exact.shape, dtype) and torch.allclose(found.double(), exact, 0, tolerance)
