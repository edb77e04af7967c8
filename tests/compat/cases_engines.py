"""Calls of vLLM and SGLang."""

import torch

import rope_dispatch as rd
from rope_dispatch.compat import sglang

from ..support import oracle
from .cases import (
    BF16,
    E4M3,
    EPS,
    HEAD,
    PAGE_SIZE,
    PAGES,
    RANK,
    ROPE,
    Case,
    Dense,
    Stored,
    copied,
    joined,
    normalized,
    planes,
    returns_nothing,
    rotated,
    slots_of,
    values,
)
from .helpers import cos_sin_cache, fused_qkv

HEADS = 4, 2, 2
SLOTS = PAGES * PAGE_SIZE


def by_head(tensor):
    return tensor.unflatten(-1, (tensor.shape[-1] // HEAD, HEAD))


def flat_rotation(target, tokens, is_neox=True, rotary_dim=HEAD, table_dtype=BF16, gives=None, heads=False):
    """Also FlashInfer's. It `gives` back nothing, its "inputs" or "new" tensors."""
    query, key, _ = (by_head(it) if heads else it for it in fused_qkv(target, [tokens], HEADS, HEAD))
    positions, table = target.positions(tokens), cos_sin_cache(target, rotary_dim, table_dtype)
    exacts = [rotated(values(it, HEAD), table, positions, is_neox) for it in (query, key)]

    def outcomes(result):
        assert (result is None) == (gives is None)
        for output, source in zip(result or (query, key), (query, key), strict=True):
            assert (output is source, output.shape) == (gives != "new", source.shape)
        return list(map(Dense, result or (query, key), exacts))

    tensors = {"positions": positions, "query": query, "key": key, "cos_sin_cache": table}
    return Case(tensors | {"head_size": HEAD, "is_neox": is_neox}, outcomes)


def rotation_into_outputs(target, tokens, has_key=True, overwrites_key=False, **options):
    arguments = flat_rotation(target, tokens, **options).arguments
    outcomes, table = [], arguments["cos_sin_cache"]
    for name in ("query", "key") if has_key else ("query",):
        source = arguments[name]
        output = source if name == "key" and overwrites_key else target.guarded(source.shape, BF16)
        exact = rotated(values(source, HEAD), table, arguments["positions"], arguments["is_neox"])
        arguments[f"{name}_out"] = output
        outcomes.append(Dense(output, exact))
    return Case(arguments | ({} if has_key else {"key": None, "key_out": None}), returns_nothing(*outcomes))


def _norm_arguments(target, tokens, q, k, is_neox, rotary_dim, table_dtype):
    """The arguments that the norm calls share, and what becomes of q and k."""
    weights = [torch.nn.Parameter(target.guarded([HEAD], BF16)) for _ in "qk"]
    exacts = [normalized(values(it, HEAD), weight) for it, weight in zip((q, k), weights, strict=True)]
    positions = table = None
    if rotary_dim:
        positions, table = target.positions(tokens), cos_sin_cache(target, rotary_dim, table_dtype)
        exacts = [rotated(exact, table, positions, is_neox) for exact in exacts]
    return {"q_weight": weights[0], "k_weight": weights[1], "cos_sin_cache": table, "eps": EPS}, positions, exacts


def fused_qk_norm_rope(target, tokens, is_neox=True, rotary_dim=HEAD):
    qkv = target.guarded([tokens, sum(HEADS) * HEAD], BF16)
    q, k, _ = qkv.split([it * HEAD for it in HEADS], 1)
    shared, positions, exacts = _norm_arguments(target, tokens, q, k, is_neox, rotary_dim, BF16)
    sizes = dict(zip(("num_heads_q", "num_heads_k", "num_heads_v", "head_dim"), (*HEADS, HEAD), strict=True))
    arguments = shared | sizes | {"qkv": qkv, "is_neox": is_neox, "position_ids": positions}
    return Case(arguments, returns_nothing(*map(Dense, (q, k), exacts)))


def qk_norm_rope(target, tokens):
    q, k, _ = fused_qkv(target, [tokens], HEADS, HEAD)
    shared, positions, exacts = _norm_arguments(target, tokens, q, k, True, HEAD, torch.float32)

    def outcomes(result):
        assert result.shape == q.shape and result.is_contiguous()
        return list(map(Dense, (result, k), exacts))

    return Case(shared | {"q": q, "k": k, "positions": positions, "head_dim": HEAD}, outcomes)


def fused_inplace_qknorm_rope(target, tokens, is_neox=True, rotary_dim=HEAD):
    q, k = (target.guarded([tokens, 3, HEAD], BF16) for _ in "qk")
    shared, positions, exacts = _norm_arguments(target, tokens, q, k, is_neox, rotary_dim, torch.float32)
    arguments = shared | {"q": q, "k": k, "positions": positions, "is_neox": is_neox, "rope_dim": rotary_dim}
    return Case(arguments, returns_nothing(*map(Dense, (q, k), exacts)))


def _vllm_cache(target, shape, kv_cache_dtype, scale):
    """The cache as vLLM holds it, the same in its real dtype, and the scale that it is read with."""
    cache = target.guarded(shape, BF16 if kv_cache_dtype == "auto" else E4M3)
    if kv_cache_dtype == "auto":
        return cache, cache, None
    return cache if torch.version.hip else cache.view(torch.uint8), cache, scale  # on gfx94x bytes are another fp8


def vllm_store(target, tokens, kv_cache_dtype="auto", paged_attention=False):
    _, key, value = map(by_head, fused_qkv(target, [tokens + 2], HEADS, HEAD))
    (slots, slot_mapping), run = slots_of(target, tokens, pads=True), 8 if kv_cache_dtype == "auto" else 16
    arguments = {"key": key, "value": value, "slot_mapping": slot_mapping, "kv_cache_dtype": kv_cache_dtype}
    shapes = [PAGES, 2, HEAD // run, PAGE_SIZE, run], [PAGES, 2, HEAD, PAGE_SIZE]
    outcomes = []
    for name, shape, letters, scale in zip(("key", "value"), shapes, ("bhsd", "bhds"), (0.125, 0.25), strict=True):
        shape, letters = (shape, letters) if paged_attention else ([PAGES, PAGE_SIZE, 2, HEAD], "bshd")
        arguments[f"{name[0]}_scale"] = scale = target.tensor([scale])
        arguments[f"{name}_cache"], cache, scale = _vllm_cache(target, shape, kv_cache_dtype, scale)
        outcomes.append(Stored(cache, letters, copied(arguments[name][:tokens], HEAD), slots, scale))
    return Case(arguments, returns_nothing(*outcomes))


def fused_qknorm_rope_cache(
    target, tokens, rotary_dim=HEAD, table_dim=HEAD, kv_cache_dtype="auto", unstored=0, **options
):
    """The last `unstored` tokens have no entry in slot_mapping."""
    qkv, stored = target.guarded([tokens, sum(HEADS) * HEAD], BF16), max(0, tokens - unstored)
    q, k, v = sources = qkv.split([it * HEAD for it in HEADS], 1)
    weights = {f"{name}_weight": torch.nn.Parameter(target.guarded([HEAD], BF16)) for name in "qk"}
    positions, table = target.positions(tokens), cos_sin_cache(target, table_dim, BF16)
    exacts = [
        normalized(values(it, HEAD), weight, weight_offset=options.get("norm_weight_bias", 0))
        for it, weight in zip((q, k), weights.values(), strict=True)
    ]
    if rotary_dim:
        angles = [plane[:, : rotary_dim // 2] for plane in planes(table)]
        exacts = [rotated(exact, angles, positions, True) for exact in exacts]
    exacts.append(copied(v, HEAD))

    slots, slot_mapping = slots_of(target, stored, pads=True)
    arguments = {"qkv": qkv, "cos_sin_cache": table, "positions": positions, "slot_mapping": slot_mapping} | weights
    arguments |= {"num_q_heads": HEADS[0], "num_kv_heads": HEADS[1], "head_dim": HEAD, "rotary_dim": rotary_dim}
    in_caches = []
    for name, exact, scale in ("key", exacts[1], 0.125), ("value", exacts[2], 0.25):
        arguments[f"{name[0]}_scale"] = scale = target.tensor(scale)
        shape = [PAGES, PAGE_SIZE, HEADS[1], HEAD]
        arguments[f"{name}_cache"], cache, scale = _vllm_cache(target, shape, kv_cache_dtype, scale)
        in_caches.append(Stored(cache, "bshd", exact, slots + [-1] * (tokens - stored), scale))

    def outcomes(result):
        dtypes = options.get("q_dtype", BF16), BF16, BF16
        assert [(it.shape, it.dtype) for it in result] == list(zip((it.shape for it in sources), dtypes, strict=True))
        assert all(it.is_contiguous() for it in result)
        factors = 1 / options.get("q_scale", 1), 1, 1
        return [*map(Dense, result, exacts, factors), *in_caches]

    return Case(arguments | options | {"eps": EPS, "kv_cache_dtype": kv_cache_dtype}, outcomes)


def vllm_mla(target, tokens, kv_cache_dtype="auto", pe_dim=ROPE, row_bytes=656, is_neox=None, pads=True):
    """With `is_neox` it is the call that rotates too."""
    kv_c, k_pe = target.guarded([tokens + 2, RANK + pe_dim], BF16).split([RANK, pe_dim], 1)
    (slots, slot_mapping), scale = slots_of(target, tokens, pads), target.tensor([0.125])
    arguments = {"kv_c": kv_c, "k_pe": k_pe, "slot_mapping": slot_mapping, "kv_cache_dtype": kv_cache_dtype}
    latent, outcomes = copied(kv_c[:tokens], RANK), []
    rope = copied(k_pe[:tokens] if pe_dim else torch.zeros(tokens, ROPE), ROPE)
    if is_neox is None:
        arguments["scale"] = scale
    else:
        q_pe = target.guarded([tokens + 2, 3, 16 + ROPE], BF16)[..., 16:]
        positions, table = target.positions(tokens + 2), cos_sin_cache(target, ROPE, BF16)
        queries, rope = (rotated(values(it[:tokens], ROPE), table, positions[:tokens], is_neox) for it in (q_pe, k_pe))
        arguments |= {"q_pe": q_pe, "positions": positions, "cos_sin_cache": table, "is_neox": is_neox}
        arguments["kv_cache_scale"], outcomes = scale, [Dense(q_pe[:tokens], queries), Dense(k_pe[:tokens], rope)]

    if kv_cache_dtype != "fp8_ds_mla":
        shape = [PAGES, PAGE_SIZE, RANK + pe_dim]
        arguments["kv_cache"], cache, scale = _vllm_cache(target, shape, kv_cache_dtype, scale)
        outcomes.append(Stored(cache, "bsd", joined(latent, rope, axis=3) if pe_dim else latent, slots, scale))
        return Case(arguments, returns_nothing(*outcomes))
    arguments["kv_cache"] = rows = torch.full([PAGES, PAGE_SIZE, row_bytes], 60, dtype=torch.uint8).to(target.device)
    scales = rd.DynamicScales(rows[..., 512:528].view(torch.float32), min_scale=1e-4, power_of_two=True)
    outcomes.append(Stored(rows[..., :512].view(E4M3), "bsd", latent, slots, scales))
    if row_bytes == 656:
        outcomes.append(Stored(rows[..., 528:].view(BF16), "bsd", rope, slots))
    return Case(arguments, returns_nothing(*outcomes))


def sglang_rotation(target, tokens, is_neox=True, q_dtype=BF16, stores=None, pads=False, flat_v=True):
    """It `stores` through its own "arguments", or through "fused_args"."""
    q, k, v = map(by_head, fused_qkv(target, [tokens], HEADS, HEAD))
    q = q if q_dtype is BF16 else target.guarded(q.shape, q_dtype)
    positions, table = target.positions(tokens), cos_sin_cache(target, HEAD)
    exacts = [rotated(values(it, HEAD), table, positions, is_neox) for it in (q, k)]
    arguments = {"q": q, "k": k, "cos_sin_cache": table, "positions": positions, "is_neox": is_neox}
    outcomes = list(map(Dense, (q, k), exacts))
    if stores is not None:
        caches, (slots, out_loc) = (
            [target.guarded([SLOTS + 1, 2 * HEAD], BF16) for _ in "kv"],
            slots_of(target, tokens, pads),
        )
        outcomes += [
            Stored(by_head(it), "shd", new, slots) for it, new in zip(caches, (exacts[1], copied(v, HEAD)), strict=True)
        ]
        stored = {"v": v.flatten(1) if flat_v else v, "k_cache": caches[0], "v_cache": caches[1], "out_loc": out_loc}
        arguments |= stored if stores == "arguments" else {"fused_args": sglang.FusedSetKVBufferArg(*stored.values())}
    return Case(arguments, returns_nothing(*outcomes))


def _less_reserved(slots, options):
    return [-1 if slot == options.get("reserved_skip_index", 0) else slot for slot in slots]


def _rows(tensor):
    return oracle.copied(values(tensor, tensor.shape[-1]))


def store_cache(target, tokens, dtype=BF16, widths=(256, 256), **options):
    slots, indices = slots_of(target, tokens)
    k, v = target.guarded([tokens, sum(widths)], dtype).split(widths, 1)
    caches = [target.guarded([SLOTS, width], dtype) for width in widths]
    outcomes = [
        Stored(it, "sd", _rows(new), _less_reserved(slots, options)) for it, new in zip(caches, (k, v), strict=True)
    ]
    arguments = {"k": k, "v": v, "k_cache": caches[0], "v_cache": caches[1], "indices": indices}
    return Case(arguments | options, returns_nothing(*outcomes))


def set_mla_kv_buffer(target, tokens, dtype=BF16, paged=False, rope_dim=ROPE, spare=0, **options):
    (slots, loc), width = slots_of(target, tokens), RANK + rope_dim
    new = target.guarded([tokens, 1, width], dtype)
    pages = target.guarded([PAGES, 2, PAGE_SIZE, 1, width + spare], dtype)
    buffer = pages[:, 1] if paged else pages.flatten(0, 2)[:SLOTS]
    outcome = Stored(buffer[..., :width], "bshd" if paged else "shd", _rows(new), _less_reserved(slots, options))
    arguments = {"kv_buffer": buffer, "loc": loc, "cache_k_nope": new[..., :RANK], "cache_k_rope": new[..., RANK:]}
    return Case(arguments | options, returns_nothing(outcome))
