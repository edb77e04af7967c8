"""FlashInfer's plain appends. The kernel that stores a token also finds its slot in the page table."""

from typing import Any

import torch
from torch import Tensor

from ..._base.access import check_access
from ..._base.checks import INDEX_DTYPES, check_choice, check_device, check_int, check_tensor, wrong_type
from ..._base.options import PagedSlots
from ..._base.tracing import is_traced
from ..._compile.library import register
from ..._dispatch.index_jobs import current_order, run_index_job
from ...backends._reference import index_jobs as reference
from ...backends.features import FP8
from ...backends.index_jobs import IndexLauncher, Packing
from .._shared import bridge, byte_stores, compiled
from .._shared.arguments import check_dims, sequence_count, shape_of
from .._shared.replay import replayed

KV_NAMES = {
    "k": "append_key",
    "v": "append_value",
    "cache.k": "paged_kv_cache's K",
    "cache.v": "paged_kv_cache's V",
}
_APPEND_NAMES = KV_NAMES | {"slots": "positions", "append_kv": "append_paged_kv_cache"}
_MLA_NAMES = {
    "latent": "append_ckv",
    "k_pe": "append_kpe",
    "cache.latent": "ckv_cache",
    "cache.rope": "kpe_cache",
    "slots": "positions",
    "append_mla": "append_paged_mla_kv_cache",
}
_PACKING_NAMES = {"cu_seqlens": "append_indptr", "total_tokens": "nnz"}
_PAGE_TABLE = *PagedSlots._fields, "kv_last_page_len"
_LISTS = "Tensor kv_indices, Tensor kv_indptr, Tensor kv_last_page_len"
LAYOUTS = {"NHD": "nhd", "HND": "hnd"}


@replayed("append_key", "append_value", page_table=_PAGE_TABLE)
def append_paged_kv_cache(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: Tensor | tuple[Tensor, Tensor],
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    kv_layout: str = "NHD",
) -> None:
    """Store position p of request b in page `kv_indices[kv_indptr[b] + p // page_size]`, row `p % page_size`.

    Args:
        append_key, append_value: `[T, heads, head_dim]`. For an fp8 cache they may be fp8 too.
        batch_indices, positions: `[T]`. A negative request, or position -1, is padding. A position beyond its
            request's pages is a bad index.
        paged_kv_cache: A `(k, v)` pair, or one tensor with K and V on axis 1. Pages of one token may lack their axis.
        kv_indices, kv_indptr: Request b owns the pages `kv_indices[kv_indptr[b] : kv_indptr[b + 1]]`.
        kv_last_page_len: `[requests]`. Its values do not affect where a token goes.
        kv_layout: "NHD" for `[pages, page_size, heads, head_dim]`, "HND" for `[pages, heads, page_size, head_dim]`.
    """
    check_choice("kv_layout", kv_layout, LAYOUTS)
    caches = one_or_two("paged_kv_cache", paged_kv_cache)
    page_table = kv_indices, kv_indptr, kv_last_page_len
    _store_kv(append_key, append_value, batch_indices, positions, *caches, *page_table, kv_layout)


@replayed("append_ckv", "append_kpe", page_table=_PAGE_TABLE)
def append_paged_mla_kv_cache(
    append_ckv: Tensor,
    append_kpe: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    ckv_cache: Tensor | None,
    kpe_cache: Tensor | None,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
) -> None:
    """Like `append_paged_kv_cache`, for latent attention.

    Args:
        append_ckv, append_kpe: `[T, rank]` and `[T, rope_dim]`.
        ckv_cache, kpe_cache: `[pages, page_size, rank]` and `[pages, page_size, rope_dim]`. Both are needed.
    """
    page_table = kv_indices, kv_indptr, kv_last_page_len
    _store_mla(append_ckv, append_kpe, batch_indices, positions, ckv_cache, kpe_cache, *page_table)


