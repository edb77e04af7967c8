"""References to the caller's caches."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, cast

import torch
from torch import Tensor

from ._base.options import CacheGroup
from ._base.pytree import register_reference
from ._base.tracing import has_address
from ._paging.operands import kv_operands, mla_operands
from ._paging.pool import UNKNOWN_GEOMETRY, pooled, unpooled
from ._paging.slots import find_slots
from .backends._support.torch_internals import mark_static_while_compiling
from .backends.faults import has_values
from .backends.job import Operand


class _Cache:
    """Two tensors with the same pages, as the group of options that eager calls pass on, and that compiled ones do."""

    __slots__ = ("__weakref__", "_compiled_group", "_eager_group")

    def _refer_to(self, cache: CacheGroup) -> None:
        self._eager_group = self._compiled_group = cache
        k, v = cache.k, cache.v
        assert v is not None
        if torch.compiler.is_dynamo_compiling():
            # Dynamo hides storage offsets, so there is no pool.
            # With dynamic shapes, Inductor (2.9 to 2.16) loses V's storage offset and writes V over K.
            mark_static_while_compiling(k)
            mark_static_while_compiling(v)
            self._compiled_group = CacheGroup(k, v, cache.layout, UNKNOWN_GEOMETRY, cache.k_scale, cache.v_scale)
        elif not torch.compiler.is_compiling() and has_address(k) and has_address(v) and has_values(k):
            self._compiled_group = pooled(cache)

    def _group(self) -> CacheGroup:
        return self._compiled_group if torch.compiler.is_compiling() else self._eager_group

    def _views(self) -> CacheGroup:
        return unpooled(self._group())

    def _operand(self) -> Operand:
        raise NotImplementedError

    def slots(
        self,
        positions: Tensor,
        *,
        page_table: Tensor | None = None,
        rows: Tensor | None = None,
        page_size: int | None = None,
        window: int | None = None,
    ) -> Tensor:
        """Each token's int64 slot, `page * page_size + row`, with no host sync.

        The result serves every layer whose cache has the same pages.

        Args:
            positions: `[B, S]`; or `[T]` with `rows`; or `[S]` without, for every sequence alike.
                Position -1 is padding, and gives slot -1.
            page_table: `[sequences, max_pages]`, each sequence's pages in order; unused entries
                must be negative. Without it, sequence i owns the one page i.
            rows: The sequence of each row of `[B, S]` positions (default: row b is sequence b), or
                of each token of `[T]` positions.
            page_size: How a flat cache divides into pages.
            window: Wrap positions into a ring of this many tokens. Where tokens of one call wrap onto
                each other, the latest position keeps the slot and the others get -1.
        """
        return find_slots(self._operand(), positions, page_table, rows, page_size, window)

    def __getstate__(self: Any) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        self.__init__(**state)


@dataclass(init=False, repr=False, eq=False)
class _KVFields:
    """Makes `KVCache` a dataclass, for `dataclasses.replace` and `match`."""

    __slots__ = ()
    k: Tensor
    v: Tensor
    _: KW_ONLY
    layout: str = "nhd"
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None


class KVCache(_Cache, _KVFields):
    """Refers to one layer's key and value caches, with any strides, and never copies them.

    Args:
        k, v: They may differ in width. A dense cache is the case of one page for each sequence.
        layout: "nhd" for `[pages, page_size, heads, width]` or a flat `[slots, heads, width]`;
            "hnd" for `[pages, heads, page_size, width]`.
        k_scale, v_scale: For an fp8 cache, which stores each value divided by its scale: fp32
            tensors on its device, with one entry or one for each head. They are read at each call.
    """

    __slots__ = ()

    def __init__(
        self, k: Tensor, v: Tensor, *, layout: str = "nhd", k_scale: Tensor | None = None, v_scale: Tensor | None = None
    ) -> None:
        cache = CacheGroup(k, v, layout, None, k_scale, v_scale)
        kv_operands(cache)
        self._refer_to(cache)

    @property
    def k(self) -> Tensor:  # type: ignore[override]
        return self._views().k

    @property
    def v(self) -> Tensor:  # type: ignore[override]
        return cast(Tensor, self._views().v)

    @property
    def layout(self) -> str:  # type: ignore[override]
        return cast(str, self._group().layout)

    @property
    def k_scale(self) -> Tensor | None:  # type: ignore[override]
        return self._views().k_scale

    @property
    def v_scale(self) -> Tensor | None:  # type: ignore[override]
        return self._views().v_scale

    def _operand(self) -> Operand:
        return kv_operands(self._views())[0]

    def __repr__(self) -> str:
        shapes = f"k={list(self.k.shape)}, v={list(self.v.shape)}"
        return f"KVCache({shapes}, layout={self.layout!r}, dtype={self.k.dtype}, device={self.k.device})"


@dataclass(init=False, repr=False, eq=False)
class _MLAFields:
    __slots__ = ()
    latent: Tensor
    rope: Tensor
    _: KW_ONLY
    scale: Tensor | None = None


class MLACache(_Cache, _MLAFields):
    """Refers to one layer's cache for multi-head latent attention, with any strides, and never copies it.

    Args:
        latent, rope: `[pages, page_size, width]` or a flat `[slots, width]`. Pass a joined cache as two slices.
        scale: For an fp8 cache, which stores each value divided by it: an fp32 tensor of one entry, on its device.
    """

    __slots__ = ()

    def __init__(self, latent: Tensor, rope: Tensor, *, scale: Tensor | None = None) -> None:
        cache = CacheGroup(latent, rope, None, None, scale)
        mla_operands(cache)
        self._refer_to(cache)

    @property
    def latent(self) -> Tensor:  # type: ignore[override]
        return self._views().k

    @property
    def rope(self) -> Tensor:  # type: ignore[override]
        return cast(Tensor, self._views().v)

    @property
    def scale(self) -> Tensor | None:  # type: ignore[override]
        return self._views().k_scale

    def _operand(self) -> Operand:
        return mla_operands(self._views())[0]

    def __repr__(self) -> str:
        shapes = f"latent={list(self.latent.shape)}, rope={list(self.rope.shape)}"
        return f"MLACache({shapes}, dtype={self.latent.dtype}, device={self.latent.device})"


def _register(cls: type[_Cache], names: tuple[str, str], scale_names: tuple[str, ...]) -> None:
    """A cache with no scale has just its two tensors as leaves."""

    def take_apart(cache: _Cache) -> tuple[dict[str, Any], str | None]:
        group = cache._eager_group
        scales = group.k_scale, group.v_scale
        leaves = dict(zip(scale_names, scales, strict=False)) if any(it is not None for it in scales) else {}
        return leaves | {names[0]: group.k, names[1]: group.v}, group.layout

    def rebuild(leaves: Any, layout: str | None) -> _Cache:
        *scales, first, second = leaves
        cache, group = cls.__new__(cls), CacheGroup(first, second, layout, None, *scales)
        if isinstance(first, Tensor) and isinstance(second, Tensor):
            cache._refer_to(group)
        else:  # torch.export also builds trees of shapes and placeholders
            cache._eager_group = cache._compiled_group = group
        return cache

    register_reference(cls, take_apart, rebuild)


_register(KVCache, ("k", "v"), ("k_scale", "v_scale"))
_register(MLACache, ("latent", "rope"), ("scale",))
