"""Runs an op on one backend, and holds every byte that it could have touched to the oracle."""

import contextlib
import functools
import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

import rope_dispatch as rd
from rope_dispatch._dispatch import registry
from rope_dispatch._ops import run as running
from rope_dispatch.backends._gpu import tiling
from rope_dispatch.backends._replay.python import replayer_of
from rope_dispatch.backends.triton import replay as triton_replay

from . import oracle
from .npu import limits

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
FP8_DTYPES = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2]
FP4, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
CODE_DTYPES = [*FP8_DTYPES, torch.int8, FP4]
STYLES = ["half", "interleaved", "interleaved_to_half"]
LAYOUTS = ["thd", "bshd", "bhsd", "sbhd"]
GUARD_ELEMENTS = 64


@contextlib.contextmanager
def as_if_many_tokens():
    """Small calls take the native kernel that moves whole vectors, which otherwise needs megabytes of input."""
    with mock.patch.object(tiling, "_FEW_THREADS", 0), mock.patch.object(running, "replays", ()):
        yield


def shape_in(layout, batch, sequence, heads, width):
    sizes = {"b": batch, "s": sequence, "t": batch * sequence, "h": heads, "d": width}
    return [sizes[letter] for letter in layout]


def as_array(tensor, letters):
    """A float64 copy as [batch, sequence, head, channel]."""
    letters, tensor = letters.replace("t", "s"), tensor.detach()
    tensor = bits(tensor).cpu().view(tensor.dtype) if tensor.element_size() == 1 else tensor.cpu()
    if tensor.dtype == FP4:
        codes = bits(tensor).numpy()
        tensor = torch.tensor(oracle.FP4_VALUES[np.stack([codes % 16, codes // 16], axis=-1)]).flatten(-2)
    if tensor.ndim == 5:  # paged attention's keys
        tensor = tensor.transpose(2, 3).flatten(3)
    missing = [letter for letter in "bshd" if letter not in letters]
    array = tensor.double().numpy().copy().reshape(*tensor.shape, *[1] * len(missing))
    return np.einsum(f"{letters}{''.join(missing)}->bshd", array)


def letters_of(tensor, layout):
    """A tensor that all heads share may lack their axis."""
    return layout if tensor.ndim == len(layout) else layout.replace("h", "")


def index_array(indices, like, layout=None):
    """`layout` tells M-RoPE's positions from ordinary ones."""
    if isinstance(indices, np.ndarray):
        return indices
    if layout and isinstance(indices, torch.Tensor) and indices.ndim == len(layout) - 1:
        return np.stack([index_array(axis, like) for axis in indices], axis=-1)
    if not isinstance(indices, torch.Tensor):
        indices = torch.arange(like.shape[1]) + (indices or 0)
    indices = indices.cpu().double() if indices.is_floating_point() else indices.cpu().long()
    return np.broadcast_to(indices.numpy(), like.shape[:2])


def assert_accurate(actual, letters, exact, arithmetic=torch.float32, half_precision_ulps=1, wide_ulps=4):
    """Copies are exact. Other values are within 1 ulp (fp32 and fp64: `wide_ulps`) at their pair's length."""
    got = as_array(actual, letters)
    assert got.shape == exact.values.shape
    info = max(torch.finfo(actual.dtype), torch.finfo(arithmetic), key=lambda info: info.eps)
    ulp = info.eps * 2.0 ** np.floor(np.log2(np.maximum(exact.lengths, info.tiny)))
    is_copy = exact.lengths == 0
    wanted = np.where(is_copy, torch.tensor(exact.values).to(actual.dtype).double().numpy(), exact.values)
    ulps = half_precision_ulps if info.bits == 16 else wide_ulps
    bound = np.where(is_copy | np.isinf(ulp), 0, ulp * ulps)  # an infinite bound would accept any number
    with np.errstate(invalid="ignore"):
        wrong = ~((got == wanted) | (abs(got - wanted) <= bound) | (np.isnan(got) & np.isnan(wanted)))
    assert not wrong.any(), (
        f"{wrong.sum()} wrong, from {np.argwhere(wrong)[0]}: {got[wrong][:4]} vs {wanted[wrong][:4]}"
    )


def assert_quantized(actual, letters, exact, wide_ulps, is_shift=False):
    """Each code is the nearest to some value within fp32's bound. `exact` is already divided by the scale."""
    got, name = as_array(actual, letters), name_of(actual)
    down, up = (np.floor, np.ceil) if is_shift and name in oracle.DITHERED_CODES else (np.rint, np.rint)
    with np.errstate(invalid="ignore", over="ignore"):
        slack = np.nan_to_num(exact.lengths * (wide_ulps + 1) * 2.0**-23, posinf=0)
        low = oracle.nearest_code((exact.values - slack).astype(np.float32), name, down)
        high = oracle.nearest_code((exact.values + slack).astype(np.float32), name, up)
        wrong = ~(((low <= got) & (got <= high)) | (np.isnan(got) & np.isnan(low)))
    assert not wrong.any(), f"{wrong.sum()} wrong, from {np.argwhere(wrong)[0]}: {got[wrong][:4]} vs {low[wrong][:4]}"


def name_of(tensor):
    return str(tensor.dtype).removeprefix("torch.")


class Part(NamedTuple):
    """One tensor of a cache, or a quantised output."""

    tensor: torch.Tensor
    letters: str
    scale: object = None

    @property
    def dynamic(self):
        return self.scale if isinstance(self.scale, rd.DynamicScales) else None

    def tensors(self):
        return [self.tensor] + ([self.scale.scales] if self.dynamic else [])

    def arrays(self):
        return [as_array(it, self.letters) for it in self.tensors()]

    def global_scale(self):
        return 1.0 if self.scale.global_scale is None else self.scale.global_scale.item()

    def divisors(self):
        """Those that the part now holds, in a shape that broadcasts with [page, row, head, channel]."""
        codes, *scales = self.arrays()
        if self.dynamic:
            with np.errstate(all="ignore"):
                products = scales[0].astype(np.float32) * np.float32(self.global_scale())
            return products.astype(float).repeat(codes.shape[3] // products.shape[3], axis=3)
        scale = np.ones(1) if self.scale is None else self.scale.cpu().double().numpy().reshape(-1)
        return scale.repeat(codes.shape[2] // len(scale))[:, None]

    def decoded(self):
        with np.errstate(invalid="ignore"):
            values = self.arrays()[0] * self.divisors()
        lengths = np.nan_to_num(abs(values), posinf=0)
        return oracle.copied(values) if self.scale is None else oracle.Exact(values, lengths)

    def assert_holds(self, before, new, slots, skip, wide_ulps, shifted_from=None):
        """For a quantised part. `before` is from `arrays()`, and `new` is not yet divided. A shift gives its slots."""
        if self.dynamic:
            self._assert_scales(before[1], new, slots, skip, wide_ulps, shifted_from)
        divisors = oracle.read(oracle.copied(np.broadcast_to(self.divisors(), before[0].shape)), slots).values
        with np.errstate(all="ignore"):
            new = oracle.Exact(*(np.where(divisors == 0, 0, part / divisors) for part in new))
        exact = oracle.store(before[0], oracle.Exact(new.values, abs(new.lengths)), slots, skip)
        assert_quantized(self.tensor, self.letters, exact, wide_ulps, is_shift=shifted_from is not None)

    def _assert_scales(self, before, new, slots, skip, wide_ulps, shifted_from):
        """Each is the scale of some values within fp32's bound."""
        names, rules = map(name_of, self.tensors()), (self.scale.min_scale, self.scale.power_of_two)
        form = before.shape[3], *names, *rules, self.global_scale()
        slack, got = np.nan_to_num(new.lengths * wide_ulps * 2.0**-23, posinf=0), self.arrays()[1]

        def scales(side):
            magnitudes = np.maximum(abs(new.values) + side * slack, 0)
            if shifted_from is None:
                return oracle.group_scales(magnitudes, *form)
            return oracle.shifted_scales(magnitudes, oracle.read(oracle.copied(before), shifted_from).values, *form)

        with np.errstate(all="ignore"):
            low, high = (oracle.store(before, oracle.copied(scales(side)), slots, skip).values for side in (-1, 1))
        wrong = ~(((low <= got) & (got <= high)) | (np.isnan(got) & np.isnan(low)))
        assert not wrong.any(), f"{wrong.sum()} wrong scales: {got[wrong][:4]} vs {low[wrong][:4]}"


def parts_of(cache):
    """By the name of what each stores."""
    if isinstance(cache, rd.KVCache):
        letters = "bhsd" if cache.layout == "hnd" else "bshd"[-cache.k.ndim :]
        parts = {"k": Part(cache.k, letters, cache.k_scale), "v": Part(cache.v, letters, cache.v_scale)}
    else:
        letters, is_dynamic = "bsd"[-cache.latent.ndim :], isinstance(cache.scale, rd.DynamicScales)
        parts = {"latent": Part(cache.latent, letters, cache.scale)}
        parts["k_pe"] = Part(cache.rope, letters, None if is_dynamic else cache.scale)
    present = {name: part for name, part in parts.items() if part.tensor is not None}
    return {name: it if it.tensor.element_size() == 1 else it._replace(scale=None) for name, it in present.items()}


def bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def whole_buffer(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class Snapshot:
    """The whole buffers behind some arguments."""

    def __init__(self, *arguments):
        tensors = []
        for argument in arguments:
            if isinstance(argument, rd.DynamicScales):
                tensors.append(argument)
            elif isinstance(argument, rd.KVCache):
                tensors += [argument.k, argument.v, argument.k_scale, argument.v_scale]
            elif isinstance(argument, rd.MLACache):
                tensors += [argument.latent, argument.rope, argument.scale]
            elif isinstance(argument, rd.HeadNorm):
                tensors += [argument.weight, argument.bias]
            elif isinstance(argument, rd.RopeTable):
                tensors += [argument.cos, argument.sin, argument._turns]
            elif isinstance(argument, torch.Tensor) and argument.layout == torch.strided:
                tensors.append(argument)
        tensors += [it for own in tensors if isinstance(own, rd.DynamicScales) for it in (own.scales, own.global_scale)]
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

    def assert_accurate(self, actual, letters, exact, source, norm=None, table=None, more_ulps=0):
        arithmetic = torch.float64 if source.dtype == torch.float64 else torch.float32
        half_precision_ulps = 3 if self.name == "ascend" else 1
        assert_accurate(actual, letters, exact, arithmetic, half_precision_ulps, wide_ulps(norm, table) + more_ulps)

    def assert_output(self, source, output, letters, exact, target, norm=None, table=None, scale=None):
        """`target` is the tensor that must have been returned, or None if that must be new."""
        assert output is not source if target is None else output is target
        assert (output.shape[:-1], output.device) == (source.shape[:-1], source.device)
        assert target is not None or output.dtype == source.dtype
        # Where a bad index makes some of a head's channels NaN, a transform or a scale may spread that to the others.
        spreads = hadamard_of(table) or isinstance(scale, rd.DynamicScales)
        is_bad, got = np.isnan(exact.values).any((2, 3)) & bool(spreads), as_array(output, letters)
        if output.element_size() > 1:
            exact.values[is_bad[..., None, None] & np.isnan(got)] = np.nan
            return self.assert_accurate(output, letters, exact, source, norm, table)
        assert (np.isnan(got) if output.dtype in FP8_DTYPES else got == 0)[np.isnan(exact.values)].all()
        if got.size:
            part, places = Part(output, letters, scale), np.arange(is_bad.size).reshape(is_bad.shape)
            part.assert_holds(part.arrays(), exact, places, is_bad, wide_ulps(norm, table))

    def assert_stored(
        self, part, before, new, slots, skip, source, norm=None, table=None, more_ulps=0, shifted_from=None
    ):
        if part.tensor.element_size() == 1:
            return part.assert_holds(before, new, slots, skip, wide_ulps(norm, table) + more_ulps, shifted_from)
        exact = oracle.store(before[0], new, slots, skip)
        self.assert_accurate(part.tensor, part.letters, exact, source, norm, table, more_ulps)

    def assert_results(self, sources, outputs, expected, layout, options, table):
        """All three are by name. Returns the tensors that the call was to write."""
        written = []
        for name, source in sources.items():
            is_computed = options.get(f"{name}_norm") or options.get(f"{name}_factor") is not None
            is_unchanged = table is None and not is_computed and source.shape == outputs[name].shape
            target, scale = options.get(f"{name}_out", None), options.get(f"{name}_scale")
            if target is None and (options.get("inplace") or is_unchanged):
                target = source
            letters, norm = letters_of(source, layout), options.get(f"{name}_norm")
            self.assert_output(source, outputs[name], letters, expected[name], target, norm, table, scale)
            written += [] if target is None else Part(target, letters, scale).tensors()
        return written

    def guarded(self, shape, dtype=torch.float32, misalign=0):
        """Random values in the middle of a larger buffer of them."""
        start, count = GUARD_ELEMENTS + misalign, math.prod(shape)
        if dtype in (FP4, torch.int8, E8M0):
            bounds = (120, 130) if dtype == E8M0 else (0, 256)
            buffer = (
                torch.randint(*bounds, [start + count + GUARD_ELEMENTS], dtype=torch.uint8).to(self.device).view(dtype)
            )
        else:
            buffer = torch.randn(start + count + GUARD_ELEMENTS, dtype=torch.float64).to(self.device, dtype)
        return buffer[start : start + count].view(shape)

    def tensor(self, values, dtype=None):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def table(self, rotary_dim, max_positions=64, style="half", axes=None, stored=True):
        return rd.RopeTable.build(rotary_dim, max_positions, style=style, axes=axes, stored=stored, device=self.device)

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
        with mock.patch.object(backend, "run", wraps=backend.run) as run, others_forbidden(resolution.backend):
            first = [None if it is None else bits(it).clone().view(it.dtype) for it in op(*args, **kwargs)]
        is_warm_up = op in (rd.append_kv, rd.append_mla) and args[2] is None  # it may have nothing to do
        if not run.called and args[0].numel() and not is_warm_up:
            assert _is_first_of_its_kind(_replay_of(resolution.backend)), f"{resolution.backend} did not serve the call"
        after_first = Snapshot(*args, *kwargs.values())
        runs_a_tape = resolution.backend in ("torch", "ascend") and self.defers_faults  # from its second replay on
        for _ in range(2 if runs_a_tape else 1):
            before.restore()
            forget_faults()
            with others_forbidden(resolution.backend):
                second = op(*args, **kwargs)
        after_first.assert_unchanged()
        for one, other in zip(first, second, strict=True):
            assert (one is None and other is None) or torch.equal(bits(one), bits(other))
        return second

    def check_rotary(self, q, k, table, positions=None, **options):
        layout = options.get("layout") or ("thd" if q.ndim == 3 else "bshd")
        call = functools.partial(self.call, rd.rotary_embedding, q, k, table, positions, **options)
        before = Snapshot(q, k, table, positions, *options.values())
        return self._check_q_and_k(call, before, q, k, layout, table, positions, options)

    def check_cos_sin(self, q, k, cos, sin, layout, **options):
        table, positions = as_table(cos, sin, options.get("style", "half"), layout)
        call = functools.partial(self.call, rd.apply_cos_sin, q, k, cos, sin, layout=layout, **options)
        before = Snapshot(q, k, cos, sin, *options.values())
        return self._check_q_and_k(call, before, q, k, layout, table, positions, options)

    def _check_q_and_k(self, call, before, q, k, layout, table, positions, options):
        sources, settings = given(q=q, k=k), (options.get("rotary_offset", 0), options.get("inverse", False))
        expected = {
            name: result_of(as_array(it, layout), name, options, table, positions, layout, *settings)
            for name, it in sources.items()
        }

        outputs = call()

        assert (outputs[1] is None) == (k is None)
        named = dict(zip("qk", outputs, strict=True))
        before.assert_unchanged(but=self.assert_results(sources, named, expected, layout, options, table))
        return outputs

    def check_append(self, k, v, cache, slots, table=None, positions=None, q=None, **options):
        layout = options.get("layout") or ("thd" if k.ndim == 3 else "bshd")
        offset = options.get("rotary_offset", 0)
        places = positions_beside(slots, cache, table, positions, as_array(k, layout), layout)
        expected = {
            name: result_of(as_array(it, layout), name, options, table, places, layout, offset)
            for name, it in given(q=q, k=k).items()
        }
        if v is not None:
            expected["v"] = normalized(as_array(v, layout), options.get("v_norm"))
        arguments = k, v, cache, slots, table, positions
        return self._check_any_append(rd.append_kv, arguments, given(q=q, k=k), expected, "k", layout, options)

    def check_append_mla(self, latent, k_pe, cache, slots, table=None, positions=None, q=None, **options):
        layout = options.get("layout") or ("thd" if slots.ndim == 1 else "bshd")
        arrays = {name: as_array(it, letters_of(it, layout)) for name, it in given(q=q, k_pe=k_pe).items()}
        rotary_dim = 0 if table is None else table.rotary_dim
        if options.get("q_nope") is not None:
            arrays["q"] = np.concatenate([as_array(options["q_nope"], layout), arrays["q"]], axis=-1)
        places = positions_beside(slots, cache, table, positions, as_array(latent, letters_of(latent, layout)), layout)
        expected = {
            name: result_of(it, name, options, table, places, layout, it.shape[-1] - rotary_dim)
            for name, it in arrays.items()
        }
        expected["latent"] = normalized(as_array(latent, letters_of(latent, layout)), options.get("latent_norm"))
        arguments = latent, k_pe, cache, slots, table, positions
        return self._check_any_append(
            rd.append_mla, arguments, given(q=q, k_pe=k_pe), expected, "k_pe", layout, options
        )

    def _check_any_append(self, op, arguments, sources, expected, key, layout, options):
        (cache, slots, table, positions), like = arguments[2:], list(expected.values())[-1].values
        parts = {} if cache is None else parts_of(cache)
        places = index_array(slots, like), unstored_tokens(table, positions, like, layout)
        old = {name: part.arrays() for name, part in parts.items()}
        before = Snapshot(*arguments, *sources.values(), *options.values())

        outputs = self.call(op, *arguments, q=sources.get("q"), **options)

        named = given(**{"q": outputs[0], key: outputs[1]})
        returned = {name: it for name, it in sources.items() if name == "q" or options.get("return_k", True)}
        assert named.keys() == returned.keys()
        written = self.assert_results(returned, named, expected, layout, options, table)
        for name, part in parts.items():
            how = arguments[0], options.get(f"{name}_norm"), table if name == key else None
            self.assert_stored(part, old[name], expected[name], *places, *how)
        before.assert_unchanged(but=[*written, *(it for part in parts.values() for it in part.tensors())])
        return outputs

    def check_mla(self, q, kv, k_pe, table, positions=None, **options):
        letters = options.get("layout") or ("thd" if q.ndim == 3 else "bshd")
        shared = as_array(k_pe, letters_of(k_pe, letters))
        arrays = as_array(q, letters), as_array(kv, letters), shared
        expected = oracle.mla(*arrays, *planes(table), index_array(positions, shared, letters), table.style, table.axes)
        before = Snapshot(q, kv, k_pe, table, positions)

        outputs = self.call(rd.mla_rope, q, kv, k_pe, table, positions, **options)

        self.assert_output(q, outputs[0], letters, expected[0], q if options.get("inplace") else None, table=table)
        for output, exact in zip(outputs[1:], expected[1:], strict=True):
            assert (output.dtype, output.device) == (q.dtype, q.device)
            self.assert_accurate(output, letters, exact, q, table=table)
        assert outputs[2].untyped_storage().data_ptr() == kv.untyped_storage().data_ptr()
        before.assert_unchanged(but=[q] if options.get("inplace") else ())
        return outputs


def forget_faults():
    """Before a call is repeated. It would raise the first one's fault, and records its own."""
    with contextlib.suppress(IndexError):
        rd.check_indices()


def positions_beside(slots, cache, table, positions, like, layout):
    """A token with a bad slot is rotated as one with a bad position is."""
    if cache is None or table is None:
        return positions
    slot_count = np.prod(next(iter(parts_of(cache).values())).arrays()[0].shape[:2])
    is_bad, places = index_array(slots, like) >= slot_count, index_array(positions, like, layout)
    return np.where(
        is_bad[..., None] if places.ndim == 3 else is_bad, np.nan if places.dtype.kind == "f" else -2, places
    )


def given(**tensors):
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def wide_ulps(norm, table):
    """The bound for fp32."""
    return (16 if norm else 4) + (4 if table is not None and table.cos is None else 0)


def as_table(cos, sin, style="half", layout=""):
    """A table and positions that stand for each token's own cos and sin."""
    tokens = cos.shape[:-1]
    if cos.ndim == len(layout):
        cos, sin = (torch.tensor(as_array(plane, layout)) for plane in (cos, sin))
        tokens = cos.shape[1:2] if layout == "thd" else cos.shape[:2]
    cos, sin = (plane.detach().flatten(0, -3 if layout and plane.ndim == 4 else -2) for plane in (cos, sin))
    return SimpleNamespace(cos=cos, sin=sin, style=style, axes=None), torch.arange(len(cos)).view(tokens)


def planes(table):
    if table.cos is None:
        return (oracle.Computed(table.frequencies.cpu().numpy(), table.max_positions, table.attention_factor),) * 2
    return table.cos.detach().cpu().double().numpy(), table.sin.detach().cpu().double().numpy()


def exact_norm(norm, width):
    weight, bias = (it if it is None else as_array(it.reshape(-1, width), "hd") for it in (norm.weight, norm.bias))
    weight = np.ones(width) if weight is None else weight + norm.weight_offset
    return oracle.Norm(weight, bias, norm.eps, norm.centered, norm.across_heads, norm.after_rotation)


def normalized(array, norm):
    return oracle.copied(array) if norm is None else oracle.normalize(array, exact_norm(norm, array.shape[-1]))


def hadamard_of(table):
    return getattr(table, "hadamard", 0)


def result_of(array, name, options, table, positions, layout, offset=0, inverse=False):
    """All the steps of the activation with this name."""
    norm, factor, size = options.get(f"{name}_norm"), options.get(f"{name}_factor"), hadamard_of(table)
    heads = oracle.hadamard(oracle.copied(array), size if inverse else 0)
    if norm is not None and not norm.after_rotation:
        heads = _normalized_again(heads, norm)
    heads = rotated(heads, table, positions, table and table.style, offset, inverse, layout=layout)
    if norm is not None and norm.after_rotation:
        heads = normalized(heads.values, norm)
    if factor is not None:
        heads = oracle.times(heads, index_array(factor, array))
    return oracle.hadamard(heads, 0 if inverse else size)


def _normalized_again(heads, norm):
    """A norm multiplies the errors that its input has."""
    result, exact = normalized(heads.values, norm), exact_norm(norm, heads.values.shape[-1])
    if not heads.lengths.any():
        return result
    inherited = heads.lengths / exact.standardized(heads.values)[1] * abs(exact.weight)
    return oracle.Exact(result.values, np.maximum(result.lengths, inherited))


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
        else oracle.is_bad(index_array(positions, like, layout), planes(table)[0])
    )


def _replay_of(name):
    """The one way in which a backend serves a call without `run`."""
    backend = registry.load_backend(name)
    extension = triton_replay.load_extension() if name == "triton" else getattr(backend, "extension", None)
    return extension or replayer_of(backend)


def _is_first_of_its_kind(replayer):
    return replayer is next((own for own in running.replays if type(own) is type(replayer)), None)


@contextlib.contextmanager
def others_forbidden(name):
    with contextlib.ExitStack() as stack:
        for other, backend in registry._loaded.items():
            if other != name:
                stack.enter_context(mock.patch.object(backend, "run", side_effect=AssertionError(f"{other} ran")))
        yield
