"""Holds the peers' calls to the oracle."""

import inspect

import numpy as np
import pytest
import torch

from ..support import oracle
from ..support.harness import Snapshot, as_array, bits, forget_faults

MAX_POSITIONS = 64


def cos_sin_cache(target, rotary_dim, dtype=torch.float32):
    return torch.tensor(np.hstack(oracle.build_table(rotary_dim, MAX_POSITIONS))).to(target.device, dtype)


def fused_qkv(target, tokens, heads, head_size, dtype=torch.bfloat16):
    """Flat slices of one projection."""
    return target.guarded([*tokens, sum(heads) * head_size], dtype).split([it * head_size for it in heads], -1)


def by_head(tensor, positions, head_size):
    """A copy as [batch, sequence, head, channel]."""
    return tensor.detach().reshape(-1, positions.shape[-1], tensor.numel() // positions.numel() // head_size, head_size)


def exact_rotation(tensor, positions, head_size, table, is_neox, offset=0, inverse=False):
    heads = as_array(by_head(tensor, positions, head_size), "bshd")
    cos, sin = np.split(table.detach().cpu().double().numpy(), 2, axis=1)
    rows = positions.cpu().numpy().reshape(heads.shape[:2])
    return oracle.rotate(heads, cos, sin, rows, "half" if is_neox else "interleaved", offset, inverse)


def assert_rotated(target, tensor, exact):
    target.assert_accurate(tensor.reshape(exact.values.shape), "bshd", exact, tensor)


def twice(call, *tensors):
    """A backend may replay the second call without validating it. Returns the state before it, and its result."""
    before = Snapshot(*tensors)
    call()
    after_first = Snapshot(*tensors)
    before.restore()
    forget_faults()
    result = call()
    after_first.assert_unchanged()
    return before, result


def assert_refused(error, message, function, arguments):
    tensors = [it for value in arguments.values() for it in (value if isinstance(value, tuple) else [value])]
    before = Snapshot(*tensors)
    with pytest.raises(error, match=message):
        function(**arguments)
    before.assert_unchanged()


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    assert torch.equal(bits(actual), bits(expected))


def bare_signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([it.replace(annotation=it.empty) for it in parameters]))
