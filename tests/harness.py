"""Runs an op on one backend, and holds every byte that it could have touched to the oracle."""

import contextlib
import math
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch

import rope_dispatch as rd
from rope_dispatch import _registry

from . import oracle

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
STYLES = ["half", "interleaved", "interleaved_to_half"]
LAYOUTS = ["thd", "bshd", "bhsd", "sbhd"]
GUARD_ELEMENTS = 64


def shape_in(layout, batch, sequence, heads, width):
    sizes = {"b": batch, "s": sequence, "t": batch * sequence, "h": heads, "d": width}
    return [sizes[letter] for letter in layout]


def as_array(tensor, letters):
    """A float64 copy as [batch, sequence, head, channel]."""
    letters = letters.replace("t", "s")
    missing = [letter for letter in "bshd" if letter not in letters]
    array = tensor.detach().cpu().double().numpy().copy().reshape(*tensor.shape, *[1] * len(missing))
    return np.einsum(f"{letters}{''.join(missing)}->bshd", array)


def index_array(indices, like):
    if not isinstance(indices, torch.Tensor):
        indices = torch.arange(like.shape[1]) + (indices or 0)
    return np.broadcast_to(indices.cpu().long().numpy(), like.shape[:2])


def assert_accurate(actual, letters, exact, arithmetic=torch.float32, half_precision_ulps=1):
    """Copies are exact. Rotated values are within 1 ulp (fp32 and fp64: 4) at their pair's length."""
    got = as_array(actual, letters)
    assert got.shape == exact.values.shape
    info = max(torch.finfo(actual.dtype), torch.finfo(arithmetic), key=lambda info: info.eps)
    ulp = info.eps * 2.0 ** np.floor(np.log2(np.maximum(exact.lengths, info.tiny)))
    is_copy = exact.lengths == 0
    wanted = np.where(is_copy, torch.tensor(exact.values).to(actual.dtype).double().numpy(), exact.values)
    bound = np.where(is_copy, 0, ulp * (half_precision_ulps if info.bits == 16 else 4))
    with np.errstate(invalid="ignore"):
        wrong = ~((got == wanted) | (abs(got - wanted) <= bound) | (np.isnan(got) & np.isnan(wanted)))
    assert not wrong.any(), (
        f"{wrong.sum()} wrong, from {np.argwhere(wrong)[0]}: {got[wrong][:4]} vs {wanted[wrong][:4]}"
    )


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
                tensors += [argument.k, argument.v]
            elif isinstance(argument, rd.RopeTable):
                tensors += [argument.cos, argument.sin]
            elif isinstance(argument, torch.Tensor) and argument.layout == torch.strided:
                tensors.append(argument)
        tensors = [tensor for tensor in tensors if not tensor.is_meta]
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

    def assert_accurate(self, actual, letters, exact, source):
        arithmetic = torch.promote_types(source.dtype, torch.float32)
        assert_accurate(actual, letters, exact, arithmetic, 3 if self.name == "ascend" else 1)

    def assert_output(self, source, output, letters, exact, is_source):
        assert (output is source) == is_source
        assert (output.shape, output.dtype, output.device) == (source.shape, source.dtype, source.device)
        self.assert_accurate(output, letters, exact, source)

    def guarded(self, shape, dtype=torch.float32, misalign=0):
        """Random values in the middle of a larger buffer of them."""
        start, count = GUARD_ELEMENTS + misalign, math.prod(shape)
        buffer = torch.randn(start + count + GUARD_ELEMENTS, dtype=torch.float64).to(self.device, dtype)
        return buffer[start : start + count].view(shape)

    def tensor(self, values, dtype=None):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def table(self, rotary_dim, max_positions=64, style="half"):
        return rd.RopeTable.build(rotary_dim, max_positions, style=style, device=self.device)

    def positions(self, *shape, below=64, dtype=torch.int64):
        return torch.randint(0, below, shape, dtype=dtype).to(self.device)

    def slots(self, *shape, below, dtype=torch.int64):
        return torch.randperm(below, dtype=dtype)[: math.prod(shape)].view(shape).to(self.device)

    def call(self, op, *args, **kwargs):
        """Run twice from the same state, since a backend may replay the second call without validating it."""
        kwargs["backend"] = self.backend
        resolution = rd.explain(op, *args, **kwargs)
        assert resolution.backend == self.name or (self.name == "ascend" and "npu_" in resolution.rejected["ascend"])
        before = Snapshot(*args, *kwargs.values())
        backend = _registry.load_backend(resolution.backend)
        with mock.patch.object(backend, "run", wraps=backend.run) as run, _others_forbidden(resolution.backend):
            first = [None if output is None else output.clone() for output in op(*args, **kwargs)]
        assert run.called or self.name in ("cuda", "hip") or not args[0].numel()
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
        expected = [rotated(as_array(source, letters), table, positions, *settings) for source in sources]
        before = Snapshot(q, k, table, positions)

        outputs = self.call(rd.rotary_embedding, q, k, table, positions, **options)

        assert (outputs[1] is None) == (k is None)
        for source, output, exact in zip(sources, outputs, expected, strict=False):
            self.assert_output(source, output, letters, exact, options.get("inplace", False))
        before.assert_unchanged(but=sources if options.get("inplace") else ())
        return outputs

    def check_cos_sin(self, q, k, cos, sin, layout, **options):
        sources = [q] if k is None else [q, k]
        table, positions = as_table(cos, sin)
        settings = (options.get("style", "half"), options.get("rotary_offset", 0))
        expected = [rotated(as_array(source, layout), table, positions, *settings) for source in sources]
        before = Snapshot(q, k, cos, sin)

        outputs = self.call(rd.apply_cos_sin, q, k, cos, sin, layout=layout, **options)

        for source, output, exact in zip(sources, outputs, expected, strict=False):
            self.assert_output(source, output, layout, exact, options.get("inplace", False))
        before.assert_unchanged(but=sources if options.get("inplace") else ())

    def check_append(self, k, v, cache, slots, table=None, positions=None, q=None, **options):
        letters = options.get("layout") or ("thd" if k.ndim == 3 else "bshd")
        sources = [k] if q is None else [q, k]
        arrays, values = [as_array(source, letters) for source in sources], as_array(v, letters)
        if table is None:
            expected, skip = [oracle.copied(array) for array in arrays], np.zeros(values.shape[:2], bool)
        else:
            settings = (table.style, options.get("rotary_offset", 0))
            expected = [rotated(array, table, positions, *settings) for array in arrays]
            skip = oracle.is_bad(index_array(positions, values), table.cos)
        cache_letters = "bhsd" if cache.layout == "hnd" else "bshd"[-cache.k.ndim :]
        stored = [
            oracle.store(as_array(tensor, cache_letters), new, index_array(slots, values), skip)
            for tensor, new in ((cache.k, expected[-1]), (cache.v, oracle.copied(values)))
        ]
        before = Snapshot(q, k, v, cache, slots, table, positions)

        outputs = self.call(rd.append_kv, k, v, cache, slots, table, positions, q=q, **options)

        assert (outputs[0] is None) == (q is None)
        for source, output, exact in zip(sources, outputs[-len(sources) :], expected, strict=True):
            self.assert_output(source, output, letters, exact, options.get("inplace", False) or table is None)
        for tensor, exact in zip((cache.k, cache.v), stored, strict=True):
            self.assert_accurate(tensor, cache_letters, exact, k)
        before.assert_unchanged(but=[cache.k, cache.v, *(sources if options.get("inplace") else ())])
        return outputs

    def check_mla(self, q, kv, k_pe, table, positions=None, **options):
        letters = options.get("layout") or ("thd" if q.ndim == 3 else "bshd")
        shared = as_array(k_pe, letters if k_pe.ndim == q.ndim else letters.replace("h", ""))
        arrays = as_array(q, letters), as_array(kv, letters), shared
        expected = oracle.mla(*arrays, *planes(table), index_array(positions, shared), table.style)
        before = Snapshot(q, kv, k_pe, table, positions)

        outputs = self.call(rd.mla_rope, q, kv, k_pe, table, positions, **options)

        self.assert_output(q, outputs[0], letters, expected[0], options.get("inplace", False))
        for output, exact in zip(outputs[1:], expected[1:], strict=True):
            assert (output.dtype, output.device) == (q.dtype, q.device)
            self.assert_accurate(output, letters, exact, q)
        assert outputs[2].untyped_storage().data_ptr() == kv.untyped_storage().data_ptr()
        before.assert_unchanged(but=[q] if options.get("inplace") else ())
        return outputs


def as_table(cos, sin):
    """A table and positions that stand for each token's own cos and sin."""
    positions = torch.arange(cos[..., 0].numel()).view(cos.shape[:-1])
    return rd.RopeTable(cos.detach().flatten(0, -2), sin.detach().flatten(0, -2)), positions


def planes(table):
    return table.cos.detach().cpu().double().numpy(), table.sin.detach().cpu().double().numpy()


def rotated(array, table, positions, *settings):
    return oracle.rotate(array, *planes(table), index_array(positions, array), *settings)


@contextlib.contextmanager
def _others_forbidden(name):
    with contextlib.ExitStack() as stack:
        for other, backend in _registry._loaded.items():
            if other != name:
                stack.enter_context(mock.patch.object(backend, "run", side_effect=AssertionError(f"{other} ran")))
        yield
