"""The peers' ways to pass tables, heads and norms, as views that our ops take. Nothing here copies."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._base.checks import INDEX_DTYPES, check_device, check_int, check_real, check_tensor, wrong_type
from .bridge import Group

_NEED_A_SCALE = torch.int8, torch.float4_e2m1fn_x2
_TOKEN_AXES = {1: "tokens", 2: "batch, sequence"}


def require_tensor(name: str, value: object) -> None:
    """For an argument where our ops would accept more: None for no k or no weight, or an int for a first position."""
    if not isinstance(value, Tensor):
        raise wrong_type(name, value, "a tensor")


def shape_of(name: str, value: Tensor) -> torch.Size:
    require_tensor(name, value)
    return value.shape


def check_dims(name: str, value: Tensor, *dims: str) -> torch.Size:
    """The shape of a tensor that must have these dimensions."""
    if len(shape := shape_of(name, value)) != len(dims):
        raise ValueError(f"{name} must be [{', '.join(dims)}], got {list(shape)}")
    return shape


def flag(name: str, value: object) -> bool:
    """A bool, or an int, since the peers take 0 and 1 too."""
    if not isinstance(value, int):
        raise wrong_type(name, value, "True or False")
    return bool(value)


def check_number(name: str, value: Any) -> float:
    """Checks the type alone, as a compiler may not know the value. A tensor is refused, as reading it would stall."""
    return float(value) if isinstance(value, (int, float)) else check_real(name, value, -math.inf)


def not_implemented(name: str, value: object, reason: str) -> NotImplementedError:
    return NotImplementedError(f"{name}={value!r} is not implemented: {reason}")


def without_gradient(tensor: Tensor) -> Tensor:
    """The tensor, detached. What is not a tensor passes through, for the op to refuse."""
    return tensor.detach() if isinstance(tensor, Tensor) and tensor.requires_grad else tensor


def joined_table(cos_sin_cache: Tensor, is_neox: bool) -> Group:
    """The table of a tensor whose rows hold cos and then sin."""
    shape = shape_of("cos_sin_cache", cos_sin_cache)
    if len(shape) != 2 or shape[1] % 2 or shape[0] == 0 or shape[1] == 0:
        raise ValueError(f"cos_sin_cache must be [max_positions, an even rotary_dim] and not empty, got {list(shape)}")
    if not cos_sin_cache.is_floating_point():
        raise TypeError(f"cos_sin_cache must have a floating-point dtype, got {cos_sin_cache.dtype}")
    pairs = shape[1] // 2
    cos, sin = cos_sin_cache.split_with_sizes((pairs, pairs), 1)
    return cos, sin, "half" if flag("is_neox", is_neox) else "interleaved"


def split_heads(name: str, tensor: Tensor, head_size: int, token_dims: int = 1) -> Tensor:
    """Splitting one dimension is a view whatever the strides, so a write always reaches the caller's memory."""
    head_size = check_int("head_size", head_size, minimum=1)
    shape = shape_of(name, tensor)
    head_dims = len(shape) - token_dims
    if head_dims == 1 and shape[-1] % head_size == 0:
        return torch.unflatten(tensor, -1, (shape[-1] // head_size, head_size))
    if head_dims == 2 and shape[-1] == head_size:
        return tensor
    tokens = _TOKEN_AXES[token_dims]
    raise ValueError(
        f"{name} must be [{tokens}, heads * {head_size}] or [{tokens}, heads, {head_size}] "
        f"for a head size of {head_size}, got {list(shape)}"
    )


def split_qkv(qkv: Tensor, head_counts: tuple[int, int, int], head_dim: int) -> tuple[Tensor, ...]:
    """The heads of q, k and v, which lie side by side in the last dimension."""
    for name, count in zip(("num_heads_q", "num_heads_k", "num_heads_v"), head_counts, strict=True):
        check_int(name, count, minimum=0)
    heads = sum(head_counts)
    if qkv.shape[-1] != heads * check_int("head_dim", head_dim, minimum=1):
        raise ValueError(f"qkv must end in {heads} heads of {head_dim} channels, got {list(qkv.shape)}")
    return torch.unflatten(qkv, -1, (heads, head_dim)).split_with_sizes(head_counts, -2)


def rms_norms(activations: tuple[Tensor, ...], q_weight: Tensor, k_weight: Tensor, eps: float) -> dict[str, Any]:
    """As options. The peers' norms are for inference, so their weights get a gradient only if an activation does."""
    detaches = torch.is_grad_enabled() and not any(getattr(heads, "requires_grad", False) for heads in activations)
    q_weight, k_weight = norm_weights(q_weight, k_weight, detaches)
    return {"q_norm": (q_weight, eps, 0.0), "k_norm": (k_weight, eps, 0.0)}


def norm_weights(q_weight: Tensor, k_weight: Tensor, detaches: bool) -> tuple[Tensor, Tensor]:
    require_tensor("q_weight", q_weight)
    require_tensor("k_weight", k_weight)
    return (without_gradient(q_weight), without_gradient(k_weight)) if detaches else (q_weight, k_weight)


def check_needs_no_scale(name: str, cache: object, tokens: object) -> None:
    """For the calls that take no scale. Without one, these dtypes would store most activations as zero."""
    if (dtype := getattr(cache, "dtype", None)) in _NEED_A_SCALE and getattr(tokens, "dtype", dtype) is not dtype:
        raise ValueError(
            f"{name} has dtype {dtype}, which needs a scale that this call cannot take; "
            "wrap it in a KVCache or an MLACache with one, and call append_kv or append_mla"
        )


def first_tokens(slot_mapping: Tensor, **tensors: Tensor) -> list[Tensor]:
    """Each tensor's rows that have a slot. Engines pad activations for their CUDA graphs, but do not pad the slots."""
    count = check_dims("slot_mapping", slot_mapping, "tokens")[0]
    for name, tensor in tensors.items():
        if not (rows := shape_of(name, tensor)) or rows[0] < count:
            raise ValueError(
                f"{name} must have a row for each of the {count} entries of slot_mapping, got {list(rows)}"
            )
    return [tensor if tensor.shape[0] == count else tensor[:count] for tensor in tensors.values()]


def sequence_count(name: str, bounds: Tensor, like_name: str, like: Tensor) -> int:
    """`bounds` says where each packed sequence starts, then where the last one ends."""
    check_device(name, check_tensor(name, bounds, INDEX_DTYPES), like_name, like.device)
    if bounds.ndim != 1 or bounds.shape[0] == 0:
        raise ValueError(f"{name} must have shape [batch + 1], got {list(bounds.shape)}")
    return bounds.shape[0] - 1
