"""Measures one backend on the user's own hardware, against complex arithmetic in float64 on the CPU."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._api import append_kv, append_mla, apply_cos_sin, mla_rope, rotary_embedding
from .._base.checks import STYLES
from .._cache import KVCache, MLACache
from .._dispatch import BackendUnavailableError, use_backend
from .._move import move_tokens
from .._norm import HeadNorm
from .._packing import packed_positions
from .._scales import DynamicScales
from .._table import RopeTable
from ..backends._reference.codes import FP8_FORMATS

DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
_TOKENS, _POSITIONS, _SLOTS = 37, 512, 64
_ROTARY_DIMS = 128, 64, 22


class _Trial:
    """Inputs for one call, and the errors of its results."""

    def __init__(self, device: torch.device, dtype: torch.dtype, style: str, rotary_dim: int) -> None:
        self.device, self.dtype, self.rotary_dim = device, dtype, rotary_dim
        self._generator = torch.Generator().manual_seed(0)
        self.table = RopeTable.build(rotary_dim, _POSITIONS, style=style, device=device)
        self.positions = self.distinct(_POSITIONS)

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.device, self.dtype)

    def distinct(self, below: int) -> Tensor:
        return torch.randperm(below, generator=self._generator)[:_TOKENS].to(self.device)

    def turned(self, source: Tensor, offset: int = 0, inverse: bool = False) -> tuple[Tensor, Tensor]:
        """The [2, pairs] channels that the rotation writes, and the rotated pairs as complex numbers."""
        pair = torch.arange(self.rotary_dim // 2)
        reads, writes = (
            offset + (torch.stack([2 * pair, 2 * pair + 1]) if interleaved else torch.stack([pair, pair + len(pair)]))
            for interleaved in STYLES[self.table.style]
        )
        positions = self.positions.cpu()
        rows = positions[:, None] if self.table.axes is None else positions[list(self.table.axes)].T
        if self.table.cos is None and (frequencies := self.table.frequencies) is not None:
            turns = torch.exp(1j * (rows.double() * frequencies.cpu())).unsqueeze(1)
        else:
            turns = torch.complex(self.table.cos.cpu().double(), self.table.sin.cpu().double())[rows, pair].unsqueeze(1)
        if inverse:
            reads, writes, turns = writes, reads, turns.conj()
        return writes, torch.complex(source[..., reads[0]], source[..., reads[1]]) * turns

    def rotated(self, source: Tensor) -> Tensor:
        writes, pairs = self.turned(source)
        return source.index_copy(2, writes.flatten(), torch.cat([pairs.real, pairs.imag], dim=2))

    def rotation_error(self, result: Tensor, source: Tensor, offset: int = 0, inverse: bool = False) -> float:
        result, source = result.cpu().double(), source.cpu().double()
        writes, exact = self.turned(source, offset, inverse)
        info = torch.finfo(self.dtype)
        ulp = info.eps * exact.abs().clamp(min=info.tiny).log2().floor().exp2()
        errors = torch.stack([result[..., writes[0]] - exact.real, result[..., writes[1]] - exact.imag]).abs() / ulp
        rest = (slice(offset), slice(offset + self.rotary_dim, None))
        return max(errors.nan_to_num(torch.inf).max().item(), *(_copy_error(result, source, run) for run in rest))


def _copy_error(result: Tensor, source: Tensor, channels: slice = slice(None)) -> float:
    return 0.0 if torch.equal(result.cpu()[..., channels], source.cpu()[..., channels]) else torch.inf


def _rotary_embedding(trial: _Trial) -> list[float]:
    q, k, _ = trial.random(_TOKENS, 12, 128).split([8, 2, 2], dim=1)
    sources = q.clone(), k.clone()
    fresh = rotary_embedding(q, k, trial.table, trial.positions)
    rotary_embedding(q, k, trial.table, trial.positions, inplace=True)
    return list(map(trial.rotation_error, (*fresh, q, k), sources * 2))


def _apply_cos_sin(trial: _Trial) -> list[float]:
    sources = trial.random(_TOKENS, 8, 128), trial.random(_TOKENS, 2, 128)
    cos, sin = trial.table.cos[trial.positions], trial.table.sin[trial.positions]
    results = apply_cos_sin(*sources, cos, sin, layout="thd", style=trial.table.style)
    return list(map(trial.rotation_error, results, sources))


def _gradients(trial: _Trial) -> list[float]:
    width = 128 + trial.rotary_dim
    inputs = [trial.random(_TOKENS, *head).requires_grad_() for head in ((5, width), (3, 256), (1, trial.rotary_dim))]
    q, k, v = (trial.random(_TOKENS, *head) for head in ((5, width), (3, width), (3, 128)))
    k = (k * 8).round()  # so that its sum over the heads is exact in any order
    rotated, _ = rotary_embedding(inputs[0], None, trial.table, trial.positions)
    outputs = mla_rope(inputs[0], inputs[1], inputs[2], trial.table, trial.positions)
    q_gradient, kv_gradient, k_pe_gradient = torch.autograd.grad(outputs, inputs, (q, k, v))
    return [
        trial.rotation_error(torch.autograd.grad(rotated, inputs[0], q)[0], q, inverse=True),
        trial.rotation_error(q_gradient, q, offset=128, inverse=True),
        trial.rotation_error(k_pe_gradient, k[..., 128:].sum(1, keepdim=True), inverse=True),
        _copy_error(kv_gradient, torch.cat([k[..., :128], v], dim=-1)),
    ]


def _append_kv(trial: _Trial) -> list[float]:
    q, k, v = trial.random(_TOKENS, 12, 128).split([8, 2, 2], dim=1)
    cache = KVCache(*(trial.random(_SLOTS // 16, 16, 2, 128) for _ in "kv"))
    before = torch.stack([cache.k.cpu(), cache.v.cpu()]).flatten(1, 2)
    slots = trial.distinct(_SLOTS)
    rotated = append_kv(k, v, cache, slots, trial.table, trial.positions, q=q)
    after = torch.stack([cache.k.cpu(), cache.v.cpu()]).flatten(1, 2)
    stored_k, stored_v = after[:, slots.cpu()]
    before[:, slots.cpu()] = after[:, slots.cpu()]
    errors = map(trial.rotation_error, (*rotated, stored_k), (q, k, k))
    return [*errors, _copy_error(stored_v, v), _copy_error(after, before)]


def _mla_rope(trial: _Trial) -> list[float]:
    q, kv = trial.random(_TOKENS, 5, 128 + trial.rotary_dim), trial.random(_TOKENS, 3, 256)
    k_pe = trial.random(_TOKENS, 1, trial.rotary_dim)
    q_out, k, v = mla_rope(q, kv, k_pe, trial.table, trial.positions)
    unrotated_k = torch.cat([kv[..., :128], k_pe.expand(-1, 3, -1)], dim=-1)
    error = functools.partial(trial.rotation_error, offset=128)
    return [error(q_out, q), error(k, unrotated_k), _copy_error(v, kv[..., 128:])]


def _append_mla(trial: _Trial) -> list[float]:
    q, k_pe = trial.random(_TOKENS, 5, 128 + trial.rotary_dim), trial.random(_TOKENS, 1, trial.rotary_dim)
    latent, joined = trial.random(_TOKENS, 512), trial.random(_SLOTS, 512 + trial.rotary_dim)
    cache, slots = MLACache(joined[:, :512], joined[:, 512:]), trial.distinct(_SLOTS)
    q_out, _ = append_mla(latent, k_pe, cache, slots, trial.table, trial.positions, q=q)
    stored = joined.cpu()[slots.cpu()]
    errors = trial.rotation_error(q_out, q, offset=128), trial.rotation_error(stored[:, None, 512:], k_pe)
    return [*errors, _copy_error(stored[:, :512], latent)]


def _with_norm(trial: _Trial) -> list[float]:
    """With M-RoPE, and a store to each fp8 format."""
    trial.table.axes = [pair % 3 for pair in range(trial.rotary_dim // 2)]
    trial.positions = torch.stack([trial.distinct(_POSITIONS) for _ in range(3)])
    k, v = trial.random(_TOKENS, 2, trial.rotary_dim), trial.random(_TOKENS, 2, 32)
    weight = trial.random(trial.rotary_dim)
    exact = torch.nn.functional.rms_norm(k.cpu().double(), weight.shape, weight.cpu().double(), 1e-6)
    slots, scale, errors = trial.distinct(_SLOTS), torch.tensor([0.1, 0.13], device=trial.device), []
    for fp8 in FP8_FORMATS:
        tensors = [torch.zeros(_SLOTS, *new.shape[1:], dtype=torch.uint8, device=trial.device) for new in (k, v)]
        cache = KVCache(*(codes.view(fp8) for codes in tensors), k_scale=scale, v_scale=scale)
        _, keys = append_kv(k, v, cache, slots, trial.table, trial.positions, k_norm=HeadNorm(weight))
        errors.append(trial.rotation_error(keys, exact))
        for codes, new in zip(tensors, (keys, v), strict=True):
            stored = codes.cpu().view(fp8).float()[slots.cpu()] * scale.cpu()[:, None]
            half_step = 2.0 ** -(FP8_FORMATS[fp8].mantissa_bits + 1) + torch.finfo(trial.dtype).eps
            errors.append(_closeness_error(stored, new, half_step, 2e-4))
    return errors


def _normed_and_gradients(trial: _Trial, is_plain: bool) -> list[float]:
    """The reference is PyTorch's own norm and a complex product, with its own gradients.

    The norm is an RMSNorm for each head, or else a LayerNorm across heads after the rotation.
    """
    shapes = [(_TOKENS, 5, 128), *([(128,)] if is_plain else [(5, 128)] * 2)]
    inputs, incoming = [trial.random(*shape).requires_grad_() for shape in shapes], trial.random(*shapes[0])
    norm = HeadNorm(inputs[1])
    if not is_plain:
        norm = HeadNorm(inputs[1], bias=inputs[2], centered=True, across_heads=True, after_rotation=True)
    output, _ = rotary_embedding(inputs[0], None, trial.table, trial.positions, q_norm=norm)
    wide = [tensor.detach().cpu().double().requires_grad_() for tensor in inputs]
    if is_plain:
        exact = trial.rotated(torch.nn.functional.rms_norm(wide[0], shapes[1], wide[1], norm.eps))
    else:
        exact = torch.nn.functional.layer_norm(trial.rotated(wide[0]), shapes[1], wide[1], wide[2], norm.eps)
    results = output.detach(), *torch.autograd.grad(output, inputs, incoming)
    pairs = zip(results, (exact.detach(), *torch.autograd.grad(exact, wide, incoming.cpu().double())), strict=True)
    return [_closeness_error(result, wanted, torch.finfo(trial.dtype).eps, 1e-4) for result, wanted in pairs]


def _computed_angles(trial: _Trial) -> list[float]:
    """With int positions into the millions, and then with float positions on two axes."""
    q, style, errors = trial.random(_TOKENS, 3, 128), trial.table.style, []
    whole = trial.positions * 32749
    for table, positions in (
        (RopeTable.build(trial.rotary_dim, 2**24, style=style, stored=False), whole),
        (RopeTable.axial([2, trial.rotary_dim - 2], 1, style=style, stored=False), torch.stack([whole, -whole]) / 1e4),
    ):
        trial.table, trial.positions = table.to(trial.device), positions
        errors.append(trial.rotation_error(rotary_embedding(q, None, table, positions)[0], q))
    return errors


def _outputs(trial: _Trial) -> list[float]:
    """`q_nope`, a given output, a norm of the latent, and a k that only the cache gets."""
    q, nope, out = (trial.random(_TOKENS, 5, width) for width in (trial.rotary_dim, 128, 128 + trial.rotary_dim))
    latent, k_pe = trial.random(_TOKENS, 128), trial.random(_TOKENS, 1, trial.rotary_dim)
    cache, slots = MLACache(trial.random(_SLOTS, 128), trial.random(_SLOTS, trial.rotary_dim)), trial.distinct(_SLOTS)
    options: dict[str, Any] = {"q_nope": nope, "q_out": out, "latent_norm": HeadNorm(None), "return_k": False}
    append_mla(latent, k_pe, cache, slots, trial.table, trial.positions, q=q, **options)
    exact = torch.nn.functional.rms_norm(latent.cpu().double(), [128], eps=1e-6)
    return [
        trial.rotation_error(out, torch.cat([nope, q], dim=2), offset=128),
        trial.rotation_error(cache.rope.cpu()[slots.cpu(), None], k_pe),
        _closeness_error(cache.latent.cpu()[slots.cpu()], exact, torch.finfo(trial.dtype).eps, 1e-5),
    ]


def _cache_formats(trial: _Trial) -> list[float]:
    """int8 keys and NVFP4 values, with q in fp8. They are stored, moved with a shift back to position 0, and read."""

    def zeros(width: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(_SLOTS, 2, width * dtype.itemsize, dtype=torch.uint8, device=trial.device).view(dtype)

    k, v, q_out = trial.random(_TOKENS, 2, 128), trial.random(_TOKENS, 2, 32), zeros(128, torch.float8_e4m3fn)[:_TOKENS]
    k_scale, v_scale = DynamicScales(zeros(1, torch.float32)), DynamicScales(zeros(2, torch.float8_e4m3fn))
    cache = KVCache(zeros(128, torch.int8), zeros(16, torch.float4_e2m1fn_x2), k_scale=k_scale, v_scale=v_scale)
    slots, others = trial.distinct(_SLOTS), trial.distinct(_SLOTS)
    _, rotated = append_kv(k, v, cache, slots, trial.table, trial.positions, q=k, q_out=q_out)
    move_tokens(cache, slots, others, table=trial.table, shift=-trial.positions)
    keys, values = cache.gather(others, dtype=trial.dtype)
    trial.positions = torch.zeros_like(trial.positions)
    unturned = trial.rotated(k.cpu().double())
    return [
        _closeness_error(q_out.view(torch.uint8).cpu().view(q_out.dtype), rotated, 0.07, 2e-3),
        _closeness_error(keys, unturned, 0.01, 0.05),  # two roundings, to steps of about 4 / 127
        _closeness_error(values, v, 0.25, 0.2),
    ]


def _hadamard(trial: _Trial) -> list[float]:
    """With a factor on q, and int8 outputs. The cached keys are shifted, and the gradient goes back through it all."""
    table, factor = trial.table.with_hadamard(128), trial.random(_TOKENS).float()
    q, k = trial.random(_TOKENS, 4, 128).requires_grad_(), trial.random(_TOKENS, 2, 128)
    matrix = functools.reduce(torch.kron, [torch.tensor([[1, 1], [1, -1]], dtype=torch.float64) / 2**0.5] * 7)
    wide, eps = q.detach().cpu().double().requires_grad_(), 4 * torch.finfo(trial.dtype).eps
    exact, keys = trial.rotated(wide) * factor.cpu()[:, None, None] @ matrix, trial.rotated(k.cpu().double()) @ matrix

    codes, scales = torch.zeros_like(k, dtype=torch.int8), torch.zeros(_TOKENS, 2, 2, device=trial.device)
    options: dict[str, Any] = {"q_factor": factor, "k_out": codes, "k_scale": DynamicScales(scales)}
    with torch.no_grad():
        result, _ = rotary_embedding(q, k, table, trial.positions, **options)
    (gradient,) = torch.autograd.grad(rotary_embedding(q, None, table, trial.positions, q_factor=factor)[0], q, result)
    cache, slots = KVCache(trial.random(_SLOTS, 2, 128), None), trial.distinct(_SLOTS)
    append_kv(k, None, cache, slots, table, torch.zeros_like(slots), k_out=torch.empty_like(k))
    move_tokens(cache, slots, table=table, shift=trial.positions)
    return [
        _closeness_error(result, exact.detach(), eps, 1e-5),
        _closeness_error(gradient, torch.autograd.grad(exact, wide, result.cpu().double())[0], eps, 1e-4),
        _closeness_error(codes.cpu() * scales.cpu().repeat_interleave(64, dim=2), keys, 0, 0.025),  # half a step
        _closeness_error(cache.k.cpu()[slots.cpu()], keys, eps, 4 * eps),
    ]


def _indices(trial: _Trial) -> list[float]:
    """Two prompts and some padding, in pages of 8 rows. The second prompt is longer than a ring of 16."""
    bounds, offsets = torch.tensor([[0, 5, 305], [3, 0, 0]], dtype=torch.int32, device=trial.device)
    positions, rows = packed_positions(bounds, 307, offsets[:2])
    cache = KVCache(trial.random(_SLOTS // 8, 8, 1, 2), None)
    page_table = torch.tensor([[6, -1], [2, 3]], device=trial.device)
    slots = cache.slots(positions, page_table=page_table, rows=rows, window=16)
    in_ring = [16 + position % 16 for position in range(284, 300)]
    return [
        _copy_error(positions, torch.tensor([*range(3, 8), *range(300), -1, -1])),
        _copy_error(slots, torch.tensor([*range(51, 56), *[-1] * 284, *in_ring, -1, -1])),
    ]


def _closeness_error(result: Tensor, expected: Tensor, relative: float, absolute: float) -> float:
    return 0.0 if torch.allclose(result.cpu().double(), expected.cpu().double(), relative, absolute) else torch.inf


OPS: dict[str, Callable[[_Trial], list[float]]] = {
    "rotary_embedding": _rotary_embedding,
    "apply_cos_sin": _apply_cos_sin,
    "append_kv": _append_kv,
    "mla_rope": _mla_rope,
    "append_mla": _append_mla,
    "norm+fp8+mrope": _with_norm,
    "gradients": lambda trial: _gradients(trial) + _normed_and_gradients(trial, is_plain=True),
    "layer_norm": functools.partial(_normed_and_gradients, is_plain=False),
    "computed_angles": _computed_angles,
    "outputs": _outputs,
    "cache_formats": _cache_formats,
    "hadamard+int8": _hadamard,
    "indices": _indices,
}


def fp32_bound(op: str) -> int:
    return 16 if OPS[op] is _with_norm else 8 if OPS[op] is _computed_angles else 4


def worst_error(op: str, backend: str, device: torch.device, dtype: torch.dtype) -> float | None:
    """In ulp, over every style and a full, a partial and an odd rotation. None if the backend declines them all."""
    errors = []
    # Triton compiles for each pair of a style and a width, so each dtype takes a different third of the pairs.
    for place, style in enumerate(STYLES, start=list(DTYPES.values()).index(dtype)):
        with use_backend(backend), contextlib.suppress(BackendUnavailableError):
            errors += OPS[op](_Trial(device, dtype, style, _ROTARY_DIMS[place % len(_ROTARY_DIMS)]))
    return max(errors, default=None)
