"""`move_tokens`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ._base.checks import wrong_type
from ._cache import KVCache, MLACache
from ._ops import MOVE
from ._routes import Request, execute
from ._table import RopeTable


def move_tokens(
    caches: KVCache | MLACache | Sequence[KVCache] | Sequence[MLACache],
    source: Tensor,
    destination: Tensor | None = None,
    *,
    table: RopeTable | None = None,
    shift: Tensor | int | None = None,
    rotary_offset: int | None = None,
    backend: str | None = None,
) -> None:
    """Move cached tokens between slots in every layer, and shift the positions of their keys. For inference only.

    It behaves as if all tokens were read before any is written. Without `shift`, codes and scales move bit for bit.

    Args:
        caches: One cache, or a list of like ones.
        source, destination: int32 or int64 slots, `[N]`. A pair with a negative slot is skipped. Without
            `destination`, the tokens stay in their slots.
        table, rotary_offset: Those that the keys were stored with.
        shift: A signed int, or one for each slot. Keys that were rotated for position p become those for p + shift.
        backend: As in `rotary_embedding`.

    Raises:
        ValueError: The caches are not alike, or only one of `table` and `shift` is given.
        IndexError: A slot is past the cache, or a shift is `table.max_positions` or more, either way. An accelerator
            reports a bad entry of a tensor later: see `check_indices`.
        TypeError, ValueError, RuntimeError, BackendUnavailableError: As in `append_kv`.

    Example:
        >>> table, cache = rd.RopeTable.build(64, max_positions=128), rd.KVCache(torch.zeros(32, 2, 64), None)
        >>> k, slots = torch.randn(1, 2, 64), torch.tensor([9])
        >>> _ = rd.append_kv(k, None, cache, slots, table, positions=slots)
        >>> rd.move_tokens(cache, slots, torch.tensor([0]), table=table, shift=-9)  # to slot 0 and position 0
        >>> torch.allclose(cache.k[:1], k, atol=1e-5)
        True
    """
    layers: list[Any] = list(caches) if isinstance(caches, (list, tuple)) else [caches]
    if not layers:
        raise ValueError("caches must hold at least one cache")
    groups = []
    for cache in layers:
        if not isinstance(cache, (KVCache, MLACache)):
            raise wrong_type("caches", cache, "a KVCache, an MLACache, or a list of either")
        groups.append(cache._group())
    if table is not None and not isinstance(table, RopeTable):
        raise wrong_type("table", table, "a RopeTable or None")
    if rotary_offset is None:
        rotary_offset = layers[0]._default_offset(table)
    options = None if table is None else table._group(), None, rotary_offset, False, False
    result = execute(MOVE, backend, (source, destination, tuple(groups)), shift, source, options)
    return result if isinstance(backend, Request) else None  # only `explain` gets a result
