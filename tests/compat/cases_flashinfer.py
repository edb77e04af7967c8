"""Calls of FlashInfer."""

import numpy as np
import torch

import rope_dispatch as rd

from ..support import oracle
from ..support.harness import FP4
from .cases import (
    BF16,
    E4M3,
    EPS,
    FP8_ULPS,
    HEAD,
    PAGE_SIZE,
    PAGES,
    RANK,
    ROPE,
    Case,
    Dense,
    Stored,
    copied,
    given_or_new,
    joined,
    normalized,
    returns_nothing,
    rotated,
    slots_of,
    values,
)
from .cases_engines import HEADS, by_head
from .helpers import cos_sin_cache, fused_qkv

OWNED_PAGES = [[4, 1], [], [5], [0, 3]]  # of each request
LETTERS = {"NHD": "bshd", "HND": "bhsd"}


def _computed(frequencies, amplitude=1.0):
    return (oracle.Computed(frequencies, 2**31 - 1, amplitude),) * 2


def _ladder(width, theta):
    return theta ** -(np.arange(0, width, 2) / width)


def _indices(target, **lists):
    return {name: target.tensor(it, torch.int32) for name, it in lists.items()}


def apply_rope(target, tokens, inplace, llama, ragged, **options):
    q, k, _ = map(by_head, fused_qkv(target, [tokens], HEADS, HEAD))
    frequencies = _ladder(options.get("rotary_dim", HEAD), options.get("rope_theta", 5e5 if llama else 1e4))
    slowed = frequencies / options.get("rope_scale", 8 if llama else 1)
    if llama:  # by wavelength, as Llama 3.1's report has it
        length, low, high = options.get("old_context_len", 8192), options.get("low_freq_factor", 1), 4
        wavelengths = 2 * np.pi / frequencies
        between = slowed + (frequencies - slowed) * (length / wavelengths - low) / (high - low)
        slowed = np.select([wavelengths < length / high, wavelengths > length / low], [frequencies, slowed], between)
    half = tokens // 2
    positions = [*range(40, 40 + half), *range(3, 3 + half)]
    places = {"indptr": [0, half, half, tokens], "offsets": [40, 9, 3]} if ragged else {"pos_ids": positions}
    exacts = [rotated(values(it, HEAD), _computed(slowed), positions, not options.get("interleave")) for it in (q, k)]

    def outcomes(result):
        assert result is None if inplace else [it.shape for it in result] == [q.shape, k.shape]
        return list(map(Dense, result or (q, k), exacts))

    return Case({"q": q, "k": k} | _indices(target, **places) | options, outcomes)


