"""Runs an op on one backend, and holds every byte that it could have touched to the oracle."""

import contextlib
import math
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

import rope_dispatch as rd
from rope_dispatch._dispatch import registry
from rope_dispatch._ops import run as running
from rope_dispatch.backends._native import plan
from rope_dispatch.backends.pytorch import replay as torch_replay
from rope_dispatch.backends.triton import replay as triton_replay

from . import oracle
from .npu import limits

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
FP8_DTYPES = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2]
STYLES = ["half", "interleaved", "interleaved_to_half"]
LAYOUTS = ["thd", "bshd", "bhsd", "sbhd"]
GUARD_ELEMENTS = 64


@contextlib.contextmanager
def as_if_many_tokens():
    """Small calls take the native kernel that moves whole vectors, which otherwise needs megabytes of input."""
    with mock.patch.object(plan, "_FEW_THREADS", 0), mock.patch.object(running, "replays", ()):
        yield


def shape_in(layout, batch, sequence, heads, width):
    sizes = {"b": batch, "s": sequence, "t": batch * sequence, "h": heads, "d": width}
    return [sizes[letter] for letter in layout]


def as_array(tensor, letters):
    """A float64 copy as [batch, sequence, head, channel]."""
    letters = letters.replace("t", "s")
    missing = [letter for letter in "bshd" if letter not in letters]
    array = tensor.detach().cpu().double().numpy().copy().reshape(*tensor.shape, *[1] * len(missing))
    return np.einsum(f"{letters}{''.join(missing)}->bshd", array)


def letters_of(tensor, layout):
    """A tensor that all heads share may lack their axis."""
    return layout if tensor.ndim == len(layout) else layout.replace("h", "")


def index_array(indices, like, layout=None):
    """`layout` tells M-RoPE's positions from ordinary ones."""
    if layout and isinstance(indices, torch.Tensor) and indices.ndim == len(layout) - 1:
        return np.stack([index_array(axis, like) for axis in indices], axis=-1)
    if not isinstance(indices, torch.Tensor):
        indices = torch.arange(like.shape[1]) + (indices or 0)
    return np.broadcast_to(indices.cpu().long().numpy(), like.shape[:2])


def assert_accurate(actual, letters, exact, arithmetic=torch.float32, half_precision_ulps=1, wide_ulps=4):
    """Copies are exact. Other values are within 1 ulp (fp32 and fp64: 4, or 16 with a norm) at their pair's length."""
    got = as_array(actual, letters)
    assert got.shape == exact.values.shape
    info = max(torch.finfo(actual.dtype), torch.finfo(arithmetic), key=lambda info: info.eps)
    ulp = info.eps * 2.0 ** np.floor(np.log2(np.maximum(exact.lengths, info.tiny)))
    is_copy = exact.lengths == 0
    wanted = np.where(is_copy, torch.tensor(exact.values).to(actual.dtype).double().numpy(), exact.values)
    bound = np.where(is_copy, 0, ulp * (half_precision_ulps if info.bits == 16 else wide_ulps))
    with np.errstate(invalid="ignore"):
        wrong = ~((got == wanted) | (abs(got - wanted) <= bound) | (np.isnan(got) & np.isnan(wanted)))
    assert not wrong.any(), (
        f"{wrong.sum()} wrong, from {np.argwhere(wrong)[0]}: {got[wrong][:4]} vs {wanted[wrong][:4]}"
    )


def assert_quantized(actual, letters, exact, wide_ulps):
    """Each code is the nearest to some value within fp32's bound. `exact` is already divided by the scale."""
    got, name = as_array(actual, letters), str(actual.dtype).removeprefix("torch.float8_")
    with np.errstate(invalid="ignore", over="ignore"):
        slack = np.nan_to_num(exact.lengths * (wide_ulps + 1) * 2.0**-23, posinf=0)
        low, high = (oracle.round_to_fp8((exact.values + it).astype(np.float32), name) for it in (-slack, slack))
        wrong = ~(((low <= got) & (got <= high)) | (np.isnan(got) & np.isnan(exact.values)))
    assert not wrong.any(), f"{wrong.sum()} wrong, from {np.argwhere(wrong)[0]}: {got[wrong][:4]} vs {low[wrong][:4]}"


def bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def whole_buffer(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class Snapshot:
    """The whole buffers behind some arguments."""

    def __init__(self, *arguments):
        tensors = []
        for argument in arguments:
            if isinstance(argument, rd.KVCache):
                tensors += [argument.k, argument.v, argument.k_scale, argument.v_scale]
            elif isinstance(argument, rd.MLACache):
                tensors += [argument.latent, argument.rope, argument.scale]
            elif isinstance(argument, rd.HeadNorm):
                tensors.append(argument.weight)
            elif isinstance(argument, rd.RopeTable):
                tensors += [argument.cos, argument.sin]
            elif isinstance(argument, torch.Tensor) and argument.layout == torch.strided:
                tensors.append(argument)
        tensors = [tensor for tensor in tensors if isinstance(tensor, torch.Tensor) and not tensor.is_meta]
        self.buffers = {tensor.untyped_storage().data_ptr(): whole_buffer(tensor) for tensor in tensors}
        self.saved = {address: buffer.clone() for address, buffer in self.buffers.items()}

    def restore(self):
        for address, buffer in self.buffers.items():
            buffer.copy_(self.saved[address])

    def assert_unchanged(self, but=()):
        for address, buffer in self.buffers.items():
            expected = self.saved[address].clone()
            for tensor in but:
                if tensor.untyped_storage().data_ptr() == address:
                    region = expected.view(bits(tensor).dtype)
                    region.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).copy_(bits(tensor))
            assert torch.equal(buffer, expected), "memory outside the outputs changed"


