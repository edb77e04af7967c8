"""References to the caller's caches."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

import torch
from torch import Tensor

from ._cache_operands import kv_operands, mla_operands
from ._observers import has_address
from ._pool import UNKNOWN_GEOMETRY, Geometry, cache_views, pooled
from ._pytree import register_reference
from ._slots import find_slots
from .backends.faults import has_values
from .backends.job import Operand

# A call's settings from `cache_k` to `v_scale`.
_Form = tuple[Tensor, Tensor | None, Any, Geometry, Tensor | None, Tensor | None]


class _Cache:
    """Two tensors with the same pages, in the forms that eager and compiled calls pass on."""

    __slots__ = ("__weakref__", "_compiled_form", "_eager_form")

    def _refer_to(self, first: Tensor, second: Tensor, layout: str | None, *scales: Tensor | None) -> None:
        self._eager_form: _Form = first, second, layout, None, scales[0], scales[1]
        self._compiled_form: _Form = self._eager_form
        if torch.compiler.is_dynamo_compiling():
            # Dynamo hides storage offsets, so there is no pool. With symbolic sizes, V would land on K.
            torch._dynamo.mark_static(first)
            torch._dynamo.mark_static(second)
            self._compiled_form = first, second, layout, UNKNOWN_GEOMETRY, scales[0], scales[1]
        elif not torch.compiler.is_compiling() and has_address(first) and has_address(second) and has_values(first):
            first_pool, second_pool, geometry, first_scale, second_scale = pooled(first, second, *scales)
            self._compiled_form = first_pool, second_pool, layout, geometry, first_scale, second_scale

    def _form(self) -> _Form:
        return self._compiled_form if torch.compiler.is_compiling() else self._eager_form

    def _views(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        first, second, _, geometry, first_scale, second_scale = self._form()
        return cache_views(first, second, geometry, first_scale, second_scale)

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
        kv_operands(k, v, layout, k_scale, v_scale)
        self._refer_to(k, v, layout, k_scale, v_scale)

    @property
    def k(self) -> Tensor:  # type: ignore[override]
        return self._views()[0]

    @property
    def v(self) -> Tensor:  # type: ignore[override]
        return self._views()[1]

    @property
    def layout(self) -> str:  # type: ignore[override]
        layout: str = self._form()[2]
        return layout

    @property
    def k_scale(self) -> Tensor | None:  # type: ignore[override]
        return self._views()[2]

    @property
    def v_scale(self) -> Tensor | None:  # type: ignore[override]
        return self._views()[3]

    def _operand(self) -> Operand:
        return kv_operands(*self._views()[:2], self.layout, None, None)[0]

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
        mla_operands(latent, rope, scale)
        self._refer_to(latent, rope, None, scale, None)

    @property
    def latent(self) -> Tensor:  # type: ignore[override]
        return self._views()[0]

    @property
    def rope(self) -> Tensor:  # type: ignore[override]
        return self._views()[1]

    @property
    def scale(self) -> Tensor | None:  # type: ignore[override]
        return self._views()[2]

    def _operand(self) -> Operand:
        return mla_operands(*self._views()[:2], None)[0]

    def __repr__(self) -> str:
        shapes = f"latent={list(self.latent.shape)}, rope={list(self.rope.shape)}"
        return f"MLACache({shapes}, dtype={self.latent.dtype}, device={self.latent.device})"


def _register(cls: type[_Cache], names: tuple[str, str], scale_names: tuple[str, ...]) -> None:
    """A cache with no scale has just its two tensors as leaves."""

    def take_apart(cache: _Cache) -> tuple[dict[str, Any], str | None]:
        first, second, layout, _, *scales = cache._eager_form
        leaves = dict(zip(scale_names, scales, strict=False)) if any(it is not None for it in scales) else {}
        return leaves | {names[0]: first, names[1]: second}, layout

    def rebuild(leaves: Any, layout: str | None) -> _Cache:
        *scales, first, second = leaves
        first_scale, second_scale = [*scales, None, None][:2]
        cache = cls.__new__(cls)
        if isinstance(first, Tensor) and isinstance(second, Tensor):
            cache._refer_to(first, second, layout, first_scale, second_scale)
        else:  # torch.export also builds trees of shapes and placeholders
            cache._eager_form = cache._compiled_form = first, second, layout, None, first_scale, second_scale
        return cache

    register_reference(cls, take_apart, rebuild)


_register(KVCache, ("k", "v"), ("k_scale", "v_scale"))
_register(MLACache, ("latent", "rope"), ("scale",))