def get_batch_indices_positions(
    append_indptr: Tensor,
    seq_lens: Tensor,
    nnz: int,
    batch_indices: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each new token's request and position, as two int32 `[nnz]` tensors.

    Args:
        append_indptr: `[requests + 1]`: where each request's new tokens start, then where the last one's end.
        seq_lens: `[requests]`: each request's length, with its new tokens.
        nnz: Tokens past `append_indptr[-1]` are padding. They get request -1 and position 0.
        batch_indices, positions: Tensors to write to. In these positions, padding keeps its values.
    """
    check_tensor("seq_lens", seq_lens, INDEX_DTYPES)
    count = sequence_count("append_indptr", append_indptr, "seq_lens", seq_lens)
    if seq_lens.ndim != 1 or seq_lens.shape[0] < count:
        raise ValueError(f"seq_lens must have an entry for each of the {count} requests, got {list(seq_lens.shape)}")
    nnz = check_int("nnz", nnz, minimum=0)
    for name, output in (("batch_indices", batch_indices), ("positions", positions)):
        if output is not None:
            check_device(name, check_tensor(name, output, [torch.int32]), "its input", seq_lens.device)
            if output.shape != (nnz,):
                raise ValueError(f"{name} must have shape [{nnz}], got {list(output.shape)}")
    if is_traced():
        requests, places = _traced_requests(append_indptr, seq_lens, nnz, current_order())
        return _copied(requests, places, batch_indices, positions)
    return _requests(append_indptr, seq_lens, nnz, None, batch_indices, positions)


def _requests(
    bounds: Tensor,
    lengths: Tensor,
    nnz: int,
    backend: str | None,
    batch_indices: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    given = {name: own for name, own in (("batch_indices", batch_indices), ("positions", positions)) if own is not None}
    if given:
        check_access({"append_indptr": bounds, "seq_lens": lengths, **given}, given)
    tensors = bounds, lengths, batch_indices, positions
    return run_index_job(_launched_requests, _requests_in_tensor_ops, backend, tensors, nnz, *tensors)


def _launched_requests(
    launch: IndexLauncher,
    record: Tensor | None,
    nnz: int,
    bounds: Tensor,
    lengths: Tensor,
    batch_indices: Tensor | None,
    positions: Tensor | None,
) -> tuple[Tensor, Tensor] | None:
    requests = bounds.new_empty(nnz, dtype=torch.int32) if batch_indices is None else batch_indices
    places = bounds.new_empty(nnz, dtype=torch.int32) if positions is None else positions
    options: Any = {"offsets_are_ends": True, "padding": 0, "keeps_padding": positions is not None}
    if not launch(Packing(nnz, bounds.shape[0] - 1, bounds, lengths, places, requests, record, **options)):
        return None
    if batch_indices is not None or positions is not None:
        torch.autograd.graph.increment_version((requests, places))
    return requests, places


def _requests_in_tensor_ops(
    nnz: int, bounds: Tensor, lengths: Tensor, batch_indices: Tensor | None, positions: Tensor | None
) -> tuple[Tensor, Tensor]:
    firsts = lengths[: bounds.shape[0] - 1] - (bounds[1:] - bounds[:-1])
    places, requests = bridge.in_callers_names(_PACKING_NAMES, reference.unpack, bounds, nnz, firsts)
    places = places.int().masked_fill_((requests < 0) & (places == -1), 0)
    return _copied(requests.int(), places, batch_indices, positions)


def _copied(
    requests: Tensor, places: Tensor, batch_indices: Tensor | None, positions: Tensor | None
) -> tuple[Tensor, Tensor]:
    if positions is not None:
        places = positions.copy_(positions.where(requests < 0, places))
    return requests if batch_indices is None else batch_indices.copy_(requests), places


_traced_requests = register(
    "batch_indices_positions(Tensor append_indptr, Tensor seq_lens, SymInt nnz, str? backend) -> (Tensor, Tensor)",
    _requests,
    lambda bounds, lengths, nnz, backend: tuple(bounds.new_empty(nnz, dtype=torch.int32) for _ in range(2)),
    compiled.LIBRARY,
)


def one_or_two(name: str, cache: object) -> tuple[Tensor, Tensor | None]:
    """K and V, or the one tensor that holds both."""
    if isinstance(cache, Tensor):
        return cache, None
    if isinstance(cache, (tuple, list)) and len(cache) == 2:
        first, second = cache
        if isinstance(first, Tensor) and isinstance(second, Tensor):
            return first, second
    raise wrong_type(name, cache, "a tensor or a pair of tensors")


def paged_views(name: str, first: Tensor, second: Tensor | None, kv_layout: str) -> tuple[Tensor, Tensor]:
    """K and V with four dimensions each, from what `one_or_two` returns."""
    if second is None:
        if first.ndim not in (4, 5) or first.shape[1] != 2:
            raise ValueError(f"{name} must have 5 dimensions, with K and V on axis 1, got {list(first.shape)}")
        first, second = first.unbind(1)
    if (dims := first.ndim) not in (3, 4) or second.ndim != dims or first.numel() == 0:
        raise ValueError(
            f"{name}'s K and V must have 4 dimensions and not be empty, "
            f"got {list(first.shape)} and {list(second.shape)}"
        )
    row_dim = 1 if kv_layout == "NHD" else 2
    return (first, second) if dims == 4 else (first.unsqueeze(row_dim), second.unsqueeze(row_dim))


@compiled.as_op(
    "append_paged_kv_cache",
    "Tensor append_key, Tensor append_value, Tensor batch_indices, Tensor positions, Tensor(a!) paged_kv_cache, "
    f"Tensor(b!)? paged_v_cache, {_LISTS}, str kv_layout",
)
def _store_kv(
    key: Tensor, value: Tensor, requests: Tensor, positions: Tensor, first: Tensor, second: Tensor | None, *rest: Any
) -> None:
    *lists, kv_layout = rest
    caches = paged_views("paged_kv_cache", first, second, kv_layout)
    _store(_APPEND_NAMES, _slots(positions, requests, *lists), key, value, caches, LAYOUTS[kv_layout])


@compiled.as_op(
    "append_paged_mla_kv_cache",
    "Tensor append_ckv, Tensor append_kpe, Tensor batch_indices, Tensor positions, Tensor(a!) ckv_cache, "
    f"Tensor(b!) kpe_cache, {_LISTS}",
)
def _store_mla(
    ckv: Tensor, kpe: Tensor, requests: Tensor, positions: Tensor, ckv_cache: Any, kpe_cache: Any, *lists: Tensor
) -> None:
    check_mla_pages(("ckv_cache", "kpe_cache"), ckv_cache, kpe_cache)
    _store(_MLA_NAMES, _slots(positions, requests, *lists), ckv, kpe, (ckv_cache, kpe_cache), None)


def check_mla_pages(names: tuple[str, str], ckv_cache: Tensor, kpe_cache: Tensor) -> None:
    """Our op also takes a flat cache, which it would mistake for one page."""
    check_dims(names[0], ckv_cache, "pages", "page_size", "width")
    check_dims(names[1], kpe_cache, "pages", "page_size", "width")


def _store(
    names: bridge.Names, slots: PagedSlots, first: Tensor, second: Tensor, caches: tuple[Any, ...], layout: str | None
) -> None:
    is_fp8 = getattr(first, "dtype", None) in FP8
    as_bytes = is_fp8 and byte_stores.are_bytes(first, second, *caches)
    if is_fp8 and not as_bytes:  # our ops read no fp8, and fp16 holds every fp8 number
        first, second = first.half(), second.half() if getattr(second, "dtype", None) in FP8 else second
    byte_stores.store(names, slots, (first, second, *caches), as_bytes, layout)


def _slots(
    positions: Tensor, batch_indices: Tensor, kv_indices: Tensor, kv_indptr: Tensor, kv_last_page_len: Tensor
) -> PagedSlots:
    bounds = shape_of("kv_indptr", kv_indptr)
    entries = check_dims("kv_last_page_len", kv_last_page_len, "requests")[0] + 1
    if len(bounds) == 1 and bounds[0] != entries:
        raise ValueError(f"kv_indptr must have {entries} entries, one more than kv_last_page_len, got {bounds[0]}")
    return PagedSlots(positions, batch_indices, kv_indices, kv_indptr)