@dataclass
class Target:
    """A backend on a device."""

    name: str
    device: str
    defers_faults: bool

    @property
    def backend(self):
        """The `backend=` argument. Only the vendor's ops have limits that the suite's calls exceed."""
        return "ascend,torch" if self.name == "ascend" else self.name

    def assert_accurate(self, actual, letters, exact, source, norm=None):
        arithmetic = torch.promote_types(source.dtype, torch.float32)
        assert_accurate(actual, letters, exact, arithmetic, 3 if self.name == "ascend" else 1, 16 if norm else 4)

    def assert_output(self, source, output, letters, exact, is_source, norm=None):
        assert (output is source) == is_source
        assert (output.shape, output.dtype, output.device) == (source.shape, source.dtype, source.device)
        self.assert_accurate(output, letters, exact, source, norm)

    def assert_stored(self, cache, letters, before, new, slots, skip, scale, source, norm=None):
        if scale is not None:
            new = oracle.Exact(*(part / scale.cpu().double().numpy().reshape(-1, 1) for part in new))
        exact = oracle.store(before, new, slots, skip)
        if cache.element_size() == 1:
            assert_quantized(cache, letters, exact, 16 if norm else 4)
        else:
            self.assert_accurate(cache, letters, exact, source, norm)

    def guarded(self, shape, dtype=torch.float32, misalign=0):
        """Random values in the middle of a larger buffer of them."""
        start, count = GUARD_ELEMENTS + misalign, math.prod(shape)
        buffer = torch.randn(start + count + GUARD_ELEMENTS, dtype=torch.float64).to(self.device, dtype)
        return buffer[start : start + count].view(shape)

    def tensor(self, values, dtype=None):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def table(self, rotary_dim, max_positions=64, style="half", axes=None):
        return rd.RopeTable.build(rotary_dim, max_positions, style=style, axes=axes, device=self.device)

    def norm(self, width, dtype=torch.float32, eps=1e-6, weight_offset=0.0):
        return rd.HeadNorm(self.guarded([width], dtype), eps, weight_offset)

    def scale(self, *shape):
        return (torch.rand(shape) / 50 + 0.002).to(self.device)

    def positions(self, *shape, below=64, dtype=torch.int64):
        return torch.randint(0, below, shape, dtype=dtype).to(self.device)

    def slots(self, *shape, below, dtype=torch.int64):
        return torch.randperm(below, dtype=dtype)[: math.prod(shape)].view(shape).to(self.device)

    def _resolve(self, op, *args, **kwargs):
        backend = registry.load_backend(self.name)
        with mock.patch.object(backend, "declines", wraps=backend.declines) as declines:
            resolution = rd.explain(op, *args, **kwargs)
        if resolution.backend != self.name:
            assert self.name == "ascend" and "npu_" in resolution.rejected["ascend"], resolution
            assert not limits.must_serve(*declines.call_args.args), resolution
        return resolution

    def call(self, op, *args, **kwargs):
        """Run twice from the same state, since a backend may replay the second call without validating it."""
        kwargs["backend"] = self.backend
        resolution = self._resolve(op, *args, **kwargs)
        before = Snapshot(*args, *kwargs.values())
        backend = registry.load_backend(resolution.backend)
        with mock.patch.object(backend, "run", wraps=backend.run) as run, _others_forbidden(resolution.backend):
            first = [None if output is None else output.clone() for output in op(*args, **kwargs)]
        if not run.called and args[0].numel():
            assert running.replays[0] == _replay_of(resolution.backend), f"{resolution.backend} did not serve the call"
        after_first = Snapshot(*args, *kwargs.values())
        before.restore()
        with _others_forbidden(resolution.backend):
            second = op(*args, **kwargs)
        after_first.assert_unchanged()
        for one, other in zip(first, second, strict=True):
            assert (one is None and other is None) or torch.equal(bits(one), bits(other))
        return second

    def check_rotary(self, q, k, table, positions=None, **options):
        letters = options.get("layout") or ("thd" if q.ndim == 3 else "bshd")
        sources = [q] if k is None else [q, k]
        settings = (table.style, options.get("rotary_offset", 0), options.get("inverse", False))
        norms = [options.get("q_norm"), options.get("k_norm")]
        expected = [
            rotated(normalized(as_array(source, letters), norm), table, positions, *settings, layout=letters)
            for source, norm in zip(sources, norms, strict=False)
        ]
        before = Snapshot(q, k, table, positions, *norms)

        outputs = self.call(rd.rotary_embedding, q, k, table, positions, **options)

        assert (outputs[1] is None) == (k is None)
        for source, output, exact, norm in zip(sources, outputs, expected, norms, strict=False):
            self.assert_output(source, output, letters, exact, options.get("inplace", False), norm)
        before.assert_unchanged(but=sources if options.get("inplace") else ())
        return outputs

    def check_cos_sin(self, q, k, cos, sin, layout, **options):
        sources = [q] if k is None else [q, k]
        table, positions = as_table(cos, sin)
        settings = (options.get("style", "half"), options.get("rotary_offset", 0))
        norms = [options.get("q_norm"), options.get("k_norm")]
        expected = [
            rotated(normalized(as_array(source, layout), norm), table, positions, *settings)
            for source, norm in zip(sources, norms, strict=False)
        ]
        before = Snapshot(q, k, cos, sin, *norms)

        outputs = self.call(rd.apply_cos_sin, q, k, cos, sin, layout=layout, **options)

        for source, output, exact, norm in zip(sources, outputs, expected, norms, strict=False):
            self.assert_output(source, output, layout, exact, options.get("inplace", False), norm)
        before.assert_unchanged(but=sources if options.get("inplace") else ())

    def check_append(self, k, v, cache, slots, table=None, positions=None, q=None, **options):
        letters = options.get("layout") or ("thd" if k.ndim == 3 else "bshd")
        sources = [k] if q is None else [q, k]
        norms = [options.get("q_norm"), options.get("k_norm")][-len(sources) :]
        settings, values = (table and table.style, options.get("rotary_offset", 0)), as_array(v, letters)
        expected = [
            rotated(normalized(as_array(source, letters), norm), table, positions, *settings, layout=letters)
            for source, norm in zip(sources, norms, strict=True)
        ]
        places = index_array(slots, values), unstored_tokens(table, positions, values, letters)
        cache_letters = "bhsd" if cache.layout == "hnd" else "bshd"[-cache.k.ndim :]
        old_k, old_v = as_array(cache.k, cache_letters), as_array(cache.v, cache_letters)
        before = Snapshot(q, k, v, cache, slots, table, positions, *norms)

        outputs = self.call(rd.append_kv, k, v, cache, slots, table, positions, q=q, **options)

        assert (outputs[0] is None) == (q is None)
        for source, output, exact, norm in zip(sources, outputs[-len(sources) :], expected, norms, strict=True):
            is_source = options.get("inplace", False) or (table is None and norm is None)
            self.assert_output(source, output, letters, exact, is_source, norm)
        self.assert_stored(cache.k, cache_letters, old_k, expected[-1], *places, cache.k_scale, k, norms[-1])
        self.assert_stored(cache.v, cache_letters, old_v, oracle.copied(values), *places, cache.v_scale, k)
        before.assert_unchanged(but=[cache.k, cache.v, *(sources if options.get("inplace") else ())])
        return outputs

    def check_append_mla(self, latent, k_pe, cache, slots, table=None, positions=None, q=None, **options):
        layout = options.get("layout") or ("thd" if slots.ndim == 1 else "bshd")
        sources = [k_pe] if q is None else [q, k_pe]
        latents, style = as_array(latent, letters_of(latent, layout)), table and table.style
        expected = [
            rotated(
                as_array(it, letters_of(it, layout)),
                table,
                positions,
                style,
                it.shape[-1] - k_pe.shape[-1],
                layout=layout,
            )
            for it in sources
        ]
        places = index_array(slots, latents), unstored_tokens(table, positions, latents, layout)
        cache_letters = "bsd"[-cache.rope.ndim :]
        old_latent, old_rope = as_array(cache.latent, cache_letters), as_array(cache.rope, cache_letters)
        before = Snapshot(q, latent, k_pe, cache, slots, table, positions)

        outputs = self.call(rd.append_mla, latent, k_pe, cache, slots, table, positions, q=q, **options)

        assert (outputs[0] is None) == (q is None)
        for source, output, exact in zip(sources, outputs[-len(sources) :], expected, strict=True):
            is_source = options.get("inplace", False) or table is None
            self.assert_output(source, output, letters_of(source, layout), exact, is_source)
        self.assert_stored(cache.latent, cache_letters, old_latent, oracle.copied(latents), *places, cache.scale, k_pe)
        self.assert_stored(cache.rope, cache_letters, old_rope, expected[-1], *places, cache.scale, k_pe)
        before.assert_unchanged(but=[cache.latent, cache.rope, *(sources if options.get("inplace") else ())])
        return outputs

    def check_mla(self, q, kv, k_pe, table, positions=None, **options):
        letters = options.get("layout") or ("thd" if q.ndim == 3 else "bshd")
        shared = as_array(k_pe, letters_of(k_pe, letters))
        arrays = as_array(q, letters), as_array(kv, letters), shared
        expected = oracle.mla(*arrays, *planes(table), index_array(positions, shared, letters), table.style, table.axes)
        before = Snapshot(q, kv, k_pe, table, positions)

        outputs = self.call(rd.mla_rope, q, kv, k_pe, table, positions, **options)

        self.assert_output(q, outputs[0], letters, expected[0], options.get("inplace", False))
        for output, exact in zip(outputs[1:], expected[1:], strict=True):
            assert (output.dtype, output.device) == (q.dtype, q.device)
            self.assert_accurate(output, letters, exact, q)
        assert outputs[2].untyped_storage().data_ptr() == kv.untyped_storage().data_ptr()
        before.assert_unchanged(but=[q] if options.get("inplace") else ())
        return outputs


