"""What a probe finds that a norm computes, and the parts of a module that it goes by."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import nn

from ...backends._torch.internals import PLAIN_TENSORS, own_buffers, own_parameters

OF_EVERY_MODULE = {*vars(nn.Module()), "_is_hf_initialized"}  # the attributes that are no setting of a norm
PLAIN_TYPES = bool, int, float, str, tuple, torch.dtype, type(None)


class NormKind(NamedTuple):
    """A module or a function that computes a `HeadNorm`. `weight`, `eps` and `bias` are the names of its attributes."""

    cls: type[Any]
    weight: str | None
    eps: str | None
    weight_offset: float
    settings: tuple[tuple[str, Any], ...]  # its other attributes, as they were when it was probed
    bias: str | None = None
    centered: bool = False
    across_heads: bool = False  # whether the means cover both axes of `shape`
    shape: tuple[int, ...] = ()  # the last axes of its input, if it fixes them
    unset: tuple[str, ...] = ()  # its parameters that were None
    fixed_eps: float = 0.0  # as measured in fp32 and narrower dtypes, where no attribute holds it
    methods: tuple[tuple[str, Callable[..., Any]], ...] = ()  # those that were bound to the instance
    function: Callable[..., Any] | None = None
    is_fp32_only: bool = False  # as where a kernel lacks bf16. Only a probe during a call gives such a kind

    @property
    def parameter_names(self) -> list[str]:
        return [name for name in (self.weight, self.bias) if name is not None]

    def eps_of(self, norm: object) -> Any:
        return self.fixed_eps if self.eps is None else getattr(norm, self.eps)


# Stands for a norm that only a call can prove: a device's kernel, a wrapped norm, or one whose weight is sharded.
UNPROVEN = NormKind(nn.Module, None, None, 0.0, ())


@functools.lru_cache(256)
def _own_names(names: tuple[str, ...]) -> tuple[str, ...]:
    """The functions below may run at each call of a layer, and most of a module's attributes are torch's."""
    return tuple(sorted(set(names) - OF_EVERY_MODULE))


def settings_of(module: nn.Module) -> tuple[tuple[str, Any], ...]:
    state = vars(module).items()
    return tuple([item for item in state if item[0] not in OF_EVERY_MODULE and isinstance(item[1], PLAIN_TYPES)])


def weights_of(module: nn.Module) -> dict[str, Any]:
    """Its parameters, and the plain attributes that FSDP1 puts in their place."""
    state, weights = module.__dict__, own_parameters(module)
    for name in _own_names(tuple(state)):
        if type(state[name]) in PLAIN_TENSORS:
            weights = weights | {name: state[name]}
    return weights


def bound_methods(module: nn.Module) -> dict[str, Callable[..., Any]]:
    """The functions that have been bound to this instance alone, as Liger binds its `forward`."""
    state = module.__dict__
    methods = [(name, state[name]) for name in _own_names(tuple(state)) if type(state[name]) is MethodType]
    return {name: method.__func__ for name, method in methods if method.__self__ is module}


def outline(module: nn.Module) -> tuple[object, ...]:
    """Modules with equal outlines differ in their weights alone, so one probe serves them all."""
    state = module.__dict__
    parts: list[object] = [type(module), tuple(own_buffers(module))]
    for name in _own_names(tuple(state)):
        if type(value := state[name]) not in PLAIN_TENSORS:
            parts += name, repr(value) if isinstance(value, PLAIN_TYPES) else None
    # FSDP1 holds a weight in other places in a checkpoint's recomputation than in its forward pass.
    shapes = [(name, getattr(weight, "shape", None)) for name, weight in weights_of(module).items()]
    return *parts, frozenset(shapes)


def member_of(owner: Any, path: str) -> Any:
    """What a dotted path of attributes leads to, or None."""
    for name in path.split("."):
        owner = getattr(owner, name, None)
    return owner