def _page_table(target, tokens, pads):
    """The slots, and the tensors that lead to them."""
    places = [(3, 7), (-1, 0) if pads else (0, 4), (2, 0), (0, 3), (3, 0), (0, 1)][:tokens]
    slots = [-1 if it < 0 else OWNED_PAGES[it][at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for it, at in places]
    lists = {"batch_indices": [it for it, _ in places], "positions": [at for _, at in places]}
    return slots, _indices(target, **lists, kv_indices=[4, 1, 5, 0, 3], kv_indptr=[0, 2, 2, 3, 5])


def _pages(target, kv_layout, width, dtype, stacked=False):
    """As the argument, and as K and V."""
    shape = [PAGE_SIZE, 2, width] if kv_layout == "NHD" else [2, PAGE_SIZE, width]
    if stacked:
        return (both := target.guarded([PAGES, 2, *shape], dtype)), both.unbind(1)
    return (pair := tuple(target.guarded([PAGES, *shape], dtype) for _ in "kv")), pair


def _as_bytes(cache):
    return cache.view(torch.uint8) if isinstance(cache, torch.Tensor) else tuple(map(_as_bytes, cache))


def append_paged(target, tokens, kv_layout="NHD", stacked=False, dtype=BF16, pads=False):
    slots, table = _page_table(target, tokens, pads)
    new = dict(zip(("append_key", "append_value"), target.guarded([tokens, 2, 2, HEAD], dtype).unbind(1), strict=True))
    cache, views = _pages(target, kv_layout, HEAD, dtype, stacked)
    outcomes = [
        Stored(it, LETTERS[kv_layout], copied(own, HEAD), slots) for it, own in zip(views, new.values(), strict=True)
    ]
    table |= _indices(target, kv_last_page_len=[1, 0, 1, 4])
    return Case(new | table | {"paged_kv_cache": cache, "kv_layout": kv_layout}, returns_nothing(*outcomes))


def append_paged_mla(target, tokens, dtype=BF16, pads=False):
    slots, arguments = _page_table(target, tokens, pads)
    outcomes = []
    for name, width in ("ckv", RANK), ("kpe", ROPE):
        new, cache = target.guarded([tokens, width], dtype), target.guarded([PAGES, PAGE_SIZE, width], dtype)
        arguments |= {f"append_{name}": new, f"{name}_cache": cache}
        outcomes.append(Stored(cache, "bsd", copied(new, width), slots))
    return Case(arguments | _indices(target, kv_last_page_len=[1, 0, 1, 4]), returns_nothing(*outcomes))


def get_batch_indices_positions(target, tokens, gives=False):
    half, kept = tokens // 2, 77 if gives else 0
    arguments = _indices(target, append_indptr=[0, half, half, tokens], seq_lens=[10 + half, 4, half])
    given = _indices(target, batch_indices=[77] * (tokens + 2), positions=[77] * (tokens + 2)) if gives else {}
    lists = [0] * half + [2] * half + [-1, -1], [*range(10, 10 + half), *range(half), kept, kept]

    def outcomes(result):
        assert all(it is output for it, output in zip(given.values(), result, strict=False))
        return [Dense(it, oracle.copied(np.array(own))) for it, own in zip(result, lists, strict=True)]

    return Case(arguments | given | {"nnz": tokens + 2}, outcomes)


def _split_heads(target, tokens, mla, nope, adjacent, is_neox):
    """The arguments that the fp8 rotations share, and each part's result before its scale."""
    arguments, exacts = {"cos_sin_cache": cos_sin_cache(target, ROPE), "is_neox": is_neox}, {}
    arguments["pos_ids"] = positions = target.positions(tokens, dtype=torch.int32)
    for name, heads in ("q", [3]), ("k", [] if mla else [2]):
        rope, rest = target.guarded([tokens, *heads, ROPE + nope], BF16).split([ROPE, nope], -1)
        arguments |= {f"{name}_rope": rope, f"{name}_nope": (rest if adjacent else rest.clone()) if nope else None}
        exacts[f"{name}_rope"] = rotated(values(rope, ROPE), arguments["cos_sin_cache"], positions, is_neox)
        exacts[f"{name}_nope"] = (
            copied(rest, nope) if nope else oracle.Exact(*(it[..., :0] for it in exacts[f"{name}_rope"]))
        )
    return arguments, exacts


def _fp8_outcomes(target, arguments, exacts, names, gives, dtype):
    """Adds the outputs to `arguments` if the call `gives` them."""
    for name in names if gives else ():
        shape = arguments[name].shape
        arguments[f"{name}_out"] = target.guarded([*shape[:-1], shape[-1] + 16], dtype)[..., 16:]

    def outcomes(result):
        for name, output in zip(names, result, strict=True):
            like = arguments[f"{name[0]}_rope"][..., :0] if arguments[name] is None else arguments[name]
            assert given_or_new(output, arguments.get(f"{name}_out"), like).dtype == dtype
            yield Dense(output, exacts[name], arguments.get("quant_scale_q" if name[0] == "q" else "quant_scale_kv", 1))

    return lambda result: list(outcomes(result))


def rope_quantize(target, tokens, mla=False, nope=64, gives=False, dtype=E4M3, is_neox=True, **scales):
    arguments, exacts = _split_heads(target, tokens, mla, nope, True, is_neox)
    arguments |= scales | ({} if gives or dtype is E4M3 else {"quantize_dtype": dtype})
    names = "q_rope", "k_rope", "q_nope", "k_nope"
    return Case(arguments, _fp8_outcomes(target, arguments, exacts, names, gives, dtype))


def rope_quantize_append(
    target, tokens, mla=False, nope=64, adjacent=True, gives=False, kv_layout="NHD", is_neox=True, pads=False, **scales
):
    arguments, exacts = _split_heads(target, tokens, mla, nope, adjacent, is_neox)
    slots, table = _page_table(target, tokens, pads)
    if mla:
        caches = tuple(target.guarded([PAGES, PAGE_SIZE, width], E4M3) for width in (nope, ROPE))
        v, letters, news = None, "bsd", (exacts["k_nope"], exacts["k_rope"])
    else:
        caches, v = _pages(target, kv_layout, ROPE + nope, E4M3)[0], target.guarded([tokens, 2, ROPE + nope], BF16)
        letters, news = LETTERS[kv_layout], (joined(exacts["k_rope"], exacts["k_nope"], axis=3), copied(v, ROPE + nope))
    scale = torch.tensor(1 / scales.get("quant_scale_kv", 1))
    stored = [Stored(cache, letters, new, slots, scale) for cache, new in zip(caches, news, strict=True)]
    arguments |= table | scales | {"v": v, "paged_kv_cache": caches, "page_size": PAGE_SIZE, "kv_layout": kv_layout}
    of_q = _fp8_outcomes(target, arguments, exacts, ("q_rope", "q_nope"), gives, E4M3)
    return Case(arguments, lambda result: of_q(result) + stored)


def _scaled_append(target, tokens, kv_layout, codes, scales, arguments):
    _, key, value = map(by_head, fused_qkv(target, [tokens + 2], HEADS, HEAD))
    slots, slot_mapping = slots_of(target, tokens, pads=True)
    parts = zip(codes, scales, (key, value), strict=True)
    outcomes = [Stored(it, LETTERS[kv_layout], copied(new[:tokens], HEAD), slots, scale) for it, scale, new in parts]
    arguments |= {"append_key": key, "append_value": value, "slot_mapping": slot_mapping, "kv_layout": kv_layout}
    return Case(arguments, returns_nothing(*outcomes))


def nvfp4_append(target, tokens, kv_layout="NHD", stacked=False, numbers=False):
    cache, codes = _pages(target, kv_layout, HEAD // 2, FP4, stacked)
    cache_sf, groups = _pages(target, kv_layout, HEAD // 16, E4M3, stacked)
    factors = {"k_scale": 0.125, "v_scale": 0.5}
    tensors = {name: target.tensor([it]) for name, it in factors.items()}
    scales = [rd.DynamicScales(it, global_scale=factor) for it, factor in zip(groups, tensors.values(), strict=True)]
    arguments = {"paged_kv_cache": _as_bytes(cache), "kv_cache_sf": cache_sf} | (factors if numbers else tensors)
    return _scaled_append(target, tokens, kv_layout, codes, scales, arguments)


def fp8_token_head_append(target, tokens, kv_layout="NHD", stacked=False, inline=True, kv_data_type="e4m3"):
    dtype = E4M3 if kv_data_type == "e4m3" else kv_data_type
    cache, rows = _pages(target, kv_layout, HEAD + 16, torch.int8, stacked)
    for it in rows:
        it.view(torch.uint8).bitwise_and_(63)  # no NaN, as a code or as a scale
    scales = [it[..., HEAD : HEAD + 4].view(torch.float32) for it in rows]
    scales = scales if inline else [it.clone(memory_format=torch.contiguous_format) for it in scales]
    arguments = {"paged_kv_cache": _as_bytes(cache), "kv_cache_sf": tuple(it[..., 0] for it in scales)}
    codes, arguments["kv_data_type"] = [it[..., :HEAD].view(dtype) for it in rows], kv_data_type
    return _scaled_append(target, tokens, kv_layout, codes, list(map(rd.DynamicScales, scales)), arguments)


def fused_qk_rmsnorm_rope(target, tokens, flat=False, gives=False, **options):
    grid, widths, batch = {"ppf": 2, "pph": 3, "ppw": 2}, {"frame": 44, "height": 42, "width": 42}, tokens // 3
    qkv = target.guarded([batch * 12, sum(HEADS) * HEAD] if flat else [batch, 12, sum(HEADS) * HEAD], BF16)
    heads = np.split(values(qkv, HEAD, qkv.ndim - 1), np.cumsum(HEADS[:2]), axis=2)
    weights = [target.guarded([count * HEAD], BF16) for count in HEADS[:2]]

    frequencies = np.concatenate([_ladder(it, options.get("base", 1e4)) for it in widths.values()])
    if "factor" in options:
        pairs = np.concatenate([np.arange(it // 2) for it in widths.values()])
        frequencies *= np.interp(pairs, [options["low"], options["high"]], [1, 1 / options["factor"]])
    angles = _computed(frequencies, options.get("attention_factor", 1))
    positions = np.tile(list(np.ndindex(*grid.values())), (batch, 1))[None]
    axes = np.repeat(range(3), [it // 2 for it in widths.values()])
    exacts = [
        rotated(
            normalized(it, weight, across_heads=True) if options.get("is_qk_norm", True) else it,
            *(angles, positions, not options.get("interleave", True)),
            axes=axes,
        )
        for it, weight in zip(heads, weights, strict=False)
    ]
    dtype = E4M3 if options.get("output_fp8") else BF16
    likes = {f"{it}_out": target.guarded([*qkv.shape[:-1], n, HEAD], dtype) for it, n in zip("qkv", HEADS, strict=True)}
    factors = [options.get(name, 1) for name in ("output_quant_scale", "output_quant_scale", "v_quant_scale")]

    def outcomes(result):
        outputs = [
            given_or_new(it, like if gives else None, like) for it, like in zip(result, likes.values(), strict=True)
        ]
        assert [it.dtype for it in outputs] == [dtype] * 3
        ulps = [FP8_ULPS + 16] * 3  # api.md allows a norm 12 more, and computed angles 4
        return list(map(Dense, outputs, [*exacts, oracle.copied(heads[2])], factors, ulps))

    sizes = grid | {f"num_{name}_channels": it for name, it in widths.items()} | {"head_dim": HEAD}
    sizes |= {f"num_heads_{name}": count for name, count in zip("qkv", HEADS, strict=True)}
    tensors = {"qkv": qkv, "q_weight": weights[0], "k_weight": weights[1], "eps": EPS} | (likes if gives else {})
    return Case(tensors | sizes | options, outcomes)
