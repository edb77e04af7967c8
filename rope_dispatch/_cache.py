"""References to the caller's caches."""

import itertools
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, cast

import torch
from torch import Tensor

from ._base.checks import FLOAT_DTYPES, check_choice, check_tensor, name_of, one_of, wrong_type
from ._base.options import CacheGroup, Options
from ._base.pytree import register_reference
from ._base.tracing import has_address
from ._compile.pool import (
    PACKED_GEOMETRY,
    UNKNOWN_GEOMETRY,
    fields_of,
    packed_views,
    pool_beside,
    pooled,
    unpooled,
    written_tensors,
)
from ._ops import GATHER
from ._ops.common import rotated_part
from ._paging.sinks import check_scaled, default_layout, kv_sinks, mla_sinks, sinks_of
from ._paging.slots import find_slots
from ._routes import execute
from ._scales import DynamicScales, scale_fields, scale_of
from ._table import RopeTable
from .backends._torch.devices import has_values, outside_modes
from .backends._torch.internals import guard_by_call, mark_static_while_compiling

Scale = Tensor | DynamicScales | None
_SCALE_FORMS = "as an fp32 tensor or a DynamicScales"
_SCALE_FIELDS = "scale", "scales", "min_scale", "power_of_two"  # as `scale_fields` gives them
# Format 2 stores a pooled cache as a tuple of these.
_STORED_ORDER = ("k", "v", "layout", "geometry", *(f"{part}_{name}" for name in _SCALE_FIELDS for part in "kv"))


def _group_of(
    k: Any, v: Any, layout: Any, k_scale: Any = None, v_scale: Any = None, geometry: Any = None
) -> CacheGroup:
    fields = {"k": k, "v": v, "layout": layout, "geometry": geometry}
    for part, scale in (("k", k_scale), ("v", v_scale)):
        for name, value in zip(_SCALE_FIELDS, scale_fields(scale), strict=True):
            fields[f"{part}_{name}"] = value
    return CacheGroup(**fields)


def _scales_in(cache: CacheGroup) -> tuple[Scale, Scale]:
    return (
        scale_of(cache.k_scale, cache.k_scales, cache.k_min_scale, cache.k_power_of_two),
        scale_of(cache.v_scale, cache.v_scales, cache.v_min_scale, cache.v_power_of_two),
    )


def _have_memory(tensors: list[Tensor]) -> bool:
    return all(has_address(tensor) and has_values(tensor) for tensor in tensors)


def _can_be_pooled(tensors: list[Tensor]) -> bool:
    return not torch.compiler.is_compiling() and _have_memory(tensors)


