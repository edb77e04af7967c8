"""Small calls that stand for a real one, and what a function or a reading makes of them."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..._base.checks import INDEX_DTYPES, STYLES
from .._common.findings import Reading
from .._run.forms import Form, arguments_of, integers_in, tensors_in, with_tensors
from .._run.planes import planes_of, sources_of
from .._run.plans import Plan
from .isolation import seeded

Positions = Literal["valid", "negative", "too large"]
Memory = Literal["dense", "transposed", "with gaps"]


def shrunk(form: Form, thresholds: set[int], step: int, keeps_small_gaps: bool) -> Form:
    """The form with fewer tokens and heads, and the same channels.

    Sizes that were equal stay so, and all keep their order, among themselves and beside the call's options and
    the `thresholds`. So the function takes the same branches, and a kernel that checks no shape stays within its
    tensors. `step` is the distance that two neighbouring sizes get.
    """
    tensors = tensors_in(form)
    fixed = {1, 2, *thresholds, *map(abs, integers_in(form))}
    for shape, dtype in tensors:  # a table's columns may lie before one or two last axes of size 2
        if dtype not in INDEX_DTYPES and len(shape) > 1 and shape[-1] == 2:
            fixed.add(shape[-3] if shape[-2] == 2 and len(shape) > 2 else shape[-2])
    sizes = {size for shape, dtype in tensors for size in (shape if dtype in INDEX_DTYPES else shape[:-1])}
    small, previous = {0: 0}, 0
    for size in sorted((sizes | fixed) - {0}):
        new = small[previous] + (min(size - previous, step) if keeps_small_gaps else step)
        small[size], previous = size if size in fixed else min(size, new) if size < max(fixed) else new, size
    return resized(form, small)


def resized(form: Form, sizes: dict[int, int]) -> Form:
    def resize(shape: torch.Size, dtype: torch.dtype) -> tuple[torch.Size, torch.dtype]:
        count = len(shape) - (dtype not in INDEX_DTYPES)
        return torch.Size([sizes.get(size, size) if at < count else size for at, size in enumerate(shape)]), dtype

    return with_tensors(form, resize)


def in_float32(form: Form) -> Form:
    """Rounding to 16 bits would hide a small difference."""
    narrow = torch.float16, torch.bfloat16
    return with_tensors(form, lambda shape, dtype: (shape, torch.float32 if dtype in narrow else dtype))


class Outcome(NamedTuple):
    results: list[Tensor]
    gradients: Sequence[Tensor]
    overwritten: list[int]  # the places of the arguments that have changed


class Specimen:
    """A call with random values. No two are alike, so that a result shows which entries a function reads."""

    def __init__(self, form: Form, positions: Positions = "valid") -> None:
        self.form, self.shapes, generator = form, tensors_in(form), seeded()
        rows = [max(shape[:-1], default=1) for shape, dtype in self.shapes if dtype not in INDEX_DTYPES]
        self.tensors = [
            _indices(generator, shape, dtype, rows, positions)
            if dtype in INDEX_DTYPES
            else _uniform(generator, shape, dtype)
            for shape, dtype in self.shapes
        ]

    def outcome(
        self,
        function: Callable[..., Any],
        device: torch.device,
        learned: Sequence[int] = (),
        memory: Memory = "dense",
        autocast: torch.dtype | None = None,
    ) -> Outcome:
        """With the gradients of the tensors at the places `learned`. It raises whatever the function does."""
        leaves = [it.to(device, copy=True).requires_grad_(at in learned) for at, it in enumerate(self.tensors)]
        given = [_laid_out(leaf, memory) for leaf in leaves]
        args, kwargs = arguments_of(self.form, given)
        with torch.set_grad_enabled(bool(learned)), _autocast(device, autocast):
            returned = function(*args, **kwargs)
        results = list(returned) if isinstance(returned, tuple | list) and len(returned) == 2 else [returned]
        if not all(type(result) is Tensor and result.device == leaves[0].device for result in results):
            return Outcome([], [], [])
        values = [result.detach().to("cpu", copy=True) for result in results]
        changed = [at for at, it in enumerate(given) if not torch.equal(it.detach().cpu(), self.tensors[at])]
        if not learned or not all(result.requires_grad for result in results):
            return Outcome(values, [], changed)
        weights = [_uniform(seeded(at + 1), it.shape, it.dtype).to(device) for at, it in enumerate(results)]
        gradients = torch.autograd.grad(results, [leaves[at] for at in learned], weights, materialize_grads=True)
        return Outcome(values, [gradient.cpu() for gradient in gradients], changed)

    def expected(self, reading: Reading, with_gradients: bool = False) -> Outcome:
        """What a launch by this reading gives."""
        plan, cpu = Plan(reading, self.shapes), torch.device("cpu")
        if with_gradients:
            leaves = [self.tensors[at].clone().requires_grad_() for at in reading.heads]
        else:
            leaves = [self.tensors[at] for at in reading.heads]
        planes = planes_of(*sources_of(reading, self.tensors), reading, plan.length, plan.spec.dtype, cpu)
        results = [_rotated(plan, *planes, heads) for heads in leaves]
        if not with_gradients:
            return Outcome(results, [], [])
        weights = [_uniform(seeded(at + 1), it.shape, it.dtype) for at, it in enumerate(results)]
        return Outcome(results, torch.autograd.grad(results, leaves, weights), [])


def _rotated(plan: Plan, cos: Tensor, sin: Tensor, given: Tensor) -> Tensor:
    """The formula behind `LaunchSpec.launch`, which takes much longer to check its arguments."""
    spec = plan.spec
    heads = given.unflatten(-1, (plan.head_count, -1)) if given.ndim < len(spec.layout) else given
    planes = torch.stack((cos, sin)).double()
    if cos.ndim < heads.ndim:  # they have no axis for the heads
        planes = planes.unsqueeze(1) if cos.ndim < heads.ndim - 1 else planes
        planes = planes.transpose(1, 2) if spec.layout == "sbhd" else planes
        planes = planes.unsqueeze(1 + spec.layout.index("h"))
    reads, writes = STYLES[spec.style]
    (x_cos, x_sin), (y_cos, y_sin) = _channels(planes, writes) if spec.by_channel else (planes, planes)
    after = heads.shape[-1] - spec.offset - spec.rotary_dim
    parts = list(heads.double().split([spec.offset, spec.rotary_dim, after], -1))
    x, y = _channels(parts[1], reads)
    parts[1] = torch.stack((x * x_cos - y * x_sin, y * y_cos + x * y_sin), -1 if writes else -2).flatten(-2)
    return torch.cat(parts, -1).reshape(given.shape).to(plan.reading.dtype)


def _channels(pairs: Tensor, are_interleaved: bool) -> Sequence[Tensor]:
    return (pairs[..., ::2], pairs[..., 1::2]) if are_interleaved else pairs.chunk(2, -1)


def _uniform(generator: torch.Generator, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Neither a product of two values nor a sum of two products exceeds 1."""
    if dtype.is_complex:
        return torch.view_as_complex(_uniform(generator, torch.Size((*shape, 2)), torch.float32)).to(dtype)
    return (1.4 * torch.rand(shape, dtype=torch.float32, generator=generator) - 0.7).to(dtype)


def _indices(
    generator: torch.Generator, shape: torch.Size, dtype: torch.dtype, rows: list[int], positions: Positions
) -> Tensor:
    """`rows` has each tensor's longest axis. The last is a table's, in every call that looks rows up."""
    indices = torch.randint(rows[-1], shape, generator=generator, dtype=dtype)
    if positions == "too large":
        indices.view(-1)[-1] = max(rows)
    return indices - rows[-1] if positions == "negative" else indices


def _laid_out(tensor: Tensor, memory: Memory) -> Tensor:
    """A copy, which a function may overwrite even if it records a gradient."""
    if memory == "with gaps" and tensor.ndim:
        return torch.cat((tensor, tensor), -1)[..., : tensor.shape[-1]]
    if memory == "transposed" and tensor.ndim > 2:
        return tensor.transpose(-2, -3).clone(memory_format=torch.contiguous_format).transpose(-2, -3)
    return tensor.clone()


def _autocast(device: torch.device, dtype: torch.dtype | None) -> contextlib.AbstractContextManager[Any]:
    if dtype is None and not torch.is_autocast_enabled(device.type):
        return contextlib.nullcontext()
    return torch.autocast(device.type, dtype, enabled=dtype is not None)