def as_table(cos, sin, style="half"):
    """A table and positions that stand for each token's own cos and sin."""
    positions = torch.arange(cos[..., 0].numel()).view(cos.shape[:-1])
    cos, sin = (plane.detach().flatten(0, -2) for plane in (cos, sin))
    return SimpleNamespace(cos=cos, sin=sin, style=style, axes=None), positions


def planes(table):
    return table.cos.detach().cpu().double().numpy(), table.sin.detach().cpu().double().numpy()


def norm_arguments(norm):
    return norm.weight.detach().cpu().double().numpy(), norm.eps, norm.weight_offset


def normalized(array, norm):
    return oracle.copied(array) if norm is None else oracle.normalize(array, *norm_arguments(norm))


def rotated(heads, table, positions, *settings, layout=None):
    """`heads` is an array or an `Exact`."""
    heads = heads if isinstance(heads, oracle.Exact) else oracle.copied(heads)
    if table is None:
        return heads
    positions = index_array(positions, heads.values, layout)
    return oracle.rotate(heads, *planes(table), positions, *settings, axes=table.axes)


def unstored_tokens(table, positions, like, layout):
    return (
        np.zeros(like.shape[:2], bool)
        if table is None
        else oracle.is_bad(index_array(positions, like, layout), table.cos)
    )


def _replay_of(name):
    """The one way in which a backend serves a call without `run`. Whichever replay served last comes first."""
    if name == "torch":
        return torch_replay.replay
    return (triton_replay.load_extension() if name == "triton" else registry.load_backend(name).extension).replay


@contextlib.contextmanager
def _others_forbidden(name):
    with contextlib.ExitStack() as stack:
        for other, backend in registry._loaded.items():
            if other != name:
                stack.enter_context(mock.patch.object(backend, "run", side_effect=AssertionError(f"{other} ran")))
        yield