class _Cache:
    """Tensors with the same pages, kept as one `CacheGroup` for eager calls and another for compiled code."""

    __slots__ = ("__weakref__", "_compiled_group", "_eager_group", "_given_scales", "_pooled_at")

    def _refer_to(self, k: Any, v: Any, layout: str | None, k_scale: Any = None, v_scale: Any = None) -> None:
        self._eager_group = self._compiled_group = cache = _group_of(k, v, layout, k_scale, v_scale)
        self._given_scales: tuple[Scale, Scale] = k_scale, v_scale
        self._pooled_at: list[object] | None = None
        written = written_tensors(cache)
        if not all(isinstance(part, Tensor) for part in (k, *written)):
            return  # torch.export also builds trees of placeholders
        if torch.compiler.is_dynamo_compiling():
            # Dynamo hides storage offsets, so there is no pool.
            # With dynamic shapes, Inductor (2.9 to 2.16) loses V's storage offset and writes V over K.
            for tensor in written:
                mark_static_while_compiling(tensor)
            self._compiled_group = _group_of(k, v, layout, k_scale, v_scale, UNKNOWN_GEOMETRY)
        elif _can_be_pooled(written):
            self._compiled_group, self._pooled_at = pooled(cache), _places_of(cache)

    def _follow_tensors(self) -> bool:
        """Pools the tensors again if they have moved, as by `k.data = ...`. Returns True if none had moved."""
        cache = self._eager_group
        if self._pooled_at is None or self._pooled_at == _places_of(cache):
            return True
        with outside_modes():  # a compiler may be at work, but these are the real tensors
            self._compiled_group = pooled(cache) if _have_memory(written_tensors(cache)) else cache
        self._pooled_at = _places_of(cache)
        return False

    def _group(self) -> CacheGroup:
        if not torch.compiler.is_compiling():
            return self._eager_group
        if torch.compiler.is_dynamo_compiling():
            guard_by_call(self, "_follow_tensors")
        else:
            self._follow_tensors()
        return self._compiled_group

    def _default_offset(self, table: RopeTable | None) -> int:
        if table is None or not table._rotates_end:
            return 0
        cache = self._views()
        keys = sinks_of(cache)[rotated_part(cache)]
        return 0 if keys is None else table._offset_for(keys.operand.width)

    def _views(self) -> CacheGroup:
        return unpooled(self._group())

    def gather(
        self,
        slots: Tensor,
        *,
        dtype: torch.dtype | None = None,
        table: RopeTable | None = None,
        positions: Tensor | None = None,
        rotary_offset: int | None = None,
    ) -> tuple[Tensor, Any]:
        """Read the tokens in these slots into new tensors, and dequantise them. `use_backend` chooses the backend.

        Args:
            slots: An int32 or int64 tensor of any shape. A negative slot gives zeros.
            dtype: Of the results. Left out, it is each tensor's own, or bf16 if that is quantised.
            table, positions, rotary_offset: Rotate k, or k_pe, for a cache that holds unrotated keys. `positions`
                is shaped as `slots`.

        Returns:
            `(k, v)`, each `[*slots.shape, heads, width]`; or of an `MLACache`, `(latent, k_pe)`, with no head axis. The
            second is None if the cache has one tensor.

        Raises:
            TypeError, ValueError, IndexError, RuntimeError, BackendUnavailableError: As in `append_kv`.

        Example:
            >>> codes = torch.full((32, 1, 2), 6, dtype=torch.int8)
            >>> cache = rd.KVCache(codes, None, k_scale=torch.tensor([0.5]))
            >>> k, _ = cache.gather(torch.tensor([7, -1]), dtype=torch.float32)
            >>> k.tolist()
            [[[3.0, 3.0]], [[0.0, 0.0]]]
        """
        if dtype is not None and dtype not in FLOAT_DTYPES:
            raise TypeError(f"dtype must be {one_of([*FLOAT_DTYPES, None])}, got {dtype!r}")
        if table is not None and not isinstance(table, RopeTable):
            raise wrong_type("table", table, "a RopeTable or None")
        if rotary_offset is None:
            rotary_offset = self._default_offset(table)
        if isinstance(slots, Tensor) and slots.ndim not in (1, 2):
            flat = _flat_positions(positions, slots)
            k, v = self.gather(slots.reshape(-1), dtype=dtype, table=table, positions=flat, rotary_offset=rotary_offset)
            return k.view(*slots.shape, *k.shape[1:]), None if v is None else v.view(*slots.shape, *v.shape[1:])
        options: Any
        options = None if table is None else table._group(), None, rotary_offset, False, False, self._group()
        if dtype is not None:
            options = Options(*options, result_dtype=name_of(dtype))  # type: ignore[misc]
        results: tuple[Tensor, Any] = execute(GATHER, None, (slots,), positions, slots, options)
        return results

    def slots(
        self,
        positions: Tensor,
        *,
        page_table: Tensor | None = None,
        rows: Tensor | None = None,
        page_size: int | None = None,
        window: int | None = None,
        sinks: int = 0,
    ) -> Tensor:
        """Find each token's slot, `page * page_size + row`, without waiting for the device.

        The result holds for every layer whose cache has the same pages.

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
            sinks: The first positions, which keep the ring's first rows. The later ones wrap in the rest.

        Returns:
            int64 slots, shaped as `positions`; or `[sequences, S]` for positions of `[S]` without `rows`.

        Raises:
            TypeError, ValueError: An argument has the wrong type, dtype, shape, device or value.
            IndexError: A position has no page. An accelerator reports that later: see `check_indices`.

        Example:
            >>> cache = rd.KVCache(torch.zeros(6, 4, 2, 64), torch.zeros(6, 4, 2, 64))  # 6 pages of 4 tokens
            >>> cache.slots(torch.tensor([[3, 4, -1]]), page_table=torch.tensor([[5, 2]]))
            tensor([[23,  8, -1]])
        """
        return find_slots(sinks_of(self._views())[0].operand, positions, page_table, rows, page_size, window, sinks)

    def __getstate__(self: Any) -> dict[str, Any]:
        self._follow_tensors()
        if isinstance(self._compiled_group.geometry, str) and _mixes_dtypes_in_a_buffer(self._eager_group):
            return {"pooled": fields_of(self._compiled_group)}  # torch.save refuses such views
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        """Not by the constructor: format 2 has int8 and fp4 tensors without a scale, which is then 1."""
        if "pooled" in state:
            stored = state["pooled"]
            by_name = stored if isinstance(stored, dict) else dict(zip(_STORED_ORDER, stored, strict=True))
            cache = unpooled(CacheGroup(**by_name))
        elif "latent" in state:
            cache = _group_of(state["latent"], state["rope"], None, state.get("scale"))
        else:
            cache = _group_of(**state)
        sinks_of(cache)
        self._refer_to(cache.k, cache.v, cache.layout, *_scales_in(cache))

    def __repr__(self: Any) -> str:
        cache, (first, second) = self._views(), self.__match_args__  # the names of the two tensors
        shapes = f"{first}={list(cache.k.shape)}, {second}={None if cache.v is None else list(cache.v.shape)}"
        layout = "" if cache.layout is None else f", layout={cache.layout!r}"
        dtypes = dict.fromkeys(str(tensor.dtype) for tensor in (cache.k, cache.v) if tensor is not None)
        return f"{type(self).__name__}({shapes}{layout}, dtype={' and '.join(dtypes)}, device={cache.k.device})"


