"""Rotation functions as other code bases write them, and near misses that must be left to run."""

import ast
import sys

import pytest
import torch
from torch.nn.functional import embedding
from torch.utils.checkpoint import checkpoint

import rope_dispatch as rd
from rope_dispatch.hf._probes import proof
from rope_dispatch.hf._probes.rotation import proven_call, written_call
from rope_dispatch.hf._run.call_site import CallSite
from rope_dispatch.hf._run.record import Call, current

B, H, K, S, D, ROWS = 2, 4, 2, 11, 16, 40
P = D // 2
on_host_and_device = pytest.mark.targets("cpu-cpu", "cuda-gpu", "hip-gpu")


def turned(x):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def turned_neighbours(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


def by_halves(x, cos, sin):
    return x * cos + turned(x) * sin


def by_complex(x, table):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * table).flatten(-2).type_as(x)


def backwards(x, cos, sin):
    first, second = x.chunk(2, 3)
    return torch.cat((first * cos + second * sin, second * cos - first * sin), 3)


def looks_up(q, k, cos, sin, position_ids=None, unsqueeze_dim=1):
    cos, sin = cos[position_ids].unsqueeze(unsqueeze_dim), sin[position_ids].unsqueeze(unsqueeze_dim)
    return by_halves(q, cos, sin), by_halves(k, cos, sin)


def looks_up_in_4d(q, k, cos, sin, position_ids):
    return looks_up(q, k, cos[0, 0], sin[0, 0], position_ids)


def looks_up_and_reorders(q, k, cos, sin, position_ids):
    q, k = (x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2) for x in (q, k))
    return looks_up(q, k, cos, sin, position_ids)


def embeds(q, k, cos, sin, position_ids):
    cos, sin = embedding(position_ids, cos)[:, None], embedding(position_ids, sin)[:, None]
    return by_halves(q, cos, sin), by_halves(k, cos, sin)


def ignores_positions(q, k, cos, sin, position_ids=None):
    return by_halves(q, cos[:, None], sin[:, None]), by_halves(k, cos[:, None], sin[:, None])


