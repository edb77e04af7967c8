"""Generated calls, each held to the oracle in whole guarded buffers.

An example is one `Model`, which decides what a kernel is compiled for, and several calls to it.
`--cases N` sets the count of calls for each target.
"""

import contextlib
import functools
import math
import random
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import rope_dispatch as rd

from ..support.harness import (
    CODE_DTYPES,
    DTYPES,
    E8M0,
    FP4,
    LAYOUTS,
    STYLES,
    Snapshot,
    as_if_many_tokens,
    shape_in,
)
from ..support.reading import check_gather, check_move

SHARDS = 14  # so that workers can share them
TABLE_ROWS, PAGES = 40, 7
ODD_POSITIONS = [-1, -1, TABLE_ROWS - 1, TABLE_ROWS, -2, 2**31 - 1, -(2**31)]
ODD_FLOATS = [-1.0, -3.75, 1e-30, 2.0**24, 0.5, math.nan, math.inf, -math.inf]
PARAMETERS = ["shared", "by head", "flat", None]

OPS = ["append_kv", "rotary_embedding", "append_mla", "mla_rope", "apply_cos_sin", "move_tokens", "gather"]
EXTRAS = ["q_out", "k_out", "q_factor", "q_nope", "no k", "no cache", "no v", "5-D", "MLA", "no table"]
SCALES = [None, "one", "by head", torch.float32, torch.float32, E8M0, torch.float8_e4m3fn]


class NormKind(NamedTuple):
    dtype: torch.dtype
    weight: str | None = "shared"  # one of PARAMETERS
    bias: str | None = None
    centered: bool = False
    across_heads: bool = False
    after_rotation: bool = False


class Format(NamedTuple):
    """Of an output, or of one tensor of a cache. What its dtype or width does not allow is left out."""

    dtype: torch.dtype
    scale: str | torch.dtype | None = None  # "one", "by head", or the dtype of dynamic scales
    groups: int = 1  # at most
    power_of_two: bool = False


class Model(NamedTuple):
    op: str
    layout: str
    dtype: torch.dtype
    style: str
    heads: tuple[int, int]
    pairs: int
    before: int  # channels that do not rotate
    after: int
    v_width: int
    inplace: bool
    inverse: bool
    table_dtype: torch.dtype
    formats: tuple[Format, Format]
    index_dtype: torch.dtype
    axes: tuple[int, ...] | None
    angles: (
        str  # "stored", "computed" or "float". For `apply_cos_sin` the last two are angles for all heads, and for each
    )
    norms: tuple[NormKind | None, ...]  # of q, of k, and of v or the latent
    extras: frozenset[str]  # of EXTRAS, for the ops that have them
    output_formats: tuple[Format | None, Format | None]  # of q and of k, in place of a plain output or none
    hadamard: int  # at most
    alignment: int  # of every stride and offset, in elements


