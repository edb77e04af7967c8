"""A reference to the caller's key and value caches."""

from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from ._checks import FLOAT_DTYPES, check_alike, check_choice, check_tensor
from ._slots import find_slots
from .backends.job import ABSENT, Operand

# The dimensions of (page, row, head), by layout and number of dimensions.
_AXES = {("nhd", 4): (0, 1, 2), ("nhd", 3): (ABSENT, 0, 1), ("hnd", 4): (0, 2, 1)}
_SHAPES = {
    "nhd": "[pages, page_size, heads, width] or [slots, heads, width]",
    "hnd": "[pages, heads, page_size, width]",
}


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


@dataclass(frozen=True, eq=False, repr=False)
class KVCache:
    """Refers to one layer's key and value caches, with any strides, and never copies them.

    Args:
        k, v: They may differ in width. A dense cache is the case of one page for each sequence.
        layout: "nhd" for `[pages, page_size, heads, width]` or a flat `[slots, heads, width]`;
            "hnd" for `[pages, heads, page_size, width]`.
        k_scale, v_scale: Reserved for fp8 caches; must be None.
    """

    k: Tensor
    v: Tensor
    _: KW_ONLY
    layout: str = "nhd"
    k_scale: None = None
    v_scale: None = None

    def __post_init__(self) -> None:
        cache_operands(self.k, self.v, self.layout)
        if self.k_scale is not None or self.v_scale is not None:
            raise ValueError(f"k_scale and v_scale are for fp8 caches, but this one has dtype {self.k.dtype}")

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
        keys, _ = cache_operands(self.k, self.v, self.layout)
        return find_slots(keys, positions, page_table, rows, page_size, window)

    def __repr__(self) -> str:
        shapes = f"k={list(self.k.shape)}, v={list(self.v.shape)}"
        return f"KVCache({shapes}, layout={self.layout!r}, dtype={self.k.dtype}, device={self.k.device})"
