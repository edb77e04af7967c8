"""Calls that write the caller's tensors, and the options that end a head's work, under compilers and transforms."""

import io
import itertools

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import rope_dispatch as rd
from rope_dispatch._ops import run as executor

from ..support.covering import only_in_full
from .exporters import TO_ONNX, Calling, decomposed, exported, onnx_by_tracing, quiet
from .helpers import compiled, inductor_in_full, on_cpu_and_gpu, outputs_and_gradients

pytestmark = [*on_cpu_and_gpu, quiet]
FP8, FP4, E8M0 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
HEADS, WIDTH = 2, 32
CHANNELS = 3 * HEADS * WIDTH


def assert_same_bits(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert torch.equal(ours.contiguous().view(torch.uint8), theirs.contiguous().view(torch.uint8))


@pytest.fixture
def launches(monkeypatch):
    """The activations and the outputs that each registered op is run on."""
    seen, run = [], executor.run
    monkeypatch.setattr(executor, "run", lambda *key: seen.append(key[2]) or run(*key))
    return seen


def split(qkv):
    return [part.unflatten(1, (HEADS, -1)) for part in qkv.split([HEADS * WIDTH] * 3, dim=1)]


VIEWS = {
    "split": split,
    "select": lambda qkv: [qkv.view(len(qkv), 3, HEADS, -1)[:, place] for place in (1, 2, 0)],
    "stacked": lambda qkv: [qkv.view(3, len(qkv), HEADS, -1)[place] for place in (2, 1, 0)],
}
# What the compiled function is given, and how it gets q, k and v from that.
SOURCES = {
    "an input": (lambda qkv, views: [qkv], lambda views, weight, qkv: views(qkv)),
    "three inputs": (lambda qkv, views: views(qkv), lambda views, weight, *heads: heads),
    "a product": (lambda qkv, views: [qkv], lambda views, weight, qkv: views(qkv @ weight)),
    "a clone": (lambda qkv, views: [qkv], lambda views, weight, qkv: views(qkv.clone())),
}


CASES = list(itertools.product([torch.no_grad, torch.inference_mode], SOURCES, VIEWS, [False, True]))
QUICK_CASES = [(torch.no_grad, source, "split", source == "an input") for source in ("an input", "three inputs")]


@pytest.mark.parametrize("case", only_in_full(CASES, but=QUICK_CASES), ids=lambda it: f"{it[0].__name__}-{it[1:]}")
def test_in_place_on_views_of_one_tensor(target, case, launches):
    """Inductor misplaces a buffer that does not start its storage, so only the others go without a copy."""
    mode, source, views, dynamic = case
    if source == "three inputs" and mode is torch.inference_mode:
        pytest.skip("torch cannot compile any write to inference tensors that overlap")
    table, weight, (given, taken) = target.table(16), target.guarded([CHANNELS, CHANNELS]).clone(), SOURCES[source]

    def step(positions, *inputs):
        q, k, v = taken(VIEWS[views], weight, *inputs)
        rd.rotary_embedding(q, k, table, positions, inplace=True)
        return (q, k, v) if source in ("a product", "a clone") else ()

    for starts in ([0, 0, 2], [2, 0]):
        torch.compiler.reset()
        fast = compiled(step, dynamic=dynamic)
        for turn, start in enumerate(starts):
            with mode():
                tokens = 5 + turn * dynamic
                ours, positions = target.guarded([tokens + 2, CHANNELS]).clone(), target.positions(tokens)
                theirs = ours.clone()
                expected = step(positions, *given(theirs[start : start + tokens], VIEWS[views]))
                found = fast(positions, *given(ours[start : start + tokens], VIEWS[views]))
                torch.testing.assert_close((ours, *found), (theirs, *expected))
            if starts[: turn + 1] == [0] * (turn + 1) and views != "stacked" and source != "a clone":
                buffers = {it.untyped_storage().data_ptr() for it in (*launches[-1][:2], found[0] if found else ours)}
                assert len(buffers) == 1
                assert fast.graphs.frame_count == 1


@pytest.mark.full
def test_what_is_overwritten_may_still_be_needed(target):
    table = target.table(16)

    def step(qkv):
        before = qkv.clone()
        rd.mla_rope(*split(qkv)[:2], qkv[:, -16:], table, layout="thd", inplace=True)
        return (before - qkv,)

    for start in (0, 2):
        torch.compiler.reset()
        ours = target.guarded([7, CHANNELS]).clone()
        theirs = ours.clone()
        assert_same_bits((*compiled(step)(ours[start:]), ours), (*step(theirs[start:]), theirs))


@pytest.mark.full
def test_one_graph_writes_an_output_at_any_start(target):
    table, q = target.table(16), target.guarded([5, HEADS, WIDTH]).clone()

    def step(q, buffer, start):
        rd.rotary_embedding(q, None, table, layout="thd", q_out=buffer[start : start + len(q)])

    fast = compiled(step)
    for start in (3, 4, 7):
        ours, theirs = (q.new_zeros(20, HEADS, WIDTH) for _ in range(2))
        fast(q, ours, start), step(q, theirs, start)
        assert_same_bits([ours], [theirs])
    assert fast.graphs.frame_count == 1


# The dtype of an output, and that of its dynamic scales, or None for a fixed scale.
FORMATS = {
    "bf16": (torch.bfloat16, None),
    "fp32": (torch.float32, None),
    "fp8": (FP8, None),
    "int8": (torch.int8, torch.float32),
    "mxfp4": (FP4, E8M0),
    "nvfp4": (FP4, FP8),
}


def output_for(heads, form):
    """The output, and the tensor of its scale."""
    (dtype, of_scales), bytes_there = FORMATS[form], {"dtype": torch.uint8, "device": heads.device}
    codes = torch.zeros(*heads.shape[:-1], WIDTH // 2 if dtype == FP4 else WIDTH * dtype.itemsize, **bytes_there)
    scales = torch.tensor([0.02, 0.03], device=heads.device)
    if of_scales is not None:
        scales = torch.zeros(*heads.shape[:-1], 2 * of_scales.itemsize, **bytes_there).view(of_scales)
    return codes.view(dtype).detach(), scales.detach()


def scale_of(scales, form):
    dtype, of_scales = FORMATS[form]
    return rd.DynamicScales(scales) if of_scales else None if dtype in (torch.bfloat16, torch.float32) else scales


def every_writer(target, form):
    table, norm = target.table(16).with_hadamard(8), torch.nn.RMSNorm(WIDTH, device=target.device).requires_grad_(False)
    cache = rd.KVCache(*(target.guarded([64, HEADS, WIDTH], torch.bfloat16).clone() for _ in "kv"))
    plain, latents = (
        target.table(16),
        rd.MLACache(*(target.guarded([64, it], torch.bfloat16).clone() for it in (8, 16))),
    )

    def step(qkv, positions, factor, k_out, *outputs):
        (q, k, v), pairs = split(qkv), zip(outputs[::2], outputs[1::2], strict=True)
        to = [{"q_out": out, "q_scale": scale_of(scales, form), "q_factor": factor} for out, scales in pairs]
        of_k = {"k_out": to[4]["q_out"], "k_scale": to[4]["q_scale"]}
        rd.rotary_embedding(q, k, table, positions, q_norm=norm, **to[0], **of_k)
        new = rd.apply_cos_sin(q, k, plain.cos[positions], plain.sin[positions], layout="thd", **to[1])[1]
        rd.append_kv(k, v, cache, positions, table, positions, q=q, k_out=k_out, k_norm=norm, **to[2])
        rd.append_mla(v[:, 0, :8], k[:, 0, :16], latents, positions, plain, positions, q=q, inplace=True, **to[3])
        rd.move_tokens(cache, positions, table=table, shift=2)
        return new, *cache.gather(positions, table=table, positions=positions)

    return step


def writer_inputs(target, form, tokens):
    torch.manual_seed(tokens)
    qkv = target.guarded([tokens, CHANNELS], torch.bfloat16).clone()
    outputs = [tensor for _ in range(5) for tensor in output_for(split(qkv)[0], form)]
    k_out = torch.zeros_like(split(qkv)[1])
    return qkv, target.slots(tokens, below=60), target.guarded([tokens]).clone(), k_out, *outputs


@pytest.mark.parametrize("form", only_in_full(FORMATS, but=["mxfp4"]))
def test_every_output_in_one_graph(target, form, launches):
    step = every_writer(target, form)
    fast = compiled(step)
    for tokens, stance in ((5, "default"), (9, "fail_on_recompile")):
        ours, theirs = (writer_inputs(target, form, tokens) for _ in range(2))
        expected, _ = step(*theirs), launches.clear()
        with torch.compiler.set_stance(stance):
            assert_same_bits((*fast(*ours), *ours), (*expected, *theirs))
        written = {tensor.data_ptr() for launch in launches for tensor in launch if isinstance(tensor, torch.Tensor)}
        assert written >= {output.data_ptr() for output in (ours[3], *ours[4::2])}


@pytest.mark.parametrize("form", only_in_full(FORMATS, but=["int8"]))
def test_other_tracers_give_the_same_bits(target, form):
    step, (ours, theirs) = every_writer(target, form), (writer_inputs(target, form, 9) for _ in range(2))
    traced = make_fx(step)(*writer_inputs(target, form, 9))
    assert_same_bits((*traced(*ours), *ours), (*step(*theirs), *theirs))


@pytest.mark.parametrize("strict", only_in_full([False, True], but=[False]))
def test_an_exported_append_is_stored_with_its_scales(target, strict):
    def forward(self, qkv, positions, factor, q_out, scales):
        (q, k, v), options = split(qkv), {"q_scale": rd.DynamicScales(scales), "q_factor": factor}
        return rd.append_kv(k, v, None, None, self.table, positions, q=q, q_out=q_out, **options)

    def inputs(tokens):
        return [*(given := writer_inputs(target, "int8", tokens))[:3], *given[4:6]]

    module, file = Calling(forward, table=target.table(16).with_hadamard(8)), io.BytesIO()
    torch.export.save(exported(module, inputs(5), [[0]] * 5, strict), file)
    for program in (loaded := torch.export.load(file), loaded.run_decompositions()):
        ours, theirs = inputs(9), inputs(9)
        assert_same_bits((*program.module()(ours), *ours), (*module(*theirs), *theirs))


def quantizing(target, form):
    """Its outputs are made inside, as ONNX needs."""
    dtype, of_scales = FORMATS[form]

    def forward(self, q, k, factor):
        out = q.new_empty((*q.shape[:-1], WIDTH // 2 if dtype == FP4 else WIDTH), dtype=dtype)
        scales = q.new_empty((*q.shape[:-1], 2), dtype=of_scales) if of_scales else self.scale
        options = {"q_out": out, "q_scale": scale_of(scales, form), "q_factor": factor, "q_norm": self.norm}
        k = rd.rotary_embedding(q, k, self.table, layout="thd", **options)[1]
        return k, *[it.view(torch.uint8).float() if dtype == FP4 else it.float() for it in (out, scales)]

    members = {"scale": target.tensor([0.02, 0.03]), "table": target.table(16).with_hadamard(8)}
    return Calling(forward, norm=torch.nn.LayerNorm(WIDTH, device=target.device).requires_grad_(False), **members)


def heads_and_factor(target, tokens, dtype=torch.float16):
    return [*(target.guarded([tokens, HEADS, WIDTH], dtype).clone() for _ in "qk"), target.guarded([tokens]).clone()]


def assert_same_codes(found, expected):
    """PyTorch's ops round otherwise than a kernel, which moves a code now and then."""
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert (~torch.isclose(ours, theirs, rtol=2e-3, atol=1e-5)).float().mean() < 0.005


@pytest.mark.targets("cpu-cpu")
@pytest.mark.parametrize("export", only_in_full([decomposed, *TO_ONNX], but=TO_ONNX[-1:]))
@pytest.mark.parametrize("form", only_in_full(["fp32", "fp8", "int8", "mxfp4"], but=["int8"]))
def test_without_rope_dispatch(target, form, export):
    module, inputs = quantizing(target, form), heads_and_factor(target, 9)
    if form == "fp8" and export is onnx_by_tracing:
        pytest.skip("that exporter makes no fp8 tensor")
    if form == "mxfp4" and export is not decomposed:
        with pytest.raises(Exception, match="ONNX has no bit casts"):
            export(module, inputs)
    else:
        assert_same_codes(export(module, heads_and_factor(target, 5), [[0]] * 3)(*inputs), module(*inputs))


@pytest.mark.parametrize("form", only_in_full(["fp32", "int8"], but=["int8"]))
def test_k_has_its_derivatives_beside_a_given_q(target, form, request):
    module, (q, k, factor) = quantizing(target, form), heads_and_factor(target, 5, torch.float32)
    expected, tangent = module(q, k, factor), torch.randn_like(k)
    transposed = rd.rotary_embedding(tangent, None, module.table, layout="thd", inverse=True)[0]
    for function in (module, compiled(module, inductor_in_full(request))):
        found = function(q, learned := k.clone().requires_grad_(), factor)
        assert_same_codes(found, expected)
        torch.testing.assert_close(torch.autograd.grad(found[0], learned, tangent)[0], transposed)
    with forward_ad.dual_level():
        found = module(q, forward_ad.make_dual(k, tangent), factor)
        torch.testing.assert_close(forward_ad.unpack_dual(found[0]).tangent, module(q, tangent, factor)[0])
    assert_same_codes(
        [result[1] for result in torch.vmap(module, (0, 0, None))(torch.stack([k, q]), torch.stack([q, k]), factor)][
            :2
        ],
        expected[:2],
    )


def test_a_quantised_output_has_no_derivative(target):
    module, (q, k, factor) = quantizing(target, "int8"), heads_and_factor(target, 5, torch.float32)
    with pytest.raises(RuntimeError, match="q_out cannot record a gradient"):
        torch.func.grad(lambda q: module(q, k, factor)[1].sum())(q)
    with pytest.raises(RuntimeError, match="q_out is quantised and has no derivative"):
        torch.func.jvp(lambda q: module(q, k, factor), (q,), (q,))


@pytest.mark.parametrize("has_norms", only_in_full([False, True], but=[True]))
def test_the_gradients_with_a_factor_and_a_hadamard_table(target, has_norms, request):
    table, norms = target.table(16).with_hadamard(8), {}
    if has_norms:
        norms = {
            "q_norm": torch.nn.RMSNorm(WIDTH),
            "k_norm": torch.nn.LayerNorm([HEADS, WIDTH], elementwise_affine=False),
        }
        norms["q_norm"].to(target.device)

    def step(q, k, factor):
        q, k = rd.rotary_embedding(q, k, table, layout="thd", q_factor=factor, **norms)
        cos, sin = table.cos[: len(q)], table.sin[: len(q)]
        return rd.apply_cos_sin(q, k, cos, sin, layout="thd", q_factor=factor, **norms)

    fast = compiled(step, inductor_in_full(request))
    for tokens, stance in ((5, "default"), (9, "fail_on_recompile")):
        *heads, factor = heads_and_factor(target, tokens, torch.float32)
        expected = outputs_and_gradients(step, heads, factor)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(outputs_and_gradients(fast, heads, factor), expected)
    results, pull_back = torch.func.vjp(lambda q, k: step(q, k, factor), *heads)
    weights = tuple(torch.arange(it.numel(), device=it.device).view(it.shape).sin() for it in results)
    torch.testing.assert_close([*results, *pull_back(weights)], expected, rtol=1e-4, atol=1e-4)


def test_a_weights_gradient_is_not_rounded_to_the_dtype_of_q_on_the_way(target):
    q, table = heads_and_factor(target, 5, torch.bfloat16)[0], target.table(16)
    weight = target.guarded([WIDTH]).clone().requires_grad_()
    result = rd.rotary_embedding(q, None, table, layout="thd", q_norm=rd.HeadNorm(weight))[0]
    by_ops, by_kernel = (torch.autograd.grad(result, weight, q, True, create_graph) for create_graph in (True, False))
    torch.testing.assert_close(by_ops, by_kernel, rtol=1e-4, atol=1e-4)


@pytest.mark.full
@torch.inference_mode()
def test_in_place_with_the_older_functionalisation(target):
    """vLLM asks for it."""
    table, ours = target.table(16), target.guarded([5, CHANNELS]).clone()
    theirs = ours.clone()

    def step(qkv):
        rd.rotary_embedding(*split(qkv)[:2], table, layout="thd", inplace=True)

    with torch._inductor.config.patch(enable_auto_functionalized_v2=False):
        compiled(step)(ours)
    step(theirs)
    assert_same_bits([ours], [theirs])