@st.composite
def models(draw):
    step = draw(st.sampled_from([8, 8, 1]))
    dtype, heads = draw(st.sampled_from(DTYPES)), draw(st.tuples(st.integers(1, 9), st.integers(1, 4)))
    pairs = step * draw(st.integers(1, 9) | st.sampled_from([16, 33]))
    rest, dtypes = st.sampled_from([0, 0, 1, 2, 5]).map(step.__mul__), st.sampled_from(DTYPES)
    parameters, flags = st.sampled_from(PARAMETERS), st.booleans()
    any_norm = st.builds(NormKind, dtypes, parameters, st.none() | parameters, flags, flags, flags)
    norm = st.none() | dtypes.map(NormKind) | any_norm
    codes = st.builds(
        Format, st.sampled_from(CODE_DTYPES), st.sampled_from(SCALES), st.sampled_from([1, 2, 4, 9]), flags
    )
    first_format = draw(codes | st.just(Format(dtype)) | dtypes.map(Format))
    return Model(
        draw(st.sampled_from(OPS)),
        draw(st.sampled_from(LAYOUTS)),
        dtype,
        draw(st.sampled_from(STYLES)),
        heads,
        pairs,
        before=draw(rest),
        after=draw(rest),
        v_width=step * draw(st.integers(1, 20)),
        inplace=draw(st.booleans()),
        inverse=draw(st.booleans()),
        table_dtype=draw(st.sampled_from([torch.float32, torch.float32, *DTYPES])),
        formats=(first_format, draw(st.just(first_format) | codes | dtypes.map(Format))),
        index_dtype=draw(st.sampled_from([torch.int64, torch.int32])),
        axes=draw(
            st.none() | st.lists(st.integers(0, 3), min_size=1, max_size=5).map(lambda it: (*it * pairs,)[:pairs])
        ),
        angles=draw(st.sampled_from(["stored", "stored", "computed", "float"])),
        norms=draw(st.tuples(norm, norm, st.none() | norm)),
        extras=draw(st.frozensets(st.sampled_from(EXTRAS), max_size=4)),
        output_formats=draw(st.tuples(*[st.none() | st.none() | codes | dtypes.map(Format)] * 2)),
        hadamard=draw(st.sampled_from([1, 1, 1, 2, 8, 256, 256])),
        alignment=draw(st.sampled_from([16, 8, 8, 4, 1])),
    )