def needs_equal_heads(xq, xk, freqs_cis):
    if xq.shape != xk.shape or freqs_cis.shape != (len(xq), xq.shape[-1] // 2):
        raise ValueError("the shapes differ")
    return by_complex(xq, freqs_cis[:, None]), by_complex(xk, freqs_cis[:, None])


def slices_or_gathers(xq, xk, freqs_cis, positions=None):
    rows = freqs_cis[: xq.shape[1]] if positions is None else freqs_cis[positions]
    return by_complex(xq, rows.unsqueeze(-2)), by_complex(xk, rows.unsqueeze(-2))


def one_cache(xq, xk, cache, positions=None):
    cos, sin = (cache[: xq.shape[1]] if positions is None else cache[positions]).unsqueeze(-2).chunk(2, -1)
    return by_halves(xq.float(), cos, sin).type_as(xq), by_halves(xk.float(), cos, sin).type_as(xk)


def real_pairs(x, cache):
    return by_complex(x, torch.view_as_complex(cache.float())[:, None])


def by_matrices(xq, xk, matrices):
    return tuple((matrices * x.float().unflatten(-1, (-1, 1, 2))).sum(-1).flatten(-2).type_as(x) for x in (xq, xk))


def by_transposed_matrices_of_halves(x, matrices):
    pairs = x.float().unflatten(-1, (2, -1)).transpose(-1, -2)
    return (matrices * pairs[..., None]).sum(-2).transpose(-1, -2).flatten(-2).type_as(x)


def sin_then_cos(x, table, half=False):
    sin, cos = table.chunk(2, -1)
    return x * cos + (turned if half else turned_neighbours)(x) * sin


def takes_angles(freqs, x):
    width, freqs = freqs.shape[-1], freqs[-x.shape[-2] :]
    return torch.cat((by_halves(x[..., :width], freqs.cos(), freqs.sin()), x[..., width:]), -1).type_as(x)


def takes_its_tables_first(pos_sin, pos_cos, x):
    return by_halves(x, pos_cos, pos_sin)


def spares_a_prefix(q, k, cos, sin):
    count = q.shape[2] - len(cos)
    return tuple(torch.cat((x[:, :, :count], by_halves(x[:, :, count:], cos, sin)), 2) for x in (q, k))


def spares_the_first_token(x, cos, sin):
    return torch.cat((x[:, :, :1], by_halves(x[:, :, 1:], cos, sin)), 2)


def spares_a_suffix(x, tables):
    cos, sin = tables
    return torch.cat((by_halves(x[:, : len(cos)], cos[:, None], sin[:, None]), x[:, len(cos) :]), 1)


def splits_its_heads(x, cos, sin):
    return by_halves(x.unflatten(-1, (H, -1)), cos[:, None], sin[:, None]).flatten(2)


def wraps_around(q, k, cos, sin, position_ids):
    return looks_up(q, k, cos, sin, position_ids % len(cos))


def clamps_below(q, k, cos, sin, position_ids):
    return looks_up(q, k, cos, sin, position_ids.clamp(min=0))


def looks_one_further(q, k, cos, sin, position_ids):
    return looks_up(q, k, cos.roll(1, 0), sin.roll(1, 0), position_ids)


def stops_at(x, cos, sin, count=4096):
    return torch.cat((by_halves(x, cos, sin)[:, :, :count], x[:, :, count:]), 2)


def scales_long_sequences(x, cos, sin):
    return by_halves(x, cos, sin) * (1.1 if x.shape[2] > 300 else 1)


def scales_the_prefix(q, k, cos, sin):
    q, k = spares_a_prefix(q, k, cos, sin)
    return torch.cat((1.001 * q[:, :, :1], q[:, :, 1:]), 2) if q.shape[2] > len(cos) else q, k


def spares_both_ends(x, cos, sin):
    start = min(2, x.shape[2] - len(cos))
    stop = start + len(cos)
    return torch.cat((x[:, :, :start], by_halves(x[:, :, start:stop], cos, sin), x[:, :, stop:]), 2)


def mixes_the_batch(x, cos, sin):
    return by_halves(x, cos.flip(0), sin.flip(0))


class Positions(tuple):
    pass


class Complex(tuple):
    pass


BHSD, BSHD = [(B, H, S, D), (B, K, S, D)], [(B, S, H, D), (B, S, K, D)]
IDS = Positions((B, S))
# A function, and its arguments: shapes of tensors, and options.
SERVED = {
    "unit axes around the rows": (backwards, BSHD[0], *[(1, S, 1, P)] * 2),
    "one token": (backwards, (B, 1, H, D), *[(1, 1, 1, P)] * 2),
    "sequence first": (by_halves, (S, B, H, D), *[(S, 1, 1, D)] * 2),
    "sequence first, angles for each sample": (by_halves, (S, B, H, D), *[(S, B, 1, D)] * 2),
    "angles for each head": (by_halves, BHSD[0], *[(H, S, D)] * 2),
    "as many heads as tokens": (by_halves, (B, S, S, D), *[(S, 1, D)] * 2),
    "positions": (looks_up, *BHSD, *[(ROWS, D)] * 2, IDS),
    "positions of one row": (looks_up, *BSHD, *[(ROWS, D)] * 2, Positions((1, S)), 2),
    "positions in a table as long as the sequence": (looks_up, *BHSD, *[(S, D)] * 2, IDS),
    "no positions": (looks_up, *BHSD, *[(S, D)] * 2, None),
    "positions in a 4-D table": (looks_up_in_4d, *BHSD, *[(1, 1, ROWS, D)] * 2, IDS),
    "positions, with the pairs reordered": (looks_up_and_reorders, BHSD[0], (B, 1, S, D), *[(ROWS, D)] * 2, IDS),
    "positions by embedding": (embeds, *BHSD, *[(ROWS, D)] * 2, IDS),
    "unused positions": (ignores_positions, *BHSD, *[(B, S, D)] * 2, IDS),
    "packed tokens": (needs_equal_heads, *[(S, H, D)] * 2, Complex((S, P))),
    "a long complex table": (slices_or_gathers, *BSHD, Complex((ROWS, P))),
    "a complex table and positions": (slices_or_gathers, *BSHD, Complex((ROWS, P)), IDS),
    "one long cache": (one_cache, *BSHD, (ROWS, 2 * D)),
    "one cache and positions": (one_cache, *BSHD, (ROWS, 2 * D), IDS),
    "pairs": (real_pairs, BSHD[0], (S, P, 2)),
    "matrices": (by_matrices, *BHSD, (B, 1, S, P, 2, 2)),
    "matrices of packed tokens": (by_matrices, (S, H, D), (S, K, D), (S, 1, P, 2, 2)),
    "transposed matrices": (by_transposed_matrices_of_halves, BHSD[0], (S, P, 2, 2)),
    "sin before cos": (sin_then_cos, BHSD[0], (S, 2 * D), False),
    "an option": (sin_then_cos, BHSD[0], (B, 1, S, 2 * D), True),
    "angles, of which the last rows": (takes_angles, (ROWS, P), BHSD[0]),
    "sin and cos before the heads": (takes_its_tables_first, *[(1, 1, S, D)] * 2, BHSD[0]),
    "a prefix": (spares_a_prefix, *BHSD, *[(S - 5, D)] * 2),
    "a prefix of a fixed length": (spares_the_first_token, BHSD[0], *[(S - 1, D)] * 2),
    "a suffix, and stacked tables": (spares_a_suffix, BSHD[0], (2, S - 3, D)),
    "heads that are not yet split": (splits_its_heads, (B, S, H * D), *[(S, D)] * 2),
    "below a threshold in the code": (scales_long_sequences, BHSD[0], *[(S, D)] * 2),
    "a limit beyond the sequence": (stops_at, BHSD[0], *[(S, D)] * 2, S + 1),
}
LEFT = {
    "positions wrap around": ("outside its table", wraps_around, *BHSD, *[(ROWS, D)] * 2, IDS),
    "positions are clamped": ("outside its table", clamps_below, *BHSD, *[(ROWS, D)] * 2, IDS),
    "other rows": ("computes no rotation", looks_one_further, *BHSD, *[(ROWS, D)] * 2, IDS),
    "a limit within the sequence": ("computes no rotation", stops_at, BHSD[0], *[(S, D)] * 2, S - 1),
    "a threshold in the code": ("computes no rotation", scales_long_sequences, (B, H, 500, D), *[(500, D)] * 2),
    "the prefix changes": ("computes no rotation", scales_the_prefix, *BHSD, *[(S - 5, D)] * 2),
    "a prefix and a suffix": ("for some sizes", spares_both_ends, BHSD[0], *[(S - 5, D)] * 2),
    "another sample's angles": ("computes no rotation", mixes_the_batch, BHSD[0], *[(B, 1, S, D)] * 2),
    "one row for all tokens": ("computes no rotation", by_halves, BHSD[0], *[(1, D)] * 2),
    "an object": ("is given a dict", ignores_positions, *BHSD, *[(B, S, D)] * 2, {}),
}


def arguments(specs, device="cpu", dtype=torch.float32):
    def make(spec):
        if isinstance(spec, Positions):
            return torch.randint(S, spec).to(device)
        if isinstance(spec, Complex):
            return torch.randn(tuple(spec), dtype=torch.complex64).to(device)
        return (2 * torch.rand(spec) - 1).to(device, dtype) if isinstance(spec, tuple) else spec

    return [make(spec) for spec in specs]


class Site(torch.nn.Module):
    """A call site by itself. It was made for another function, as one is whose function has been replaced."""

    def __init__(self, function, rebinds=False):
        super().__init__()
        self.function, self.site = (
            function,
            CallSite(proven_call("rotate", by_halves, written_call(None, rebinds)), False, lambda _: False),
        )

    def forward(self, *args):
        outer, current.call = current.call, Call()
        try:
            return self.site.call(None, None, self, self.function, *args)
        finally:
            self.skipped, current.call = current.call.skipped, outer


def results_and_gradients(function, given, count):
    places = [len(given) - 1] if getattr(given[-1], "shape", None) == BHSD[0] else range(count)
    given = [it.clone().requires_grad_() if at in places else it for at, it in enumerate(given)]
    results = function(*given)
    results = results if count == 2 else [results]
    loss = sum((it * torch.arange(it.numel(), device=it.device).view(it.shape).sin()).sum() for it in results)
    return [*results, *torch.autograd.grad(loss, [given[at] for at in places])]


@on_host_and_device
@pytest.mark.parametrize("name", SERVED)
def test_a_form_is_served(target, name, routed):
    function, *specs = SERVED[name]
    site, given = Site(function), arguments(specs, target.device)
    count = 2 if isinstance(function(*given), tuple) else 1
    with rd.use_backend(target.backend):
        torch.testing.assert_close(*(results_and_gradients(it, given, count) for it in (site, function)))
        assert (site.skipped, routed.call_count) == (None, 1)
        with torch.no_grad():
            for _ in range(4):  # the later ones may be replays
                given = arguments(specs, target.device)
                torch.testing.assert_close(site(*given), function(*given))
        given = arguments(specs, target.device, torch.bfloat16)
        torch.testing.assert_close(site(*given), function(*given), rtol=0, atol=2**-6)
    assert (site.skipped, routed.call_count) == (None, 6)


@pytest.mark.parametrize("name", LEFT)
def test_a_near_miss_is_left_to_run(name, routed):
    reason, function, *specs = LEFT[name]
    site, given = Site(function), arguments(specs)
    torch.testing.assert_close(site(*given), function(*given), rtol=0, atol=0)
    assert reason in site.skipped and function.__name__ in site.skipped
    assert not routed.called


@pytest.mark.parametrize("function", dict.fromkeys(case[0] for case in SERVED.values()), ids=lambda it: it.__name__)
def test_what_is_expected_before_the_first_call(function):
    needs_its_own_sizes = function is splits_its_heads
    assert proven_call("rotate", function, written_call(None, False)).is_expected or needs_its_own_sizes


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_literal_option_is_part_of_the_guesses(axis):
    def rotate(q, k, cos, sin, position_ids=None, unsqueeze_dim=1):
        cos, sin = (table[..., : table.shape[-1] // 2].unsqueeze(unsqueeze_dim) for table in (cos, sin))
        return tuple(torch.cat((a * cos - b * sin, b * cos + a * sin), -1) for a, b in (q.chunk(2, -1), k.chunk(2, -1)))

    node = ast.parse(f"rotate(q, k, cos, sin, unsqueeze_dim={axis})", mode="eval").body
    call = proven_call("rotate", rotate, written_call(node, False))
    assert (call.count, call.doubt) == (2, None)


@pytest.mark.parametrize(("function", "counts_from_the_end"), [(looks_up, True), (embeds, False)])
def test_a_position_outside_the_table_means_what_it_did(function, counts_from_the_end, routed):
    site, (*given, positions) = Site(function), arguments(SERVED["positions"][1:])
    site(*given, positions)
    with pytest.raises(IndexError):
        site(*given, positions + ROWS - positions.max())
    if counts_from_the_end:
        torch.testing.assert_close(site(*given, positions - S), function(*given, positions - S))
    else:
        with pytest.raises(IndexError):
            site(*given, positions - S)
    assert routed.call_count == 1 + counts_from_the_end


@torch.no_grad()
def test_packed_tokens_that_outgrow_their_table_fail_as_they_did():
    site = Site(lambda x, cos, sin: by_halves(x, cos[: len(x), None], sin[: len(x), None]))
    cos, sin = torch.randn(2, S, D)
    for count in (7, 7, 7, 7, 5, S):
        x = torch.randn(count, H, D)
        torch.testing.assert_close(site(x, cos, sin), site.function(x, cos, sin))
        assert site.skipped is None
    with pytest.raises(RuntimeError, match="must match the size"):
        site(torch.randn(S + 1, H, D), cos, sin)


@torch.no_grad()
def test_a_lazily_conjugated_table(routed):
    site, (x, table) = Site(by_complex), arguments([BHSD[0], Complex((S, P))])
    for given in (table, table, table, table.conj(), table.conj(), table.conj()):
        torch.testing.assert_close(site(x, given), by_complex(x, given))
    assert routed.call_count == 6


def test_results_that_are_narrowed_are_rounded_once(routed):
    site = Site(lambda x, cos, sin: by_halves(x, cos, sin).bfloat16())
    given = arguments([BHSD[0], (S, D), (S, D)])
    torch.testing.assert_close(site(*given), site.function(*given), rtol=2**-7, atol=1e-6)
    assert routed.call_args.args[0].dtype == torch.float32


def test_autocast_narrows_a_product_of_matrices(routed):
    site = Site(lambda x, matrices: (matrices @ x.unflatten(-1, (-1, 2, 1))).flatten(-3))
    given = arguments([BHSD[0], (S, P, 2, 2)])
    for is_on in (False, True):
        with torch.autocast("cpu", enabled=is_on):
            torch.testing.assert_close(site(*given), site.function(*given), rtol=0, atol=2**-6 if is_on else 1e-6)
    assert routed.call_count == 2


@pytest.fixture
def proofs(monkeypatch):
    made, reading = [], proof.Proof.reading
    monkeypatch.setattr(proof.Proof, "reading", lambda *args: made.append(args[1]) or reading(*args))
    return made


def test_longer_sequences_take_no_further_proof(proofs):
    site = Site(looks_up)
    proofs.clear()
    for length in (50, 51, 700):
        site(*arguments([(B, H, length, D), (B, K, length, D), *[(900, D)] * 2, Positions((B, length))]))
    assert (len(proofs), site.skipped) == (1, None)


@pytest.mark.parametrize("is_selective", [False, True])
def test_a_first_call_inside_a_checkpoint(is_selective, routed):
    site, given = Site(spares_a_prefix), arguments(SERVED["a prefix"][1:])
    saved = [torch.ops.aten.mul.Tensor, torch.ops.aten.cat.default]
    options = {"context_fn": lambda: torch.utils.checkpoint.create_selective_checkpoint_contexts(saved)}

    def squared(function):
        return lambda *args: tuple(result * result for result in function(*args))

    def recomputed(*args):
        return checkpoint(squared(site), *args, use_reentrant=False, **options if is_selective else {})

    torch.testing.assert_close(*(results_and_gradients(it, given, 2) for it in (recomputed, squared(spares_a_prefix))))
    assert routed.call_count == 2


def test_a_first_call_in_a_transform_is_proven_later():
    site, (x, cos, sin) = Site(by_halves), arguments([BHSD[0], (S, D), (S, D)])
    torch.testing.assert_close(
        *(torch.func.grad(lambda x, it=it: it(x, cos, sin).sum())(x) for it in (site, by_halves))
    )
    assert "call it once before" in site.skipped
    site(x, cos, sin)
    assert site.skipped is None


def test_a_function_that_is_defined_anew_for_each_call_is_proven_once(proofs):
    def define(sign):
        return lambda x, cos, sin: by_halves(x, cos, sign * sin)

    site, given = Site(None), arguments([BHSD[0], (S, D), (S, D)])
    proofs.clear()
    for sign in (1, -1, 1, -1):
        site.function = define(sign)
        torch.testing.assert_close(site(*given), site.function(*given))
    assert (len(proofs), site.skipped) == (2, None)


def test_a_wrapper_that_watches_the_calls_sees_just_the_real_ones():
    seen, given = [], arguments([BHSD[0], (S, D), (S, D)])
    site = Site(lambda *args: seen.append(args[0]) or by_halves(*args))
    site(*given), site(*given)
    assert [it is given[0] for it in seen] == [True, True]
    assert "may keep a record" in site.skipped


def test_a_helper_that_counts_its_calls_goes_on_running(monkeypatch):
    counts, own = [], turned
    monkeypatch.setattr(sys.modules[__name__], "turned", lambda x: counts.append(1) or own(x))
    with pytest.raises(proof.UnprovenError, match="changes something besides its results"):
        Site(by_halves)
    monkeypatch.undo()
    site, given = Site(by_halves), arguments([BHSD[0], (S, D), (S, D)])
    monkeypatch.setattr(sys.modules[__name__], "turned", lambda x: counts.append(1) or own(x))
    site(*given)
    counts.clear()
    site(*given)
    assert len(counts) == 1


def saves_a_copy(x, cos, sin):
    """Overwrites x if its tokens are contiguous, as Liger's function does."""
    tokens = x.transpose(1, 2).contiguous()
    return tokens.copy_(by_halves(tokens.clone(), cos[:, None], sin[:, None])).transpose(1, 2)


def always_overwrites(x, cos, sin):
    return x.copy_(by_halves(x.clone(), cos, sin))


@pytest.mark.parametrize(
    ("function", "rebinds", "is_served"),
    [(saves_a_copy, True, True), (saves_a_copy, False, False), (always_overwrites, True, False)],
)
def test_a_function_that_overwrites_its_input(function, rebinds, is_served, routed):
    site, (x, cos, sin) = Site(function, rebinds), arguments([BSHD[0], (S, D), (S, D)])
    torch.testing.assert_close(*(it(x.clone().transpose(1, 2), cos, sin) for it in (site, function)))
    assert routed.called == is_served
    assert is_served or "overwrites its arguments" in site.skipped


def test_a_kernel_gets_only_calls_of_the_real_form():
    def kernel(x, cos, sin):
        x.data_ptr()
        if x.shape[2] != len(cos) or x.shape[3] != cos.shape[1] or cos.ndim != 2:
            raise SystemExit("it would have read out of bounds")  # no probe catches this
        return by_halves(x, cos, sin)

    call = proven_call("kernel", kernel, written_call(None, False))
    assert "runs a kernel of its own, so its first call will show" in call.doubt
    site = Site(kernel)
    for shape in (BHSD[0], (B, S, S, D), (S, H, S, D), (B, H, 1, D)):
        given = arguments([shape, *[(shape[2], D)] * 2])
        torch.testing.assert_close(site(*given), kernel(*given))
        assert site.skipped is None


def test_a_learned_table_is_named_as_the_cause():
    site, (x, cos, sin) = Site(by_halves), arguments([BHSD[0], (S, D), (S, D)])
    site(x, cos.requires_grad_(), sin)
    assert "needs a gradient; freeze it" in site.skipped