def _places_of(cache: CacheGroup) -> list[object]:
    tensors = (field for field in cache if isinstance(field, Tensor) and has_address(field))
    return [(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]


def _mixes_dtypes_in_a_buffer(cache: CacheGroup) -> bool:
    pairs = itertools.combinations([field for field in cache if isinstance(field, Tensor)], 2)
    return any(a.dtype != b.dtype and a.untyped_storage() is b.untyped_storage() for a, b in pairs)


def _tensor_property(field: str) -> Any:
    return property(lambda cache: getattr(cache._views(), field))


def _scale_property(place: int) -> Any:
    def scale(cache: _Cache) -> Scale:
        return (_scales_in(cache._views()) if torch.compiler.is_compiling() else cache._given_scales)[place]

    return property(scale)


def _flat_positions(positions: Any, slots: Tensor) -> Any:
    """Keeps a first dimension of M-RoPE's axes."""
    if not isinstance(positions, Tensor):
        return positions
    leading = positions.ndim - slots.ndim
    if leading not in (0, 1) or positions.shape[leading:] != slots.shape:
        raise ValueError(f"positions must have the shape of slots, {list(slots.shape)}, got {list(positions.shape)}")
    return positions.reshape(*positions.shape[:leading], slots.numel())


@dataclass(init=False, repr=False, eq=False)
class _KVFields:
    """Makes `KVCache` a dataclass, for `dataclasses.replace` and `match`."""

    __slots__ = ()
    k: Tensor
    v: Tensor
    _: KW_ONLY
    layout: str | None = None
    k_scale: Scale = None
    v_scale: Scale = None


class KVCache(_Cache, _KVFields):
    """Refers to one layer's key and value caches, with any strides, and never copies them.

    `append_kv` writes to it, `gather` reads it, and `move_tokens` rearranges it. Its arguments are its attributes.

    Args:
        k, v: They may differ in width and in dtype, and v may be None. A dense cache is the case of one page for
            each sequence. In `float4_e2m1fn_x2`, each element holds two channels.
        layout: "nhd" for `[pages, page_size, heads, width]` or a flat `[slots, heads, width]`;
            "hnd" for `[pages, heads, page_size, width]`, where k may also be `[pages, heads, width / x, page_size, x]`.
            Left out, it means "nhd", and raises if the two middle sizes are equal.
        k_scale, v_scale: For an fp8, int8 or fp4 tensor, which stores each value divided by its scale. Each is a
            `DynamicScales`, or an fp32 tensor with one entry or one for each head, which is read at each call.
            int8 and fp4 need one, and fp8's defaults to 1.

    Raises:
        TypeError, ValueError: A tensor or scale has the wrong type, dtype, shape or device, or a scale or the layout
            is needed and left out.

    Example:
        >>> kv = torch.zeros(2, 6, 16, 2, 64)  # k and v, each 6 pages of 16 tokens with 2 heads
        >>> rd.KVCache(kv[0], kv[1])
        KVCache(k=[6, 16, 2, 64], v=[6, 16, 2, 64], layout='nhd', dtype=torch.float32, device=cpu)
    """

    __slots__ = ()
    k: Tensor = _tensor_property("k")
    v: Tensor = _tensor_property("v")
    k_scale: Scale = _scale_property(0)
    v_scale: Scale = _scale_property(1)

    def __init__(
        self, k: Tensor, v: Tensor | None, *, layout: str | None = None, k_scale: Scale = None, v_scale: Scale = None
    ) -> None:
        layout = default_layout(k) if layout is None else layout
        keys, values = kv_sinks(_group_of(k, v, layout, k_scale, v_scale))
        check_scaled("k", keys, f"pass k_scale, {_SCALE_FORMS}")
        check_scaled("v", values, f"pass v_scale, {_SCALE_FORMS}")
        self._refer_to(k, v, layout, k_scale, v_scale)

    @property
    def layout(self) -> str:  # type: ignore[override]
        """The order of the axes in a page: "nhd" or "hnd"."""
        return cast(str, self._group().layout)


@dataclass(init=False, repr=False, eq=False)
class _MLAFields:
    __slots__ = ()
    latent: Tensor
    rope: Tensor
    _: KW_ONLY
    scale: Scale = None


class MLACache(_Cache, _MLAFields):
    """Refers to one layer's cache for multi-head latent attention, with any strides, and never copies it.

    `append_mla` writes to it, `gather` reads it, and `move_tokens` rearranges it. Its arguments are its attributes.

    Args:
        latent, rope: `[pages, page_size, width]` or a flat `[slots, width]`. Pass a joined cache as two slices.
            They may differ in dtype, and rope may be None.
        scale: An fp32 tensor of one entry, for each tensor that is quantised. Or a `DynamicScales` for the latent,
            beside which rope is a float tensor, or fp8 with scale 1. int8 and fp4 need a scale.

    Raises:
        TypeError, ValueError: A tensor or scale has the wrong type, dtype, shape or device, or a scale is needed and
            left out.

    Example:
        >>> joined = torch.zeros(6, 16, 512 + 64)  # 6 pages of 16 tokens
        >>> rd.MLACache(joined[..., :512], joined[..., 512:])
        MLACache(latent=[6, 16, 512], rope=[6, 16, 64], dtype=torch.float32, device=cpu)
    """

    __slots__ = ()
    latent: Tensor = _tensor_property("k")
    rope: Tensor = _tensor_property("v")
    scale: Scale = _scale_property(0)

    def __init__(self, latent: Tensor, rope: Tensor | None, *, scale: Scale = None) -> None:
        latents, keys = mla_sinks(_group_of(latent, rope, None, scale))
        check_scaled("latent", latents, f"pass scale, {_SCALE_FORMS}")
        check_scaled("rope", keys, "pass an fp32 tensor as scale; beside DynamicScales, give rope a float or fp8 dtype")
        self._refer_to(latent, rope, None, scale)

    @classmethod
    def from_packed(cls, buffer: Tensor, format: str) -> "MLACache":
        """Wrap a buffer whose rows each hold one token's codes, scales and rope.

        Args:
            buffer: uint8 `[pages, page_size, 656]`, or a flat `[slots, 656]`.
            format: "fp8_ds_mla", with vLLM's scales: 512 e4m3 codes, 4 fp32 scales and 64 bf16 channels.

        Returns:
            A cache whose latent, rope and dynamic scales are views of the buffer.

        Raises:
            TypeError: `buffer` is not a uint8 tensor.
            ValueError: The format or the shape is another, or the rows are not contiguous and aligned to 4 bytes.

        Example:
            >>> cache = rd.MLACache.from_packed(torch.zeros(6, 16, 656, dtype=torch.uint8), "fp8_ds_mla")
            >>> cache.latent.dtype, cache.rope.dtype
            (torch.float8_e4m3fn, torch.bfloat16)
        """
        check_choice("format", format, ["fp8_ds_mla"])
        if check_tensor("buffer", buffer, [torch.uint8]).ndim not in (2, 3) or buffer.shape[-1] != 656:
            raise ValueError(f"buffer must be [pages, page_size, 656] or [slots, 656], got {list(buffer.shape)}")
        offset = 0 if torch.compiler.is_dynamo_compiling() else int(buffer.storage_offset())
        if buffer.stride(-1) != 1 or any(step % 4 for step in (offset, *buffer.stride()[:-1])):
            raise ValueError(
                "buffer's rows must be contiguous and start at multiples of 4 bytes, "
                f"got strides {list(buffer.stride())} and offset {offset}"
            )
        codes, scales, rope = packed_views(buffer)
        _pool = pool_beside(buffer) if _can_be_pooled([buffer]) else None  # held until the cache finds it
        cache = cls(codes, rope, scale=DynamicScales(scales, min_scale=1e-4, power_of_two=True))
        if torch.compiler.is_dynamo_compiling():
            mark_static_while_compiling(buffer)
            as_bytes: dict[str, Any] = {"k": buffer, "v": None, "k_scales": None, "geometry": PACKED_GEOMETRY}
            cache._compiled_group = CacheGroup(**fields_of(cache._eager_group) | as_bytes)
        return cache


def _register(cls: type[_Cache], names: tuple[str, str], scale_names: tuple[str, ...]) -> None:
    """A cache with no scale has just its two tensors as leaves."""

    def take_apart(cache: _Cache) -> tuple[dict[str, Any], str | None]:
        group, scales = cache._eager_group, cache._given_scales[: len(scale_names)]
        leaves = dict(zip(scale_names, scales, strict=True)) if any(scale is not None for scale in scales) else {}
        return leaves | {names[0]: group.k, names[1]: group.v}, group.layout

    def rebuild(leaves: Any, layout: str | None) -> _Cache:
        *scales, first, second = leaves
        cache = cls.__new__(cls)
        cache._refer_to(first, second, layout, *scales)
        return cache

    register_reference(cls, take_apart, rebuild)


_register(KVCache, ("k", "v"), ("k_scale", "v_scale"))
_register(MLACache, ("latent", "rope"), ("scale",))