class Caller:
    """Makes one call's token counts, strides, offsets and indices."""

    def __init__(self, target, model, dice):
        self.target, self.model, self.dice = target, model, dice
        self.batch, self.sequence = dice.choice([1, 1, 2, 3]), dice.choice([0, 1, 1, 2, 3, 5, 11, 17])
        self.tokens = [self.batch * self.sequence] if model.layout == "thd" else [self.batch, self.sequence]
        self.page_size, self.has_bad_index = dice.choice([8, 9, 16]), False
        self.cache_layout = dice.randrange(3)

    def strided(self, shape, dtype):
        """Its dimensions lie in any order, with gaps, in a guarded buffer."""
        dice, alignment = self.dice, self.model.alignment
        order = dice.sample(range(len(shape) - 1), len(shape) - 1)
        order.insert(dice.randrange(len(shape)) if alignment == 1 and dice.random() < 0.3 else 0, len(shape) - 1)
        strides, extent = [0] * len(shape), dice.choice([1, 1, 2]) if alignment == 1 else 1
        for dim in order:
            strides[dim] = extent
            extent = alignment * (math.ceil(extent * max(shape[dim], 1) / alignment) + dice.choice([0, 0, 1]))
        buffer = self.target.guarded([extent], dtype, misalign=alignment * dice.randrange(3))
        return buffer.as_strided(shape, strides)

    def heads(self, count, width):
        """A count of None makes a tensor that all heads share."""
        letters = self.model.layout.replace("h", "") if count is None else self.model.layout
        return self.strided(shape_in(letters, self.batch, self.sequence, count, width), self.model.dtype)

    def indices(self, values, odd_values, is_bad):
        if values.numel() and self.dice.random() < 0.4:
            if self.model.index_dtype == torch.int64:
                odd_values = [*odd_values, 2**32, 2**32 + 1, -(2**32)]
            values.view(-1)[self.dice.randrange(values.numel())] = odd = self.dice.choice(odd_values)
            self.has_bad_index |= is_bad(odd)
        spaced = values.to(self.model.index_dtype).unsqueeze(-1).repeat_interleave(self.dice.choice([1, 1, 3]), -1)
        return spaced.to(self.target.device)[..., -1]

    def positions(self, table):
        shape = self.tokens if len(self.tokens) == 1 else [self.dice.choice([self.batch, 1]), self.sequence]
        shape = shape if table.axes is None else [max(table.axes) + 1, *shape]
        if self.model.angles == "float":
            values = (torch.randn(shape) * 10.0 ** self.dice.randrange(-1, 7)).unsqueeze(-1).repeat_interleave(2, -1)
            if values.numel() and self.dice.random() < 0.4:
                values.view(-1, 2)[self.dice.randrange(values.numel() // 2)] = odd = self.dice.choice(ODD_FLOATS)
                self.has_bad_index |= not math.isfinite(odd)
            return values.to(self.target.device)[..., -1]
        return self.indices(torch.randint(TABLE_ROWS, shape), ODD_POSITIONS, lambda it: not -1 <= it < TABLE_ROWS)

    def slots(self):
        count = PAGES * self.page_size
        slots = torch.randperm(count)[: math.prod(self.tokens)].view(self.tokens)
        return self.indices(slots, [-1, -1, -5, count, 2**31 - 1], lambda it: it >= count)

    def cache_tensor(self, form, leading, width, heads, run=None):
        """Or an output, and its scale. `run` makes it 5-D."""
        dtype = torch.int8 if form.dtype == FP4 and width % 2 else form.dtype
        elements = width // 2 if dtype == FP4 else width
        if run is None:
            tensor = self.strided([*leading, elements], dtype)
        else:
            run = math.gcd(elements, run)
            tensor = self.strided([*leading[:2], elements // run, leading[2], run], dtype)
        if not isinstance(form.scale, torch.dtype):
            has_scale = form.scale is not None or dtype in (torch.int8, FP4)
            return tensor, self.target.scale(*[heads] * (form.scale == "by head")) if has_scale else None
        groups = max(count for count in range(1, form.groups + 1) if elements % count == 0)
        global_scale = self.target.scale() if form.scale == torch.float8_e4m3fn and form.groups > 1 else None
        scales = self.strided([*leading, groups], form.scale)
        return tensor, rd.DynamicScales(
            scales, min_scale=1e-3, power_of_two=form.power_of_two, global_scale=global_scale
        )

    def kv_cache(self, widths):
        heads, size, extras = self.model.heads[1], self.page_size, self.model.extras
        layouts = [("hnd", [PAGES, heads, size]), ("nhd", [PAGES, size, heads]), ("nhd", [PAGES * size, heads])]
        layout, shape = layouts[0 if "5-D" in extras else self.cache_layout]
        k, k_scale = self.cache_tensor(self.model.formats[0], shape, widths[0], heads, 8 if "5-D" in extras else None)
        v, v_scale = (
            (None, None) if "no v" in extras else self.cache_tensor(self.model.formats[1], shape, widths[1], heads)
        )
        return rd.KVCache(k, v, layout=layout, k_scale=k_scale, v_scale=v_scale)

    def mla_cache(self, widths):
        shape = [PAGES, self.page_size] if self.cache_layout else [PAGES * self.page_size]
        (latent, scale), (rope, _) = (
            self.cache_tensor(form, shape, width, 1) for form, width in zip(self.model.formats, widths, strict=True)
        )
        if rope.dtype in (torch.int8, FP4) and not isinstance(scale, torch.Tensor):  # these need a fixed scale
            rope = self.strided([*shape, widths[1]], torch.float8_e4m3fn)
        if latent.dtype == rope.dtype:
            latent, rope = self.strided([*shape, latent.shape[-1] + rope.shape[-1]], rope.dtype).split(
                [latent.shape[-1], rope.shape[-1]], -1
            )
        return rd.MLACache(latent, rope, scale=scale)

    def norm(self, place, heads, width):
        if (kind := self.model.norms[place]) is None:
            return None
        shapes = {"shared": [width], "by head": [heads, width], "flat": [heads * width]}
        weight, bias = (form and self.strided(shapes[form], kind.dtype) for form in (kind.weight, kind.bias))
        # The native kernels find scales, or transform, under a norm across at most this many unaligned channels.
        forms = [*self.model.output_formats[place : place + 1], *self.model.formats[max(place - 1, 0) : place]]
        finds_scales = any(form is not None and isinstance(form.scale, torch.dtype) for form in forms)
        is_too_wide = (finds_scales or self.model.hadamard > 1) and heads * width > 1024
        flags = {"centered": kind.centered, "across_heads": kind.across_heads and not is_too_wide}
        after_rotation = kind.after_rotation and place < 2
        return rd.HeadNorm(
            weight, 1e-3, self.dice.choice([0.0, 1.0]), bias=bias, after_rotation=after_rotation, **flags
        )

    def output(self, name, heads, width, may_convert=True):
        """The options that say where q or k goes."""
        model, options = self.model, {}
        if name == "q" and "q_factor" in model.extras:
            shape = self.tokens[-1:] if self.dice.random() < 0.3 else self.tokens
            options["q_factor"] = self.strided(shape, torch.float32)
        if (form := model.output_formats[name == "k"]) is None or not may_convert:
            return options | ({f"{name}_out": self.heads(heads, width)} if f"{name}_out" in model.extras else {})
        leading = shape_in(model.layout, self.batch, self.sequence, heads, width)[:-1]
        tensor, scale = self.cache_tensor(form, leading, width, math.gcd(heads, model.heads[1]))
        return options | {f"{name}_out": tensor, f"{name}_scale": scale}

    def table(self, width=1):
        """`width` is that of the heads that it may transform."""
        model, target = self.model, self.target
        if model.angles != "stored":
            table = target.table(2 * model.pairs, TABLE_ROWS, model.style, model.axes, stored=False)
        else:
            built = target.table(2 * model.pairs, TABLE_ROWS)
            planes = (self.strided(it.shape, model.table_dtype).copy_(it) for it in (built.cos, built.sin))
            table = rd.RopeTable(*planes, style=model.style, axes=model.axes)
        return table.with_hadamard(size) if (size := math.gcd(width, model.hadamard)) > 1 else table

    def own_angles(self, heads):
        shape, model = [*self.tokens, self.model.pairs], self.model
        if model.angles != "stored":
            batch = self.batch if model.layout == "thd" else self.dice.choice([self.batch, 1])
            shape = shape_in(model.layout, batch, self.sequence, heads if model.angles == "float" else 1, model.pairs)
        return [self.strided(shape, model.table_dtype) for _ in range(2)]

    def cache_and_slots(self, make_cache, widths):
        return (None, None) if "no cache" in self.model.extras else (make_cache(widths), self.slots())

    def arguments(self):
        """The harness's check for the op, and what to pass it."""
        target, model, rope = self.target, self.model, 2 * self.model.pairs
        (q_heads, kv_heads), width = model.heads, model.before + rope + model.after
        options = {"layout": model.layout, "inplace": model.inplace}
        if model.op in ("mla_rope", "append_mla"):
            return self.mla_arguments(options)
        if model.op in ("gather", "move_tokens"):
            return self.reading_arguments(width)

        kv_heads = q_heads if model.op == "apply_cos_sin" and model.angles == "float" else kv_heads
        q, k = self.heads(q_heads, width), self.heads(kv_heads, width)
        options |= {"rotary_offset": model.before} | self.output("q", q_heads, width)
        options |= {"q_norm": self.norm(0, q_heads, width), "k_norm": self.norm(1, kv_heads, width)}
        options |= self.output("k", kv_heads, width, may_convert=model.op != "append_kv")
        if model.op == "apply_cos_sin":
            return target.check_cos_sin, (q, k, *self.own_angles(q_heads)), options | {"style": model.style}
        rotation = (table := self.table(width)), self.positions(table)
        if model.op == "rotary_embedding":
            return target.check_rotary, (q, k, *rotation), options | {"inverse": model.inverse}
        options["return_k"] = "no k" not in model.extras or "k_out" in options
        v = None if "no v" in model.extras else self.heads(kv_heads, model.v_width)
        options["v_norm"] = None if v is None else self.norm(2, kv_heads, model.v_width)
        tensors = k, v, *self.cache_and_slots(self.kv_cache, [width, model.v_width])
        return target.check_append, (*tensors, *rotation, q), options

    def mla_arguments(self, options):
        model, rope, (q_heads, kv_heads) = self.model, 2 * self.model.pairs, self.model.heads
        q, k_pe, width = self.heads(q_heads, model.before + rope), self.heads(None, rope), model.before + rope
        rotation = (table := self.table()), self.positions(table)
        if model.op == "mla_rope":
            kv = self.heads(kv_heads, model.before + model.v_width)
            return self.target.check_mla, (q, kv, k_pe, *rotation), options
        if "q_nope" in model.extras:
            options["q_nope"], width = self.heads(q_heads, model.v_width), width + model.v_width
            options["inplace"] &= "q_out" in model.extras
        options |= {"q_norm": self.norm(0, q_heads, width), "latent_norm": self.norm(2, 1, model.v_width)}
        options |= self.output("q", q_heads, width) | {"return_k": "no k" not in model.extras}
        tensors = self.heads(None, model.v_width), k_pe, *self.cache_and_slots(self.mla_cache, [model.v_width, rope])
        return self.target.check_append_mla, (*tensors, *rotation, q), options

    def reading_arguments(self, width):
        model, dice, is_mla = self.model, self.dice, "MLA" in self.model.extras
        make_cache, widths = (
            (self.mla_cache, [model.v_width, width]) if is_mla else (self.kv_cache, [width, model.v_width])
        )
        table = None if "no table" in model.extras else self.table(1 if is_mla else width)
        options = {} if table is None else {"table": table, "rotary_offset": model.before}
        if model.op == "gather":
            options |= {"dtype": model.dtype if model.inverse else None} | (
                {} if table is None else {"positions": self.positions(table)}
            )
            return functools.partial(check_gather, self.target), (make_cache(widths), self.slots()), options

        # Layers mostly have the same strides, but need not.
        state, caches, self.tokens = dice.getstate(), [], [math.prod(self.tokens)]
        for layer in range(model.heads[0] % 4 + 1):
            if layer < 3:
                dice.setstate(state)
            caches.append(make_cache(widths))
        if table is not None and dice.random() < 0.5:
            shifts = torch.randint(1 - TABLE_ROWS, TABLE_ROWS, self.tokens)
            options["shift"] = self.indices(shifts, [-1, *ODD_POSITIONS, -TABLE_ROWS], lambda it: abs(it) >= TABLE_ROWS)
        elif table is not None:
            options["shift"] = dice.randrange(1 - TABLE_ROWS, TABLE_ROWS)
        slots = self.slots(), None if model.inplace else self.slots()
        return (
            lambda *given, **options: check_move(self.target, list(given[2:]), *given[:2], **options),
            (*slots, *caches),
            options,
        )

    def check(self):
        check, arguments, options = self.arguments()
        before = Snapshot(*arguments, *options.values())
        with pytest.raises(IndexError) if self.has_bad_index else contextlib.nullcontext():
            check(*arguments, **options)
            rd.check_indices()
        if self.has_bad_index and not self.target.defers_faults:
            before.assert_unchanged()


@pytest.mark.parametrize("shard", range(SHARDS))
def test_generated_calls(target, shard, request, record_property):
    cases = request.config.getoption("--cases") or (280 if request.config.getoption("--full") else 112)
    record_property("cases", check_generated_calls(target, math.ceil(cases / SHARDS), shard))


def check_generated_calls(target, wanted, shard):
    calls = set()
    calls_per_model = max(2, math.isqrt(wanted))

    @seed(shard)
    @settings(
        max_examples=2 * math.ceil(wanted / calls_per_model),
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(models(), st.integers(0, 2**32))
    def check(model, first_seed):
        if len(calls) >= wanted and (model, first_seed) not in calls:  # a failed example is run again
            return
        for call_seed in range(first_seed, first_seed + calls_per_model):
            # Hypothesis starts every shard with its simplest example, which the shard's number makes its own.
            torch.manual_seed(call_seed * SHARDS + shard)
            calls.add((model, call_seed))
            with as_if_many_tokens() if call_seed % 2 else contextlib.nullcontext():
                Caller(target, model, random.Random(call_seed * SHARDS + shard)).check()

    check()
    assert len(calls) >= wanted
    return len(calls)
