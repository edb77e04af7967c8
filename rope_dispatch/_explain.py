"""Which backend a call would use."""

from collections.abc import Callable
from typing import Any

from ._api import append_kv, append_mla, apply_cos_sin, mla_rope, rotary_embedding
from ._dispatch import Resolution, override
from ._move import move_tokens
from ._routes import Request

_OPS: dict[str, Callable[..., Any]] = {
    op.__name__: op for op in (rotary_embedding, apply_cos_sin, append_kv, mla_rope, append_mla, move_tokens)
}


def explain(op: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> Resolution:
    """Say which backend `op(*args, **kwargs)` would use. It may compile, but does not run the call.

    Args:
        op: `rotary_embedding`, `apply_cos_sin`, `append_kv`, `mla_rope`, `append_mla` or `move_tokens`, or its name.
        args, kwargs: Its arguments.

    Returns:
        An object whose `backend` is a name, or None if no backend that was asked for can take the call. Its
        `rejected` maps each backend that was passed over to the reason.

    Raises:
        ValueError: `op` is none of those.
        TypeError, ValueError, RuntimeError: As `op` would. The values in tensors of indices are not checked.

    Example:
        >>> q, table = torch.randn(3, 8, 64), rd.RopeTable.build(64, max_positions=128)
        >>> choice = rd.explain(rd.rotary_embedding, q, None, table, torch.arange(3), backend="cuda,torch")
        >>> choice.backend, list(choice.rejected)
        ('torch', ['cuda'])
    """
    function = _OPS.get(op) if isinstance(op, str) else op
    if function is None or function not in _OPS.values():
        raise ValueError(f"op must be one of {', '.join(_OPS)}, or its name, got {op!r}")
    order = kwargs.pop("backend", None)
    request = Request(override.order if order is None else order, explains=True)
    resolution: Resolution = function(*args, **kwargs, backend=request)
    return resolution
