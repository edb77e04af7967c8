"""A reference to the caller's key and value caches."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ._checks import FLOAT_DTYPES, check_alike, check_choice, check_tensor
from ._observers import has_address
from ._pool import cache_views, pooled
from ._slots import find_slots
from .backends.faults import has_values
from .backends.job import ABSENT, Operand

# The dimensions of (page, row, head), by layout and number of dimensions.
_AXES = {("nhd", 4): (0, 1, 2), ("nhd", 3): (ABSENT, 0, 1), ("hnd", 4): (0, 2, 1)}
_SHAPES = {
    "nhd": "[pages, page_size, heads, width] or [slots, heads, width]",
    "hnd": "[pages, heads, page_size, width]",
}
_Form = tuple[Tensor, Tensor | None, str, str | None]


def cache_operands(k: Tensor, v: Tensor, layout: str) -> tuple[Operand, Operand]:
    check_choice("the cache's layout", layout, _SHAPES)
    for name, tensor in (("cache.k", k), ("cache.v", v)):
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.element_size() == 1:
            raise NotImplementedError(f"fp8 caches are not supported yet; {name} has dtype {tensor.dtype}")
        check_tensor(name, tensor, FLOAT_DTYPES)
        if (layout, tensor.ndim) not in _AXES or tensor.numel() == 0:
            raise ValueError(
                f"{name} must be {_SHAPES[layout]} in layout {layout!r}, and not empty, got {list(tensor.shape)}"
            )
    check_alike("cache.v", v, "cache.k", k)
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(f"cache.v must have cache.k's shape {list(k.shape)} but for its width, got {list(v.shape)}")
    return Operand(k, _AXES[layout, k.ndim]), Operand(v, _AXES[layout, v.ndim])


@dataclass(init=False, repr=False, eq=False)
class _Fields:
    """Makes `KVCache` a dataclass, for `dataclasses.replace` and `match`."""

    __slots__ = ()
    k: Tensor
    v: Tensor
    _: KW_ONLY
    layout: str = "nhd"
    k_scale: None = None
    v_scale: None = None


class KVCache(_Fields):
    """Refers to one layer's key and value caches, with any strides, and never copies them.

    Args:
        k, v: They may differ in width. A dense cache is the case of one page for each sequence.
        layout: "nhd" for `[pages, page_size, heads, width]` or a flat `[slots, heads, width]`;
            "hnd" for `[pages, heads, page_size, width]`.
        k_scale, v_scale: Reserved for fp8 caches; must be None.
    """

    __slots__ = ("__weakref__", "_compiled_form", "_eager_form")

    def __init__(
        self, k: Tensor, v: Tensor, *, layout: str = "nhd", k_scale: None = None, v_scale: None = None
    ) -> None:
        cache_operands(k, v, layout)
        if k_scale is not None or v_scale is not None:
            raise ValueError(f"k_scale and v_scale are for fp8 caches, but this one has dtype {k.dtype}")
        # The last four of a call's settings.
        self._eager_form: _Form = k, v, layout, None
        self._compiled_form: _Form = self._eager_form
        if torch.compiler.is_dynamo_compiling():
            # Dynamo hides storage offsets, so there is no pool. With symbolic sizes, V would land on K.
            torch._dynamo.mark_static(k)
            torch._dynamo.mark_static(v)
        elif not torch.compiler.is_compiling() and has_address(k) and has_address(v) and has_values(k):
            k_pool, v_pool, geometry = pooled(k, v)
            self._compiled_form = k_pool, v_pool, layout, geometry

    def _form(self) -> _Form:
        return self._compiled_form if torch.compiler.is_compiling() else self._eager_form

    def _views(self) -> tuple[Tensor, Tensor]:
        k, v, _, geometry = self._form()
        return cache_views(k, v, geometry)

    @property
    def k(self) -> Tensor:  # type: ignore[override]
        return self._views()[0]

    @property
    def v(self) -> Tensor:  # type: ignore[override]
        return self._views()[1]

    @property
    def layout(self) -> str:  # type: ignore[override]
        return self._form()[2]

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
            window: Wrap positions into a ring of this many tokens.
        """
        keys, _ = cache_operands(*self._views(), self.layout)
        return find_slots(keys, positions, page_table, rows, page_size, window)

    def __getstate__(self) -> dict[str, Any]:
        return {"k": self.k, "v": self.v, "layout": self.layout}

    def __setstate__(self, state: dict[str, Any]) -> None:
        KVCache.__init__(self, **state)

    def __repr__(self) -> str:
        shapes = f"k={list(self.k.shape)}, v={list(self.v.shape)}"
        return f"KVCache({shapes}, layout={self.layout!r}, dtype={self.k.dtype}, device={self.k.device})"


def _rebuilt(leaves: Any, layout: str) -> KVCache:
    k, v = leaves
    if isinstance(k, Tensor) and isinstance(v, Tensor):
        return KVCache(k, v, layout=layout)
    cache = KVCache.__new__(KVCache)  # torch.export also builds trees of shapes and placeholders
    cache._eager_form = cache._compiled_form = k, v, layout, None
    return cache


# These let a cache be an input of an exported program, and be saved with it.
torch.serialization.add_safe_globals([KVCache])
pytree.register_pytree_node(
    KVCache,
    lambda cache: (list(cache._eager_form[:2]), cache._eager_form[2]),
    _rebuilt,
    serialized_type_name="rope_dispatch.KVCache",
    flatten_with_keys_fn=lambda cache: (
        [(pytree.GetAttrKey(name), leaf) for name, leaf in zip("kv", cache._eager_form, strict=False)],
        cache._eager_form[2],
    ),
)
